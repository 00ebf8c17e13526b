"""Every conversion writes stock backbones, and then starts from them as a user would."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from transformers import PreTrainedModel

from emdr2_hf.interfaces import parts_of

Model = TypeVar("Model", bound=PreTrainedModel)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    # Windows cannot remove the weights while a model has them memory-mapped.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def credited(model: Model, project: str) -> Model:
    for part in parts_of(model):
        part.config.converted_from = project
    return model
