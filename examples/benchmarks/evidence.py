"""How often an answer's first sentence of evidence holds the gold answer, beside marking the answer's string."""

import argparse

from emdr2_hf import Answer, EMDR2ForOpenQA, load_questions, metrics
from emdr2_hf.data.sentences import sentence_spans
from measure import table


def first_match(answer: Answer) -> str:
    """The sentence, or sentences, of the first place where a passage holds the answer's string."""
    for passage in answer.passages:
        for first, last in passage.answer_offsets:
            spans = [(start, end) for start, end in sentence_spans(passage.text) if start < last and first < end]
            return passage.text[spans[0][0] : spans[-1][1]]
    return ""


def evidence_table(answers: list[Answer], gold: list[list[str]]) -> str:
    rules = {"String match": first_match, "Evidence": lambda answer: answer.evidence[0].text if answer.evidence else ""}
    rules["All the passages read"] = lambda answer: "\n".join(passage.text for passage in answer.passages)
    lines = []
    for label, rule in rules.items():
        texts = list(map(rule, answers))
        shares = map(bool, texts), map(metrics.has_answer, texts, gold)
        lines.append([label, *(f"{100 * sum(values) / len(texts):.1f}" for values in shares)])
    return table([f"{len(answers)} answers", "Has a place, %", "Holds the gold answer, %"], lines)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a model with its index")
    parser.add_argument("--questions", required=True)
    parser.add_argument("--count", type=int, default=200, help="so many of them, at random")
    flags = parser.parse_args(argv)
    questions = load_questions(flags.questions).shuffle(seed=0)[: flags.count]
    answers = EMDR2ForOpenQA.from_pretrained(flags.model).run_on().answer(questions["question"], batch_size=8)
    print(evidence_table(answers, questions["answers"]))


if __name__ == "__main__":
    main()
