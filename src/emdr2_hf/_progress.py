"""Progress bars."""

from typing import Any

from tqdm.auto import tqdm


def progress_bar(shown: bool, **options: Any) -> Any:
    """Tqdm reads TQDM_DISABLE only where it is not given `disable`."""
    return tqdm(**options) if shown else tqdm(disable=True, **options)
