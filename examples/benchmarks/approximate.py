"""What `passage_mass` saves and costs: EM and F1 on a random sample of questions, and time beside the baseline."""

import argparse
import json
import random
from pathlib import Path
from statistics import fmean, stdev

from contenders import Plain
from emdr2_hf import EMDR2ForOpenQA, load_questions, metrics
from measure import hardware, indexed_model, measure, model_parser, table


def main(argv: list[str] | None = None) -> None:
    parser = model_parser(__doc__)
    parser.add_argument("--top-k", type=int, default=50)
    parser.add_argument("--mass", nargs="+", type=float, default=[0.9])
    parser.add_argument("--count", type=int, default=500, help="questions to score")
    parser.add_argument("--timed", type=int, default=20, help="how many of them to time, in turns")
    parser.add_argument("--answers", type=Path, required=True, help="JSON Lines file; a stopped run resumes from it")
    flags = parser.parse_args(argv)
    model, masses = indexed_model(flags, top_k=flags.top_k), [1.0, *flags.mass]
    rows = load_questions(flags.questions).to_list()
    random.Random(0).shuffle(rows)
    for report in (report_times, report_scores):
        report(flags, model, masses, rows[: flags.count])


def report_times(flags: argparse.Namespace, model: EMDR2ForOpenQA, masses: list[float], rows: list[dict]) -> None:
    def answerer(reader: object, mass: float) -> object:
        return lambda question: reader.answer(question, passage_mass=mass)

    plain = Plain(flags.retriever, flags.reader).to(flags.device).eval()
    timed = {"plain": lambda question: plain.answer([question], [model.retrieve(question)])}
    timed |= {f"passage_mass={mass}": answerer(model, mass) for mass in masses}
    spent = dict.fromkeys(timed, 0.0)
    for turn, row in enumerate([rows[-1], *rows[: flags.timed]] if flags.timed else []):
        for name, answer in timed.items():
            seconds = measure(lambda answer=answer, row=row: answer(row["question"]), flags.device).seconds
            spent[name] += seconds / flags.timed if turn else 0  # the first turn is a warm-up
    if flags.timed:
        print(f"{hardware(flags.device)}; means of {flags.timed} questions\n")
        lines = [[name, f"{time:.2f}", f"{spent['plain'] / time:.1f}x"] for name, time in spent.items()]
        print(table(["Answer", "s", "Speed-up"], lines), flush=True)


def report_scores(flags: argparse.Namespace, model: EMDR2ForOpenQA, masses: list[float], rows: list[dict]) -> None:
    with flags.answers.open("a+", encoding="utf-8") as file:
        file.seek(0)
        done = {(entry["question"], entry["mass"]): entry for entry in map(json.loads, file)}
        for question, mass in ((row["question"], mass) for row in rows for mass in masses):
            if (question, mass) not in done:
                found = model.answer(question, passage_mass=mass)
                entry = {"question": question, "mass": mass, "text": found.text, "read": len(found.passages)}
                done[question, mass] = entry
                print(json.dumps(entry), file=file, flush=True)

    def scores(metric: object, mass: float) -> list[float]:
        return [100 * metric(done[row["question"], mass]["text"], row["answers"]) for row in rows]

    lines = []
    for mass in masses:
        exact = scores(metrics.exact_match, mass)
        gaps = [own - full for own, full in zip(exact, scores(metrics.exact_match, 1.0), strict=True)]
        means = [[done[row["question"], mass]["read"] for row in rows], exact, scores(metrics.f1, mass)]
        change = f"{fmean(gaps):+.1f} ± {1.96 * stdev(gaps) / len(gaps) ** 0.5:.1f}" if mass < 1 else ""
        lines.append([mass, *(f"{fmean(values):.1f}" for values in means), change])
    print(table([f"passage_mass, {len(rows)} questions", "Passages read", "EM", "F1", "EM change, 95%"], lines))


if __name__ == "__main__":
    main()
