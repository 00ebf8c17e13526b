"""Wording that messages share, and what counts as a word."""

# The scripts that put no spaces between words, for a character class of the `regex` module.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\u30fc\uff70\uff9e\uff9f\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"


def counted(count: int, one: str, many: str | None = None) -> str:
    """As in "1 step" and "2,000 steps". Give `many` where the plural is not `one` with an s."""
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
