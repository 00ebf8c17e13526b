"""Where a field's value stands among the page's text."""

from emdr2_hf.data.documents.pdf import spans
from emdr2_hf.data.documents.pdf.layout import Box, Phrase, Run, body_size, rows
from emdr2_hf.data.documents.writing import TICKED, UNTICKED

_AFTER_THE_PAGE = 10**9  # in the order of drawing
_FARTHEST_LABEL = 15  # of the type's size


def field_runs(values: list[tuple[Box, str]], runs: list[Run], angle: int) -> list[Run]:
    """Each value is one line. That of a tall field stands level with its label, or else at its top."""
    found, size = [], body_size(runs)
    for place, value in values:
        box, text = place.turned(angle), " ".join(value.split())
        base = box.top - min(box.height / 2, 1.2 * size) - 0.3 * size
        if box.height > 2.4 * size:
            beside = [run for run in runs if box.bottom < run.base < box.top]
            labels = [run for run in beside if 0 <= box.left - run.right < _FARTHEST_LABEL * size]
            base = min((label.base for label in labels), default=base)
        right = min(box.right, box.left + 0.5 * size * len(text))
        if text:
            found.append(Run(text, box.left, right, base, size, angle, _AFTER_THE_PAGE, is_field=True))
    return found


def with_labels_above(phrases: list[Phrase]) -> list[Phrase]:
    """In a lone row of nothing but values, each moves up behind the label that stands over it."""
    if not any(phrase.is_field for phrase in phrases):
        return phrases
    downwards, moved = rows(phrases), set()
    for above, row, below in zip(downwards, downwards[1:], [*downwards[2:], []], strict=False):
        if not _only_values(row) or _only_values(below):
            continue
        for value in row:
            if label := next((label for label in above if _stands_over(label, value)), None):
                label.spans += spans.after(" ", value.spans)
                label.text = spans.plain(label.spans)
                moved.add(value)
    return [phrase for phrase in phrases if phrase not in moved]


def _only_values(row: list[Phrase]) -> bool:
    return bool(row) and all(phrase.is_field and not phrase.text.startswith((TICKED, UNTICKED)) for phrase in row)


def _stands_over(label: Phrase, value: Phrase) -> bool:
    near = abs(label.left - value.left) < label.size and label.base - value.base < 3 * label.size
    return near and not label.is_field
