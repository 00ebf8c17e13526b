"""A training loop of your own, in plain PyTorch. It has no checkpoints and uses one device.

python examples/own_loop.py handbook-qa --train train.csv --test test.csv --output-dir tuned
"""

import argparse

import torch
from torch.utils.data import DataLoader

from emdr2_hf import EMDR2ForOpenQA, evaluate_model, load_questions

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a saved model with its index, as `emdr2 index` makes")
parser.add_argument("--train", required=True, help="questions and answers to learn from")
parser.add_argument("--test", required=True, help="others, to score before and after")
parser.add_argument("--output-dir", required=True)
parser.add_argument("--epochs", type=int, default=1)
flags = parser.parse_args()

torch.manual_seed(0)
model = EMDR2ForOpenQA.from_pretrained(flags.model, dtype="float32").run_on("auto")
before = evaluate_model(model, flags.test).scores

# `prepare` retrieves with the weights as they are at that moment, and tokenises.
batches = DataLoader(load_questions(flags.train), batch_size=4, shuffle=True, collate_fn=model.prepare)
optimizer = torch.optim.AdamW(
    [{"params": model.retriever.parameters(), "lr": 2e-5}, {"params": model.reader.parameters(), "lr": 2e-4}]
)
for epoch in range(1, flags.epochs + 1):
    model.train()
    for batch in batches:
        output = model(**{name: tensor.to(model.device) for name, tensor in batch.items()})
        output.loss.backward()  # reader_loss + retriever_loss
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    model.refresh_index()  # the passage tower has changed, so the stored vectors are out of date
    print(f"Epoch {epoch}: last reader loss {output.reader_loss:.3f}, retriever loss {output.retriever_loss:.3f}")

for name, after in evaluate_model(model, flags.test).scores.items():
    print(f"{name}: {before[name]:.1%} before, {after:.1%} after")
model.save_pretrained(flags.output_dir)
