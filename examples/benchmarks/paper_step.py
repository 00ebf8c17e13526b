"""Peak memory of the whole process during one optimiser step of the paper's configuration, with `low_memory`.

Two bert-base towers and a t5-base read 50 passages that fill 256 and 512 tokens, in fp32 with dropout. Memory does
not depend on the weights' values, so the reader is built from t5-base's shape with random ones. A small step goes
first, so that the measured one runs with AdamW's state in place.
"""

import argparse
import tempfile

import torch
from transformers import AutoTokenizer, T5Config, T5ForConditionalGeneration

from emdr2_hf import EMDR2ForOpenQA
from measure import hardware, measure, peak_bytes

T5_BASE = T5Config(d_model=768, d_ff=3072, num_layers=12, num_heads=12, decoder_start_token_id=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--top-k", type=int, default=50)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as reader:
        T5ForConditionalGeneration(T5_BASE).save_pretrained(reader)
        AutoTokenizer.from_pretrained("google-t5/t5-small").save_pretrained(reader)
        model = EMDR2ForOpenQA.from_backbones("google-bert/bert-base-uncased", reader, low_memory=True, prior_weight=0)
    model.to(flags.device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5, fused=True)

    def step(k: int) -> list[int]:
        passages = [{"title": f"Title {n}", "text": "A long passage goes on. " * 120} for n in range(k)]
        batch = model.prepare("Who wrote it?", "a long answer " * 20, passages=passages)
        model(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return [batch[name].shape[-1] for name in ("passage_input_ids", "input_ids", "labels")]

    step(2)
    earlier = peak_bytes(flags.device)
    cost = measure(lambda: step(flags.top_k), flags.device)
    print(hardware(flags.device))
    print(f"{model.num_parameters() / 1e6:.0f}M parameters, K = {flags.top_k}, tokens {cost.result}")
    print(f"{cost.seconds:.0f} s, peak {max(earlier, peak_bytes(flags.device)) / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
