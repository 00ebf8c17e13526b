"""Whether text side by side is columns of prose, or a table. Distances are given as shares of the type's size."""

import re
import statistics
from itertools import pairwise

from emdr2_hf.data.documents.pdf.layout import Phrase, rows
from emdr2_hf.data.documents.pdf.spans import HYPHEN

FULL_STOP = re.compile(r"[.!?:。][\"'\u201d\u2019)\]]*$")
NARROWEST, WIDE = 7, 14  # a column's lines
TALLEST_CELL = 8  # lines
PARAGRAPH_GAP = 0.7
_PUNCTUATION = re.compile(r"[^\W\d][.,;!?](?:\s|$)|[。、\uff0c\u060c]")


def runs_on(above: Phrase, below: Phrase) -> bool:
    """Whether a sentence seems to go on from one line to the next."""
    if FULL_STOP.search(above.text) or above.is_field or below.is_field:
        return False
    first = below.text[0]
    if first.isalpha() and not (first.islower() or first.isupper()):  # a script without capitals
        return len(above.text) >= 12
    return first.islower() and (" " in above.text or above.text[-1] in ("-", HYPHEN))


def are_columns(left: list[Phrase], right: list[Phrase], size: float) -> bool:
    """The text decides. Where it leaves a doubt, so does the order of drawing."""
    ends, starts = [row[-1] for row in rows(left)], [row[0] for row in rows(right)]
    if len(ends) < 2 or _are_table_rows(turns(left, right)):
        return False
    drawn_apart = are_drawn_apart(left, right)
    edge = min(line.left for line in starts)
    nearest = [line for line in starts if line.left < edge + NARROWEST * size]
    tall = max(len(ends), len(starts)) > TALLEST_CELL
    if drawn_apart and tall and min(_unpaired(ends, nearest), _unpaired(nearest, ends)) >= 2:
        return not any(phrase.is_field for phrase in left + right)
    punctuated = drawn_apart or len(ends) < 4 or any(_PUNCTUATION.search(line.text) for line in ends + starts)
    if _is_prose(ends, size) and _is_prose([ends[-1], *starts] if len(starts) < 4 else starts, size):
        long = min(statistics.median(line.width for line in side) for side in (ends, starts)) > WIDE * size
        return (punctuated or long) and (drawn_apart or not _paragraphs_begin_together(ends, starts))
    sentences = all(line.text.endswith(".") for line in ends + starts)
    filled = _fills_a_column(ends, size) and _fills_a_column(starts, size)
    return filled and (drawn_apart or sentences) and not _paragraphs_begin_together(ends, starts)


def are_drawn_apart(left: list[Phrase], right: list[Phrase]) -> bool:
    """Whether one side is drawn after the other, but for a stray line or two on a full page."""
    return len(turns(left, right)) <= 1 + len(left + right) // 40


def turns(left: list[Phrase], right: list[Phrase]) -> list[list[Phrase]]:
    """In the order of drawing, parted wherever that comes back to the left side."""
    on_the_left = set(left)
    groups: list[list[Phrase]] = []
    for phrase in sorted(left + right, key=lambda phrase: phrase.order):
        if not groups or (phrase in on_the_left and groups[-1][-1] not in on_the_left):
            groups.append([])
        groups[-1].append(phrase)
    return groups


def _are_table_rows(groups: list[list[Phrase]]) -> bool:
    """Whether cells of several lines are drawn row by row, each row under the last."""
    for above, below in pairwise(groups):
        if min(phrase.base for phrase in above) <= max(phrase.base for phrase in below):
            return False
    return (
        any(later.base > one.base + one.size / 2 for group in groups for one, later in pairwise(group))
        and len(groups) > 1
    )


def _unpaired(own: list[Phrase], others: list[Phrase]) -> int:
    """How many lines have none beside them on the same baseline."""
    heights = {round(line.base) + slack for line in others for slack in (-2, -1, 0, 1, 2)}
    return sum(round(line.base) not in heights for line in own)


def _paragraphs_begin_together(left: list[Phrase], right: list[Phrase]) -> bool:
    """As the cells of a table's rows do."""
    own, others = _after_gaps(left), _after_gaps(right)
    return len(own) >= 2 and not _unpaired(own, others) and len(others) < 2 * len(own)


def _after_gaps(lines: list[Phrase]) -> list[Phrase]:
    apart = [below for above, below in pairwise(lines) if above.bottom - below.top > PARAGRAPH_GAP * below.size]
    return [line for line in apart if not line.text[0].islower()]


def _is_prose(lines: list[Phrase], size: float) -> bool:
    wrapped = [above for above, below in pairwise(lines) if runs_on(above, below) and above.width > NARROWEST * size]
    return len(wrapped) >= 0.3 * (len(lines) - 1)


def _fills_a_column(lines: list[Phrase], size: float) -> bool:
    """Whether most lines are long and about equally so, and few are labels or questions."""
    if len(lines) < 3 or any(line.is_field for line in lines):
        return False
    widths = [line.width for line in lines]
    labels = [line for line in lines if line.text[-1] in ":?"]
    return statistics.median(widths) > max(WIDE * size, 0.75 * max(widths)) and len(labels) < len(lines) / 3
