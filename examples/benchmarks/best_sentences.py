"""What the reader loses if each passage is cut to the sentences that share most words with the question."""

import argparse
from dataclasses import replace
from statistics import fmean

from emdr2_hf import EMDR2ForOpenQA, Passage, load_questions, metrics
from emdr2_hf.configuration import analysis_of
from emdr2_hf.data.sentences import sentence_spans
from emdr2_hf.evaluation.uncertainty import paired
from measure import table


def shortened(model: EMDR2ForOpenQA, question: str, passage: Passage, count: int) -> Passage:
    """A word counts for less the more of the passage's sentences have it."""
    sentences = [passage.text[start:end] for start, end in sentence_spans(passage.text)]
    asked, *words = map(set, analysis_of(model.config.retriever).terms([question, *sentences]))
    scores = [sum(1 / sum(word in other for other in words) for word in own & asked) for own in words]
    best = sorted(range(len(sentences)), key=lambda n: -scores[n])[:count]
    return replace(passage, text=" ".join(sentences[n] for n in sorted(best)))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a saved model with its index")
    parser.add_argument("--questions", required=True, help="the file's last ones are used")
    parser.add_argument("--count", type=int, default=160)
    parser.add_argument("--sentences", type=int, default=3)
    flags = parser.parse_args(argv)
    model, rows = EMDR2ForOpenQA.from_pretrained(flags.model), load_questions(flags.questions)[-flags.count :]
    whole = model.retrieve(questions := rows["question"])
    cut = [[shortened(model, q, p, flags.sentences) for p in hits] for q, hits in zip(questions, whole, strict=True)]
    f1, lines = [], []
    for name, groups in {"Whole": whole, f"{flags.sentences} sentences": cut}.items():
        f1.append(
            list(
                map(
                    metrics.f1,
                    (a.phrase for a in model.answer(questions, passages=groups, min_confidence=0)),
                    rows["answers"],
                )
            )
        )
        words = fmean(len(passage.text.split()) for group in groups for passage in group)
        lines.append([name, f"{words:.0f}", f"{100 * fmean(f1[-1]):.1f}"])
    print(table(["Passages", "Words", "F1"], lines), paired(f1[1], f1[0], binary=False))


if __name__ == "__main__":
    main()
