"""What counts as a right passage and a right answer for each question."""

import re
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from datasets import Dataset

from emdr2_hf.core.errors import warn
from emdr2_hf.core.outputs import Answer, Passage
from emdr2_hf.core.settings import MIN_F1
from emdr2_hf.core.words import counted
from emdr2_hf.data.questions import UNANSWERABLE_KINDS
from emdr2_hf.index.corpus import Corpus
from emdr2_hf.metrics.text import f1, has_answer, is_yes_or_no, normal_words, spaced_tokens
from emdr2_hf.readers.questions import form_of

# What counts as a right passage and a right answer for each question.


SEARCHED_PASSAGES = 200_000  # beyond this, looking for the answers would take minutes
JUDGED_BY = "judged_by"  # a column: "passage_id", "document", "answers", or "" for a question left out of recall
_LABELS = ("passage_id", "document")
Row = dict[str, Any]


def with_judges(questions: Dataset, corpus: Corpus | None) -> Dataset:
    """A question's label judges its hits, if it names something in the corpus. Else its answer does, if it can."""
    rows = plain_rows(questions)
    known = _known_labels(rows, corpus)
    searched = corpus if corpus is not None and len(corpus) <= SEARCHED_PASSAGES else None
    found = answers_in(searched, [answer for row in rows for answer in row["answers"]])
    judges, unknown = [], 0
    for row in rows:
        label = next((name for name in _LABELS if row.get(name) in known), None)
        if corpus is not None and not label and any(map(row.get, _LABELS)):
            unknown += 1
        literal = found is None or any(spaced_tokens(answer) in found for answer in row["answers"])
        judges.append(label or ("answers" if literal and not yes_or_no(row) else ""))
    if unknown:
        warn(
            f"{counted(unknown, 'question names', 'questions name')} a source that the index lacks, so it is not used."
        )
    return questions.add_column(JUDGED_BY, judges, new_fingerprint=uuid.uuid4().hex)


def _known_labels(rows: list[Row], corpus: Corpus | None) -> set[str]:
    """The passages and documents that the questions name, and that the corpus has."""
    named = [row[name] for row in rows for name in _LABELS if row.get(name)]
    if corpus is None or not named:
        return set()
    columns = (corpus.table[column].filter(corpus.holds(column, named)) for column in ("id", "doc_id"))
    return {label for column in columns for label in column.to_pylist()}


def plain_rows(questions: Dataset) -> list[Row]:
    return list(questions.select_columns([name for name in questions.column_names if name != "ctxs"]))


def is_relevant(passage: Passage, row: Row) -> bool:
    judge = row.get(JUDGED_BY)
    if judge in _LABELS:
        return row[judge] in (passage.id, passage.metadata.get("doc_id"))
    return has_answer(passage.text, row["answers"])


def counts_for_recall(row: Row) -> bool:
    return row.get(JUDGED_BY) != ""


def yes_or_no(row: Row) -> str | None:
    """The right one of the two, for a question of that kind."""
    said = {" ".join(normal_words(answer)) for answer in ([row["yes_no"]] if row.get("yes_no") else row["answers"])}
    return said.pop() if said in ({"yes"}, {"no"}) else None


def as_scored(text: str, row: Row) -> tuple[str, list[str]]:
    """An answer and its gold answers. To a yes/no question, the first word is the answer."""
    right = yes_or_no(row)
    if right:
        return " ".join(normal_words(text.replace(",", " "))[:1]), [right]
    return text, row["answers"]


def notes(questions: Dataset, ranked: bool) -> list[str]:
    """What a reader of the scores must know of the questions."""
    rows = plain_rows(questions)
    counts = {
        "are yes/no questions, and are scored by the answer's first word": sum(bool(yes_or_no(row)) for row in rows)
    }
    if ranked:
        left_out = "are left out of recall: their answer is yes, no or in no passage, and no index shows their source"
        counts["name their source, which then decides recall"] = sum(row.get(JUDGED_BY) in _LABELS for row in rows)
        counts[left_out] = sum(not counts_for_recall(row) for row in rows)
    facts = [f"{count:,} of the {len(rows):,} questions {fact}." for fact, count in counts.items() if count]
    return facts + [f"{note} They flatter: expect real questions to score lower." for note in generated_note(questions)]


def real_rows(questions: Dataset) -> list[int]:
    """Those that no model has generated."""
    marks = questions["generated"] if "generated" in questions.column_names else [False] * len(questions)
    return [row for row, is_generated in enumerate(marks) if not is_generated]


def generated_note(questions: Dataset) -> list[str]:
    count = len(questions) - len(real_rows(questions))
    if not count:
        return []
    return [f"{count:,} of the {len(questions):,} questions were generated by a model, from the passages."]


def answers_in(corpus: Corpus | None, answers: list[str]) -> set[str] | None:
    """The answers that occur, as `spaced_tokens` has them; None if they are not looked for."""
    if corpus is None:
        return None
    # An answer is looked for only where its longest word is.
    missing, found = defaultdict[str, set[str]](set), set[str]()
    for answer in filter(str.strip, map(spaced_tokens, answers)):
        missing[max(answer.split(), key=len)].add(answer)
    for text in map(spaced_tokens, corpus_texts(corpus)):
        for word in missing.keys() & text.split():
            here = {answer for answer in missing[word] if answer in text}
            found |= here
            missing[word] -= here
    return found


def corpus_texts(corpus: Corpus) -> Iterator[str]:
    return (text for batch in corpus.table.select(["text"]).to_batches(5000) for text in batch["text"].to_pylist())


# Whether an answer serves the person who asked, by the kind of question. Unlike F1, this admits a whole sentence.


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


# Answers whose point is a number. Shared words cannot tell "240" from "hours" when the gold answer is "240 hours".


_LONGEST_QUANTITY = 8  # words. In a longer gold answer, a number may be beside the point.
_SPELLED = "zero one two three four five six seven eight nine ten eleven twelve"
_DIGITS = {word: str(value) for value, word in enumerate(_SPELLED.split())}
_QUANTITY = re.compile(
    rf"""
    (?P<number> (?:(?<!\w)-)? \d+ (?:[.,]\d+)* | \b (?:{"|".join(_DIGITS)}) \b )
    (?: \s+ (?P<scale> hundred | thousand | million | billion ) \b )?
    (?= [\s-]* (?P<unit> [a-z]* ) )
    """,
    re.VERBOSE,
)
_THOUSANDS_COMMA = re.compile(r",(?=\d{3}\b)")


@dataclass(frozen=True)
class _Quantities:
    """A text's numbers, each with the word that follows it, if any; and all its words. None has a plural s."""

    units: dict[str, str]
    words: set[str]

    @classmethod
    def of(cls, text: str) -> "_Quantities":
        units = {}
        for found in _QUANTITY.finditer(text.lower()):
            digits = _THOUSANDS_COMMA.sub("", _DIGITS.get(found["number"], found["number"]))
            units[digits + (found["scale"] or "")] = found["unit"].removesuffix("s")
        words = {word.removesuffix("s") for word in re.findall("[a-z]+", text.lower())}
        return cls(units, words)

    def has_other_unit(self, number: str, other: "_Quantities") -> bool:
        return bool(self.units[number]) and self.units[number] not in other.words


def misstates(text: str, gold: str) -> bool:
    """Whether it lacks the gold answer's numbers, or has another number or unit in the place of one."""
    said, wanted = _Quantities.of(text), _Quantities.of(gold)
    if not wanted.units or len(gold.split()) > _LONGEST_QUANTITY:
        return False
    kept = wanted.units.keys() & said.units.keys()
    if not kept:
        return True
    if wanted.units.keys() - kept and said.units.keys() - kept:
        return True
    return any(said.has_other_unit(number, wanted) and wanted.has_other_unit(number, said) for number in kept)


def keeps_the_numbers(text: str, gold: str) -> bool:
    """Whether it is a part of the gold answer that has all its numbers, as "240" is of "up to 240 hours a year"."""
    said, wanted = _Quantities.of(text), _Quantities.of(gold)
    if not wanted.units or len(gold.split()) > _LONGEST_QUANTITY:
        return False
    return said.units.keys() == wanted.units.keys() and is_part(text, gold)


def is_part(part: str, whole: str) -> bool:
    """Whether its words stand in the whole, in a row."""
    words = normal_words(part)
    return bool(words) and f" {' '.join(words)} " in f" {' '.join(normal_words(whole))} "


# The report's verdict on one answer: whether it is right, and if not, what went wrong.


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
