"""Whether an answer serves the person who asked, by the kind of question. Unlike F1, this admits a whole sentence."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from emdr2_hf.data.questions import UNANSWERABLE_KINDS
from emdr2_hf.evaluation.relevance import Row, yes_or_no
from emdr2_hf.metrics.text import f1, is_yes_or_no, normal_words
from emdr2_hf.outputs import Answer
from emdr2_hf.readers.questions import form_of
from emdr2_hf.settings import MIN_F1

OUTCOMES = ("right", "wrong", "declined")
_LONGEST = {"factoid": 40, "yesno": 60, "howto": 250}  # words, of an answer that is right for what it holds


def kind_of(row: Row) -> str:
    if row.get("kind") in (*_LONGEST, *UNANSWERABLE_KINDS):
        return str(row["kind"])
    if not row.get("answers"):
        return "unanswerable"
    return "yesno" if yes_or_no(row) else "howto" if form_of(row["question"]) == "steps" else "factoid"


def serves(text: str, row: Row, min_f1: float = MIN_F1) -> bool:
    kind, gold = kind_of(row), row.get("answers") or []
    if kind not in _LONGEST:
        return False
    is_brief = len(text.split()) <= _LONGEST[kind]
    if kind == "yesno":
        first = normal_words(text.replace(",", " "))[:1]
        if first in (["yes"], ["no"]):
            return first == [yes_or_no(row)]
        return is_brief and any(_holds(text, phrase) for phrase in deciding_phrases(row))
    held = sum(_holds(text, answer) for answer in gold)
    if row.get("kind") == "howto":  # its answers are the steps, and not spellings of one answer
        return is_brief and 2 * held >= len(gold)
    return f1(text, gold) >= min_f1 or (is_brief and held > 0)


def is_sound(answer: Answer, row: Row, min_f1: float = MIN_F1) -> bool:
    """What a confidence is the probability of. A phrase must match by F1, or the longest one would be preferred."""
    if answer.kind == "phrase" and row.get("answers"):
        return f1(answer.text or "", row["answers"]) >= min_f1
    return answer.text is not None and serves(answer.text, row, min_f1)


def deciding_phrases(row: Row) -> list[str]:
    """Words by which the sentence that settles a yes/no question is known."""
    return list(row.get("phrases") or [answer for answer in row["answers"] if not is_yes_or_no(answer)])


def outcome(text: str | None, row: Row) -> str:
    return "declined" if text is None else "right" if serves(text, row) else "wrong"


def outcomes_by_kind(texts: Sequence[str | None], rows: Sequence[Row]) -> dict[str, dict[str, int]]:
    """How many answers are right, wrong and declined: for each kind of question, and then in sum."""
    kinds, sums = defaultdict[str, Counter[str]](Counter), defaultdict[str, Counter[str]](Counter)
    for text, row in zip(texts, rows, strict=True):
        kind, result = kind_of(row), outcome(text, row)
        kinds[kind][result] += 1
        sums["all answerable" if kind in _LONGEST else "all unanswerable"][result] += 1
    ordered = {kind: kinds[kind] for kind in (*_LONGEST, *UNANSWERABLE_KINDS) if kind in kinds}
    if len(ordered) > 1:
        ordered |= dict(sorted(sums.items())) if len(sums) > 1 else {}
        ordered["all"] = sum(kinds.values(), Counter())
    return {kind: {name: counts[name] for name in OUTCOMES} for kind, counts in ordered.items()}


def _holds(text: str, phrase: str) -> bool:
    words = normal_words(phrase)
    return bool(words) and f" {' '.join(words)} " in f" {' '.join(normal_words(text))} "
