"""The paper's claims in miniature, on SQuAD's sentences. Repeat the command to resume.

As in the paper, a raw encoder is pre-trained by ICT and then, with the reader, by MSS. Every run on questions starts
from that model, and sees the same questions in the same order. The dev questions choose nothing.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from claims_report import Claim, Scores, plot, tables
from emdr2_hf import EMDR2ForOpenQA, load_questions
from emdr2_hf.cli.main import main as emdr2
from emdr2_hf.core.devices import pick_device
from emdr2_hf.evaluation.display import metric_title
from emdr2_hf.evaluation.findings import per_question
from emdr2_hf.evaluation.predictions import Evaluator
from emdr2_hf.ranking.search import Retrieval
from emdr2_hf.storage.files import write_whole
from measure import hardware
from sentence_task import write_task

# How each run on questions differs from joint training by the `emdr2` objective.
RUNS = {
    "emdr2": "",
    "fid": "--freeze question_tower passage_tower",
    "closed-book": "--top-k 0",
    "uniform": "--objective uniform",
    "emdr2_token": "--objective emdr2_token",
    "distillation": "--objective distillation",
    "no-refresh": "--refresh-steps 0",
    "no-prior": "--prior-weight 0",
}
# Each claim's runs by label, and the label of the one that the others are measured against.
CLAIMS = {
    "Retrieval and joint training": (
        {"closed-book": "closed-book", "FiD, frozen retriever": "fid", "EMDR2": "emdr2"},
        "EMDR2",
    ),
    "Objective": ({name: name for name in ("emdr2", "emdr2_token", "distillation", "uniform")}, "emdr2"),
    "Stage of the retriever": ({"raw": "raw", "ICT": "ict", "MSS": "mss", "joint training": "emdr2"}, "MSS"),
    "Index refresh": ({"with": "emdr2", "without": "no-refresh"}, "with"),
    "prior_weight": ({"1": "emdr2", "0": "no-prior"}, "1"),
}
RECALL_DEPTHS = (1, 5)


class Study:
    def __init__(self, flags: argparse.Namespace) -> None:
        self.flags, self.folder = flags, flags.output_dir

    def make(self, name: str, *command: Any) -> None:
        """Run an `emdr2` command that writes the model `name`, unless it has finished before."""
        done = self.folder / f"{name}.done"
        if not done.exists():
            print(f"\n== {name}", flush=True)
            if status := emdr2([*map(str, command), "--output-dir", str(self.folder / name)]):
                sys.exit(status)
            done.touch()

    def pretrain(self) -> None:
        flags, folder = self.flags, self.folder
        steps = ["--max-steps", flags.pretraining_steps, "--split", "never", "--no-dropout"]
        parts = ["--reader", flags.reader, "--passages", folder / "passages.jsonl", "--split", "never"]
        self.make("raw", "index", "--retriever", flags.retriever, "--shared-towers", *parts)
        pairs = ["--passages", folder / "pairs.jsonl", "--learning-rate", "1e-4"]
        self.make("ict-retriever", "pretrain", "ict", "--retriever", flags.retriever, "--shared-towers", *pairs, *steps)
        self.make("ict", "index", "--retriever", folder / "ict-retriever", *parts)
        reading = ["--top-k", flags.top_k, "--batch-size", flags.batch_size, "--tagger", flags.tagger]
        self.make("mss", "pretrain", "mss", "--model", folder / "ict", "--tag-cache", folder / "tags", *reading, *steps)

    def train(self, name: str) -> None:
        flags = self.flags
        start = ["--model", self.folder / "mss", "--train-questions", self.folder / "train.jsonl", "--no-dropout"]
        sizes = ["--max-steps", flags.steps, "--batch-size", flags.batch_size, "--holdout", 0]
        self.make(name, "train", *start, *sizes, "--refresh-steps", max(1, flags.steps // 3), *RUNS[name].split())

    def score(self, name: str, top_k: int) -> Scores:
        """Each dev question's scores. Only a model that was trained on questions is made to answer."""
        path = self.folder / f"{name}-k{top_k}.json"
        if not path.exists():
            model = EMDR2ForOpenQA.from_pretrained(self.folder / name, top_k=top_k).to(pick_device())
            dev = load_questions(self.folder / "dev.jsonl")
            retrieval = Retrieval(model.retriever, model.index.store) if top_k else None
            predictions = Evaluator(model if name in RUNS else None, retrieval).predict(dev)
            scores = per_question(predictions, list(dev), RECALL_DEPTHS)
            write_whole(path, [json.dumps({metric_title(key): values for key, values in scores.items()})])
        return json.loads(path.read_text(encoding="utf-8"))


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", type=Path, required=True, help="SQuAD 1.1's training JSON, or a part of it")
    parser.add_argument("--dev", type=Path, required=True, help="its dev JSON")
    parser.add_argument("--output-dir", type=Path, required=True)
    parser.add_argument("--retriever", default="distilbert/distilbert-base-uncased", help="a raw encoder")
    parser.add_argument("--reader", default="google/flan-t5-small")
    parser.add_argument("--tagger", default="ner")
    parser.add_argument("--pretraining-steps", type=int, default=30, help="of ICT, and of MSS")
    parser.add_argument("--steps", type=int, default=36, help="of each run on questions")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--top-k", type=int, default=4)
    parser.add_argument("--sweep-k", nargs="+", type=int, default=[1, 2, 8, 16], help="other K to answer from")
    parser.add_argument("--dev-questions", type=int, default=500)
    return parser.parse_args(argv)


def require_same_study(flags: argparse.Namespace) -> None:
    settings = {name: str(value) for name, value in vars(flags).items() if name not in ("output_dir", "sweep_k")}
    path = flags.output_dir / "settings.json"
    if not path.exists():
        flags.output_dir.mkdir(parents=True, exist_ok=True)
        write_whole(path, [json.dumps(settings)])
    for name, value in json.loads(path.read_text(encoding="utf-8")).items():
        if settings[name] != value:
            sys.exit(f"{flags.output_dir} holds a study with --{name.replace('_', '-')} {value}. Name another folder.")


def main(argv: list[str] | None = None) -> None:
    flags = parse(argv)
    require_same_study(flags)
    sizes = write_task(flags.output_dir, flags.train, flags.dev, flags.steps * flags.batch_size, flags.dev_questions)
    study = Study(flags)
    study.pretrain()
    scores = {name: study.score(name, flags.top_k) for name in ("raw", "ict", "mss")}
    for name in RUNS:
        study.train(name)
        scores[name] = study.score(name, 0 if name == "closed-book" else flags.top_k)
    claims = [
        Claim(title, {label: scores[name] for label, name in runs.items()}, reference)
        for title, (runs, reference) in CLAIMS.items()
    ]
    swept = {f"K = {k}": study.score("emdr2", k) for k in sorted({flags.top_k, *flags.sweep_k})}
    answers = {label: {name: row[name] for name in ("EM", "F1")} for label, row in swept.items()}
    claims.append(Claim("Passages read", answers, f"K = {flags.top_k}"))
    print(f"\n{hardware(pick_device())}; " + ", ".join(f"{name} {size:,}" for name, size in sizes.items()) + "\n")
    print(tables(claims))
    plot(claims, flags.output_dir / "claims.png")


if __name__ == "__main__":
    main()
