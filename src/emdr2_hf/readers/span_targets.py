"""What an extractive reader is taught: each window of a question's passages, with the spans that spell an answer."""

from dataclasses import dataclass

import numpy as np

from emdr2_hf.metrics.text import is_yes_or_no
from emdr2_hf.processing.batches import Example
from emdr2_hf.processing.tokens import Tokens
from emdr2_hf.readers.grounding import find_offsets
from emdr2_hf.readers.spans import Window
from emdr2_hf.readers.views import View


@dataclass(frozen=True)
class ViewedPassage:
    """A passage's text, the view of it that the reader gets, and the tokens of each of the view's windows."""

    text: str
    view: View
    windows: list[Tokens]


def taught_windows(example: Example, passages: list[ViewedPassage]) -> list[list[Tokens]]:
    """For each passage. An example without an answer is unanswerable, and all its windows teach that.

    If it has one that no passage holds, a passage may give it in other words, so nothing is taught.
    """
    given = [] if example.answer is None else [example.answer, *example.accepted]
    answers = [answer for answer in given if not is_yes_or_no(answer)]
    taught = [_with_targets(passage, answers) for passage in passages]
    if given and not any(map(_has_a_target, taught)):
        return [[] for _ in passages]
    return taught


def _with_targets(passage: ViewedPassage, answers: list[str]) -> list[Tokens]:
    """None if the passage has the answer only where the reader cannot mark it, as in a row that it is not shown."""
    spans = sorted({span for answer in answers for span in find_offsets(answer, passage.text)})
    windows = []
    for tokens in passage.windows:
        length = len(tokens["input_ids"])
        window = Window.of(passage.view, np.zeros((length, 2)), tokens["offsets"], 0)
        marked = [window.positions[ends] for span in spans if (ends := window.ends_of(span))]
        firsts, lasts = np.unique(np.array(marked, int).reshape(-1, 2), axis=0)[:length].T
        targets = {"in_text": np.isin(np.arange(length), window.positions), "firsts": firsts, "lasts": lasts}
        windows.append({name: ids for name, ids in tokens.items() if name != "offsets"} | targets)
    return windows if _has_a_target(windows) or not spans else []


def _has_a_target(windows: list[Tokens]) -> bool:
    return any(len(window["firsts"]) for window in windows)
