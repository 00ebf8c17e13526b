"""Wording that messages share, and what counts as a word."""

import re

# The scripts that put no spaces between words, for a character class of the `regex` module.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\u30fc\uff70\uff9e\uff9f\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"


def counted(count: int, one: str, many: str | None = None) -> str:
    """As in "1 step" and "2,000 steps". Give `many` where the plural is not `one` with an s."""
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def uniform_question(question: str) -> str:
    """In lower case and with one question mark, so that neither changes what a model makes of it."""
    # Through capitals, so that "ß" and "SS" meet.
    return " ".join(question.upper().lower().split()).rstrip(" ?!.\uff1f\u3002") + "?"


def with_file_name(title: str, file: object) -> str:
    """A title, followed by the words of its file's path that it lacks, as in "Hire terms (archive 2023)"."""
    if not isinstance(file, str):
        return title
    known = {*re.findall(r"[^\W_]+", title.casefold()), "index", "readme"}
    words = re.findall(r"[^\W_]+", re.sub(r"(?i)\.\w+(\.gz)?$", "", file))
    lacking = " ".join(dict.fromkeys(word for word in words if word.casefold() not in known))
    return f"{title} ({lacking})".lstrip() if lacking else title


def inert(line: str) -> str:
    """Without the characters that a terminal would obey."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", line)
