"""What each term of a preset's ranking adds, beside the stack that a user would assemble. Nothing is read.

Only the weights are fitted, so the cross-encoder scores each pair once for all the rows. Its logits are kept in
--output-dir, and a stopped run resumes from them.
"""

import argparse
import csv
import json
import tempfile
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence

from emdr2_hf import EMDR2ForOpenQA, EMDR2Trainer, EMDR2TrainingArguments, Passage, load_questions, metrics
from emdr2_hf.evaluation.baselines import stack_ranking
from emdr2_hf.evaluation.statistics import paired
from measure import table

DEPTH = 5
# The settings that each row changes.
ROWS = {
    "dense and BM25": {"scorers": None, "rerank_top_k": 0},
    "and sentence_bm25": {"rerank_top_k": 0},
    "and the re-ranker: the preset": {},
}


def remember_logits(model: EMDR2ForOpenQA, path: Path) -> None:
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    known, rerank = {(question, key): logit for question, key, logit in map(json.loads, lines)}, model.retriever.rerank

    def remembering(questions: list[str], groups: list[list[Passage]]) -> torch.Tensor:
        for question, group in zip(questions, groups, strict=True):
            if new := [passage for passage in group if (question, passage.id) not in known]:
                rows = [
                    (question, p.id, logit) for p, logit in zip(new, rerank(question, new)[0].tolist(), strict=True)
                ]
                known.update({row[:2]: row[2] for row in rows})
                with path.open("a", encoding="utf-8") as file:
                    file.write("".join(json.dumps(row) + "\n" for row in rows))
        logits = [torch.tensor([known[q, p.id] for p in group]) for q, group in zip(questions, groups, strict=True)]
        return pad_sequence(logits, batch_first=True, padding_value=-torch.inf)

    model.retriever.rerank = remembering


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="an untrained preset with its index, as `emdr2 index` makes")
    parser.add_argument("--questions", required=True)
    parser.add_argument("--by-document", action="store_true", help="a hit is right if it is from the CSV's `document`")
    parser.add_argument("--train-questions", help="also fit the weights to 200 of these")
    parser.add_argument("--output-dir", required=True, type=Path)
    flags = parser.parse_args(argv)
    flags.output_dir.mkdir(parents=True, exist_ok=True)
    model, questions = EMDR2ForOpenQA.from_pretrained(flags.model).run_on(), load_questions(flags.questions)
    remember_logits(model, flags.output_dir / "logits.jsonl")
    texts, gold = list(questions["question"]), list(questions["answers"])
    if flags.by_document:
        gold = [row["document"] for row in csv.DictReader(Path(flags.questions).read_text("utf-8").splitlines())]

    def is_right(passage: Passage, wanted: str | list[str]) -> bool:
        return passage.metadata["doc_id"] == wanted if flags.by_document else metrics.has_answer(passage.text, wanted)

    rankings = {"the stack": [prediction.ranked for prediction in stack_ranking(model, texts, DEPTH)]}
    own = {name: getattr(model.config, name) for name in ("scorers", "rerank_top_k")}
    for label, changes in ROWS.items():
        model.config.update(own | changes)
        rankings[label] = model.retrieve(texts, DEPTH)
    if flags.train_questions:
        with tempfile.TemporaryDirectory() as folder:
            EMDR2Trainer(model, EMDR2TrainingArguments(folder, weights_only=True), flags.train_questions).train()
        rankings["weights fitted"] = model.retrieve(texts, DEPTH)

    recall = {
        (label, k): [any(is_right(p, wanted) for p in hits[:k]) for hits, wanted in zip(found, gold, strict=True)]
        for label, found in rankings.items()
        for k in (1, DEPTH)
    }
    lines = []
    for label in rankings:
        test = paired(*(list(map(float, recall[name, 1])) for name in (label, "the stack")), binary=True)
        scores = [f"{100 * sum(recall[label, k]) / len(texts):.1f}" for k in (1, DEPTH)]
        lines.append([label, *scores, f"{100 * test['difference']:+.1f}, p = {test['p']:.3f}"])
    print(table([f"{len(texts)} questions", "recall@1", f"recall@{DEPTH}", "recall@1 over the stack"], lines))
    print("Weights:", ", ".join(f"{name} {weight:.3g}" for name, weight in model.retriever.term_weights.items()))


if __name__ == "__main__":
    main()
