"""Replacing a folder's model so that the one before can be brought back. The index is not part of that."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from emdr2_hf._files import StrPath, current, locked
from emdr2_hf.errors import InputError
from emdr2_hf.hub.layout import CONFIG_FILE, PREVIOUS_FOLDER
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA
from emdr2_hf.persistence.calibrations import state_of


def restore_previous(folder: StrPath) -> None:
    """Bring back the model from before the last `learn`, with today's index. Doing so again undoes that.

    Args:
        folder: that of a saved model.

    Raises:
        InputError: learning has never replaced this model.

    Example:
        >>> restore_previous("handbook-qa")  # doctest: +SKIP
    """
    with learning_in(folder):
        if not Path(folder, PREVIOUS_FOLDER).is_dir():
            raise InputError(f"{folder} has no previous model, since learning has not replaced it.")
        previous = EMDR2ForOpenQA.from_pretrained(Path(folder, PREVIOUS_FOLDER))
        served = EMDR2ForOpenQA.from_pretrained(folder)
        _serve(previous, served, folder)  # first, so that a kill cannot lose the model that is wanted
        _keep(served, folder)


@contextmanager
def learning_in(folder: StrPath) -> Iterator[Path]:
    """Keep others from learning in a model's folder, and yield a scratch folder on the same disk."""
    if not current(Path(folder), CONFIG_FILE).is_file():
        raise InputError(f"{folder} is not the folder of a saved model. Save one there with `emdr2 index`.")
    scratch = Path(folder, ".lesson")
    with locked(Path(folder, ".learning"), f"Another process is learning in {folder}."):
        shutil.rmtree(scratch, ignore_errors=True)
        try:
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def identity_of(model: EMDR2ForOpenQA) -> list[Any]:
    """All that its answers depend on, but the passages."""
    return [state_of(model), model.config.calibration, model.config.min_confidence]


def replace_model(folder: StrPath, model: EMDR2ForOpenQA, expected: list[Any]) -> None:
    """`expected` is the identity of the model that was judged. An update of its index since then is kept."""
    served = EMDR2ForOpenQA.from_pretrained(folder)
    if identity_of(served) != expected:
        raise InputError(f"The model in {folder} was changed meanwhile, so it stays. Learn again.")
    _keep(served, folder)  # first, so that a kill cannot lose it
    _serve(model, served, folder)


def _keep(served: EMDR2ForOpenQA, folder: StrPath) -> None:
    served.save_pretrained(Path(folder, PREVIOUS_FOLDER), with_index=False, overwrite=True)


def _serve(model: EMDR2ForOpenQA, served: EMDR2ForOpenQA, folder: StrPath) -> None:
    model.attach_index(served)
    model.history.records |= served.history.records  # so that the save notices any later change
    model.save_pretrained(folder)
