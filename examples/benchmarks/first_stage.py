"""Whether a trained first stage finds as many answers among half as many passages, so that fewer need re-ranking.

Both towers train in two ways: from answers, by Equation 6; and by imitating a trained model's re-ranker. Each run is
kept in --output-dir, so a stopped one resumes.
"""

import argparse
from pathlib import Path
from statistics import fmean

from torch import Tensor

from emdr2_hf import (
    EMDR2ForOpenQA,
    EMDR2Retriever,
    EMDR2Trainer,
    EMDR2TrainingArguments,
    Example,
    ObjectiveInput,
    Reader,
    load_questions,
    objectives,
)
from emdr2_hf.evaluation.statistics import paired
from emdr2_hf.metrics.text import has_answer
from measure import table

DEPTHS = (1, 6, 12)
POOL = 8


class RerankerAsTeacher(Reader):
    def __init__(self, retriever: EMDR2Retriever) -> None:
        self._retriever = retriever

    def answer(self, examples: list[Example]) -> list[None]:
        return [None] * len(examples)

    def log_likelihoods(self, examples: list[Example]) -> list[list[float]]:
        questions, passages = zip(*((example.question, example.passages) for example in examples), strict=True)
        return self._retriever.rerank(questions, passages).tolist()


@objectives.register("imitate_logits")
def imitate_logits(batch: ObjectiveInput) -> Tensor:
    """The cross-entropy from the softmax of the teacher's scores."""
    wanted = batch.token_log_probs.sum(-1).masked_fill(~batch.passage_mask, -float("inf")).softmax(-1)
    return batch.question_mean(-(wanted * batch.retrieval_log_probs.where(batch.passage_mask, 0.0)).sum(-1))


def first_stage_of(folder: str, **settings: object) -> EMDR2ForOpenQA:
    model = EMDR2ForOpenQA.from_pretrained(folder, rerank_top_k=0, **settings).run_on()
    model.config.preset = None  # whose passage tower would stay frozen
    return model


def trained(flags: argparse.Namespace, name: str, teacher: Reader | None, **settings: object) -> EMDR2ForOpenQA:
    model = first_stage_of(flags.model, **settings)
    args = EMDR2TrainingArguments(
        flags.output_dir / name,
        max_steps=flags.steps,
        freeze=["reader", "span_reader"],
        retriever_learning_rate=1e-4,
        dropout=False,
        refresh_steps=0,
        holdout=0,
    )
    EMDR2Trainer(model, args, flags.train_questions, teacher=teacher).train()
    return model


def found_within(model: EMDR2ForOpenQA, questions: str) -> dict[int, list[float]]:
    rows = load_questions(questions)
    rankings = zip(model.retrieve(rows["question"], max(DEPTHS)), rows["answers"], strict=True)
    marks = [[has_answer(passage.text, gold) for passage in passages] for passages, gold in rankings]
    return {depth: [float(any(row[:depth])) for row in marks] for depth in DEPTHS}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", help="an untrained preset with its index")
    add("--teacher", required=True, help="a trained model, whose re-ranker is imitated")
    add("--train-questions", required=True)
    add("--questions", required=True)
    add("--output-dir", required=True, type=Path)
    add("--steps", type=int, default=75)
    flags = parser.parse_args(argv)
    teacher = RerankerAsTeacher(EMDR2Retriever.from_pretrained(flags.teacher).run_on())
    makers = {
        "Untrained": lambda: first_stage_of(flags.model),
        "From answers": lambda: trained(flags, "answers", None, top_k=2, pool_size=POOL),
        "From the re-ranker": lambda: trained(flags, "reranker", teacher, top_k=POOL, objective="imitate_logits"),
    }
    runs = {name: found_within(make(), flags.questions) for name, make in makers.items()}
    lines = []
    for name, own in runs.items():
        tests = (paired(own[6], runs["Untrained"][depth], binary=True)["p"] for depth in (6, 12))
        lines.append([name, *(f"{100 * fmean(own[depth]):.1f}" for depth in DEPTHS), *(f"{p:.2g}" for p in tests)])
    header = ["First stage", *(f"recall@{depth}" for depth in DEPTHS), "p, @6 against untrained @6", "against its @12"]
    print(table(header, lines))


if __name__ == "__main__":
    main()
