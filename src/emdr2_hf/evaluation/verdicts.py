"""The report's verdict on one answer: whether it is right, and if not, what went wrong."""

from emdr2_hf.evaluation.grading import kind_of, serves
from emdr2_hf.evaluation.quantities import is_part, keeps_the_numbers, misstates
from emdr2_hf.evaluation.relevance import Row, counts_for_recall, is_relevant
from emdr2_hf.outputs import Answer, Passage

NOT_RETRIEVED = "not retrieved"
RANKED_OUT = "ranked out"
MISREAD = "retrieved but misread"
BADLY_CUT = "too short or too long"
SOURCE_UNKNOWN = "right passage unknown"
NOT_DECLINED = "should have declined"


def is_right(text: str | None, row: Row) -> bool:
    """The grading by kind, with a closer look at a fact's numbers."""
    if text is None:
        return False
    if kind_of(row) != "factoid":
        return serves(text, row)
    gold = _not_misstated(text, row)
    if not gold:
        return False
    return serves(text, row | {"kind": "factoid", "answers": gold}) or any(keeps_the_numbers(text, g) for g in gold)


def error_of(answer: Answer, ranked: list[Passage], row: Row) -> str:
    """The kind of error of an answer that is not right, to a question that has an answer."""
    if not counts_for_recall(row):
        return BADLY_CUT if _is_badly_cut(answer, row) else SOURCE_UNKNOWN
    if any(is_relevant(passage, row) for passage in answer.passages):
        return BADLY_CUT if _is_badly_cut(answer, row) else MISREAD
    return RANKED_OUT if any(is_relevant(passage, row) for passage in ranked) else NOT_RETRIEVED


def _is_badly_cut(answer: Answer, row: Row) -> bool:
    """Whether the reader found the right place, and gave too little or too much of it."""
    if answer.text is None or kind_of(row) == "yesno":
        return False
    if is_right(answer.phrase, row):
        return True
    return any(is_part(answer.text, gold) or is_part(gold, answer.text) for gold in _not_misstated(answer.text, row))


def _not_misstated(text: str, row: Row) -> list[str]:
    return [gold for gold in row["answers"] if not misstates(text, gold)]
