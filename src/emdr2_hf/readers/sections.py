"""The whole list or section around a passage, which splitting may have cut into several."""

import re
from itertools import pairwise

from emdr2_hf.data.sentences import ITEM_LABEL
from emdr2_hf.index.corpus import Corpus
from emdr2_hf.outputs import Passage

_USUAL_WORDS = 250  # up to so many, a list gets the rest of its section around it
_LONGEST_LIST = 8  # passages
_ITEM = re.compile(rf"(?m)^ *{ITEM_LABEL} ")
_IN_A_LIST = re.compile(rf"{ITEM_LABEL} |  ")
Section = tuple[list[Passage], bool]  # its parts in order, and whether a list goes on beyond them


def sections_around(passage: Passage, corpus: Corpus | None) -> list[Section]:
    """What could answer "how do I": the text around the passage and, if it has no steps, the section's next ones."""
    runs = _whole_lists(corpus.section_of(passage) if corpus else [passage])
    own = next(number for number, run in enumerate(runs) if passage in run)
    found = [_grown(runs, own, passage)]
    later = [number for number in range(own + 1, len(runs)) if has_steps(joined_text(runs[number]))]
    if later and not has_steps(joined_text(found[0][0])):
        found.append(_grown(runs, later[0], runs[later[0]][0]))
    return found


def has_steps(text: str) -> bool:
    return len(_ITEM.findall(text)) > 1


def _whole_lists(parts: list[Passage]) -> list[list[Passage]]:
    """The parts in runs, between which no list is cut."""
    runs = [[parts[0]]]
    for before, after in pairwise(parts):
        if _is_one_list(before, after):
            runs[-1].append(after)
        else:
            runs.append([after])
    return runs


def _grown(runs: list[list[Passage]], place: int, needed: Passage) -> Section:
    """One run, with as many of those after it and then before it as fit."""
    chosen = runs[place]
    if len(chosen) > _LONGEST_LIST:
        first = max(0, chosen.index(needed) - _LONGEST_LIST + 1)
        return chosen[first : first + _LONGEST_LIST], True
    for run in runs[place + 1 :]:
        if _words(chosen + run) > _USUAL_WORDS:
            break
        chosen = chosen + run
    for run in reversed(runs[:place]):
        if _words(run + chosen) > _USUAL_WORDS:
            break
        chosen = run + chosen
    return chosen, False


def joined_text(parts: list[Passage]) -> str:
    """A part that opens a subsection follows its heading."""
    text = parts[0].text
    for before, after in pairwise(parts):
        heading = f"{after.title.rpartition(' > ')[2]}\n\n" if after.title != before.title else ""
        text += "\n" if _is_one_list(before, after) and not before.text.endswith(":") else "\n\n"
        text += heading + after.text
    return text


def _words(parts: list[Passage]) -> int:
    return len(joined_text(parts).split())


def _is_one_list(before: Passage, after: Passage) -> bool:
    """Whether the cut between them falls inside a list, or after the words that lead into one."""
    if before.title != after.title:
        return False
    if before.text.endswith(":"):
        return True
    if _IN_A_LIST.match(after.text):
        return bool(_IN_A_LIST.match(before.text.rpartition("\n")[2]))
    # A part begins without its indent, so only the gap in the document shows that an item goes on.
    return after.metadata["doc_start"] - before.metadata["doc_end"] > len("\n\n")
