"""Wording that messages share."""


def counted(count: int, one: str, many: str | None = None) -> str:
    """As in "1 step" and "2,000 steps". Give `many` where the plural is not `one` with an s."""
    return f"{count:,} {one if count == 1 else many or one + 's'}"
