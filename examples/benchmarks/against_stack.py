"""An untrained preset and the models trained from it, each with paired tests against the stack that a user would build.

All search the preset's index, so the trained ones must have kept its passage tower frozen. Each row's scores are kept
in --output-dir by its folder's name, and a stopped run resumes from them.
"""

import argparse
import json
from pathlib import Path

from datasets import Dataset

from emdr2_hf import EMDR2ForOpenQA, load_questions
from emdr2_hf.evaluation.analysis import per_question
from emdr2_hf.evaluation.baselines import stack_predictions
from emdr2_hf.evaluation.relevance import plain_rows, with_judges
from emdr2_hf.evaluation.scoring import Prediction, first_stages, predict
from emdr2_hf.evaluation.uncertainty import paired
from emdr2_hf.retrieval.search import Retrieval
from measure import table
from ranking import remember_logits

STACK, DEPTHS = "stack", (1, 5)
Values = dict[str, list[float]]


def values_of(predictions: list[Prediction], questions: Dataset) -> Values:
    rows, first = plain_rows(questions), first_stages(predictions)
    early = {"first stage's recall@1": per_question(first, rows, [1])["recall@1"]} if first else {}
    return per_question(predictions, rows, DEPTHS) | early


def scored(folder: str, flags: argparse.Namespace) -> Values:
    path, untrained = flags.output_dir / f"{Path(folder).name}.json", folder in (STACK, flags.model)
    if not path.exists():
        index = None if untrained else EMDR2ForOpenQA.from_pretrained(flags.model)
        model = EMDR2ForOpenQA.from_pretrained(flags.model if untrained else folder, index=index).run_on()
        if untrained:
            remember_logits(model, flags.output_dir / "logits.jsonl")
        retrieval = Retrieval(model.retriever, model.index.store)
        questions = with_judges(load_questions(flags.questions), retrieval.index.corpus)
        found = stack_predictions(model, questions, 5) if folder == STACK else predict(model, retrieval, questions, 5)
        path.write_text(json.dumps(values_of(found, questions)), encoding="utf-8")
    return json.loads(path.read_text(encoding="utf-8"))


def gain(ours: Values, theirs: Values, name: str) -> str:
    if name not in theirs:
        return ""
    test = paired(ours[name], theirs[name], binary=name != "f1")
    return f"{100 * test['difference']:+.1f}, p = {test['p']:.3f}"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="an untrained preset with its index, as `emdr2 index` makes")
    parser.add_argument("trained", nargs="*", help="folders of runs")
    parser.add_argument("--questions", required=True)
    parser.add_argument("--output-dir", required=True, type=Path)
    flags = parser.parse_args(argv)
    flags.output_dir.mkdir(parents=True, exist_ok=True)
    rows = {folder: scored(folder, flags) for folder in (STACK, flags.model, *flags.trained)}
    names, lines = list(rows[flags.model]), []
    for number, (label, own) in enumerate(rows.items()):
        lines.append([label, *(f"{100 * sum(own[n]) / len(own[n]):.1f}" if n in own else "" for n in names)])
        for other in [STACK, flags.model][:number]:
            lines.append([f"- over {other}", *(gain(own, rows[other], name) for name in names)])
    print(table([f"{len(rows[STACK]['f1'])} questions", *names], lines))


if __name__ == "__main__":
    main()
