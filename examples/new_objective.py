"""Write a retriever objective, train with it and with the paper's, and compare the two on the same questions.

python examples/new_objective.py handbook-qa --train train.csv --test test.csv --output-dir ablation
"""

import argparse
import math
from pathlib import Path

from torch import Tensor

from emdr2_hf import EMDR2ForOpenQA, EMDR2Trainer, EMDR2TrainingArguments, ObjectiveInput, evaluate_model, objectives


@objectives.register("reader_choice", needs=["fused_loss", "passage_likelihoods"])
def reader_choice(batch: ObjectiveInput) -> Tensor:
    """Take the passage from which the reader finds the answer most likely as the label, whatever its rank."""
    likelihoods = batch.token_log_probs.sum(-1).masked_fill(~batch.passage_mask, -math.inf)  # [questions, K]
    chosen = batch.retrieval_log_probs.gather(1, likelihoods.argmax(1, keepdim=True))
    return -batch.question_mean(chosen)  # not .mean(): a batch may come in parts, and from several processes


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a saved model with its index, as `emdr2 index` makes")
parser.add_argument("--train", required=True, help="questions and answers to learn from")
parser.add_argument("--test", required=True, help="others, to compare on")
parser.add_argument("--output-dir", required=True, type=Path)
parser.add_argument("--max-steps", type=int, default=100)
flags = parser.parse_args()

models = {}
for objective in ("reader_choice", "emdr2"):
    models[objective] = EMDR2ForOpenQA.from_pretrained(flags.model, objective=objective)
    args = EMDR2TrainingArguments(flags.output_dir / objective, max_steps=flags.max_steps, holdout=0)
    EMDR2Trainer(models[objective], args, train_dataset=flags.train).train()

print(evaluate_model(models["reader_choice"], flags.test, compare={"emdr2": models["emdr2"]}))
