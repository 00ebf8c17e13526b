"""What a model gains from being reviewed: training answers are replayed as reviews, and it learns at each count.

The model is copied into the output folder, where the scores are kept too, so a run that was stopped goes on. Give
--plot with the output folders of several runs to draw them side by side.
"""

import argparse
import json
import shutil
import time
from pathlib import Path
from typing import Any

from emdr2_hf import Answer, EMDR2ForOpenQA, learn, load_questions
from emdr2_hf.core.outputs import candidates_of
from emdr2_hf.data.feedback import FeedbackFile, Review
from emdr2_hf.evaluation.grading import outcome
from emdr2_hf.evaluation.statistics import interval, paired
from emdr2_hf.index.corpus import Corpus
from emdr2_hf.metrics.text import f1
from emdr2_hf.modeling.answering import scores_for_call
from emdr2_hf.modeling.parts import state_of
from emdr2_hf.readers.choosing import Thresholds, choose, cite, short_answer
from emdr2_hf.readers.reviewed import selected
from measure import hardware, table

Point = dict[str, Any]


def as_review(row: dict[str, Any], corpus: Corpus, texts: list[str]) -> Review | None:
    """As if the owner had selected the answer in the passage that shares most words with the question."""
    asked = set(row["question"].lower().split())
    for answer in row["answers"]:
        holders = [number for number, text in enumerate(texts) if answer in text]
        if holders:
            best = max(holders, key=lambda number: len(asked & set(texts[number].lower().split())))
            start = texts[best].index(answer)
            return selected(row["question"], corpus.fetch([best], [None])[0], start, start + len(answer))
    return None


def reviews_of(questions: Path, folder: Path, count: int, dev: list[dict[str, Any]]) -> list[Review]:
    """The first whose answers stand in a passage, without any that is a dev question too."""
    corpus = EMDR2ForOpenQA.from_pretrained(folder).index.store.corpus
    texts, reviews = corpus.table["text"].to_pylist(), []
    taken = {row["question"].lower() for row in dev}
    for row in load_questions(questions):
        review = None if row["question"].lower() in taken else as_review(row, corpus, texts)
        taken.add(row["question"].lower())
        if review:
            reviews.append(review)
        if len(reviews) == count:
            return reviews
    raise SystemExit(f"{questions} has only {len(reviews)} questions whose answers are in a passage.")


class Scorer:
    """If only a model's confidence is new, its answers are chosen again among the candidates that it had."""

    def __init__(self, dev: list[dict[str, Any]]) -> None:
        self._dev = dev
        self._state: dict[str, Any] = {}
        self._answers: list[Answer] = []

    def __call__(self, folder: Path) -> Point:
        """For each question, the F1 of its phrase with declining off, and its outcome with declining on."""
        model = EMDR2ForOpenQA.from_pretrained(folder).run_on("auto")
        if state_of(model) != self._state:
            self._state = state_of(model)
            self._answers = model.answer([row["question"] for row in self._dev], min_confidence=0, batch_size=8)
        thresholds = Thresholds.of(model.config)
        scores = scores_for_call(model, None, [], thresholds, quiet=True)
        point: Point = {"f1": [], "outcomes": []}
        for earlier, row in zip(self._answers, self._dev, strict=True):
            answer = cite(choose(candidates_of(earlier), scores))
            point["f1"].append(f1(short_answer(answer) or "", row["answers"]))
            point["outcomes"].append(outcome(thresholds.applied(answer).text, row))
        return point


def replay(flags: argparse.Namespace) -> None:
    folder, saved = flags.output_dir / "model", flags.output_dir / "points.json"
    if not saved.exists():
        shutil.copytree(flags.model, folder, dirs_exist_ok=True)
    dev = load_questions(flags.questions).to_list()[: flags.first]
    scores = Scorer(dev)
    points = json.loads(saved.read_text()) if saved.exists() else [{"reviews": 0, "learned": ""} | scores(folder)]
    saved.write_text(json.dumps(points))
    reviews = reviews_of(flags.train_questions, folder, max(flags.counts), dev)
    file = FeedbackFile.beside(folder, flags.output_dir / "feedback.db")
    for count in (count for count in flags.counts if count > points[-1]["reviews"]):
        for review in reviews[:count]:
            file.decide(review)
        started = time.monotonic()
        lesson = learn(folder, file.path)
        point = {"reviews": count, "seconds": time.monotonic() - started, "learned": ""}
        print(lesson, flush=True)
        if lesson.replaced:
            point |= scores(folder) | {"learned": lesson.trials[-1].learned}
        points.append(points[-1] | point)
        saved.write_text(json.dumps(points))
    print(f"\n{hardware()}; {len(dev)} questions\n\n{summary(points)}")


def marks(point: Point, name: str) -> list[float]:
    return point["f1"] if name == "f1" else [float(result == name) for result in point["outcomes"]]


def summary(points: list[Point]) -> str:
    lines = []
    for point in points:
        cells = []
        for name in ("f1", "right", "wrong"):
            own, chance = marks(point, name), paired(marks(point, name), marks(points[0], name), name != "f1")["p"]
            cells.append(f"{100 * sum(own) / len(own):.1f} (p = {chance:.3f})")
        lines.append([point["reviews"], point["learned"] or "nothing", *cells, round(point.get("seconds", 0))])
    return table(["Reviews", "Took up", "F1", "Right, %", "Wrong, %", "Seconds to learn"], lines)


def plot(folders: list[Path], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3), layout="constrained")
    for axes, name, label in zip(figure.subplots(1, 2), ("f1", "wrong"), ("F1", "Wrong answers, %"), strict=True):
        for folder in folders:
            points = json.loads((folder / "points.json").read_text())
            counts, values = [point["reviews"] for point in points], [marks(point, name) for point in points]
            lows, highs = zip(*(interval(own, name != "f1") for own in values), strict=True)
            axes.plot(counts, [100 * sum(own) / len(own) for own in values], marker="o", label=folder.name)
            axes.fill_between(counts, [100 * low for low in lows], [100 * high for high in highs], alpha=0.12)
        axes.set(xlabel="Reviewed questions", ylabel=label, xticks=counts)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, nargs="?", help="a saved model with its index")
    parser.add_argument("--train-questions", type=Path, help="those to replay")
    parser.add_argument("--questions", type=Path, help="those to score")
    parser.add_argument("--first", type=int, default=200, help="score only so many")
    parser.add_argument("--counts", type=int, nargs="+", default=[25, 50, 100, 200])
    parser.add_argument("--output-dir", type=Path, required=True)
    parser.add_argument("--plot", type=Path, nargs="+", metavar="FOLDER", help="draw these runs, and replay nothing")
    flags = parser.parse_args(argv)
    if flags.plot:
        plot(flags.plot, flags.output_dir / "feedback-loop.png")
    elif flags.model and flags.train_questions and flags.questions:
        replay(flags)
    else:
        parser.error("Give a model with --train-questions and --questions, or --plot.")


if __name__ == "__main__":
    main()
