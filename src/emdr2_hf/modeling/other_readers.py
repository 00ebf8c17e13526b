"""Whatever is given as a `reader`, a `teacher` or a `generator`, as a `Reader`."""

import os
from typing import Any, TypeAlias

from transformers import PreTrainedModel

from emdr2_hf._files import StrPath
from emdr2_hf.backbones.loading import is_extractive
from emdr2_hf.errors import InputError
from emdr2_hf.interfaces import reader_of
from emdr2_hf.modeling.reader import EMDR2FiDReader
from emdr2_hf.modeling.span_reader import EMDR2SpanReader
from emdr2_hf.readers.base import Reader

AnyReader: TypeAlias = Reader | PreTrainedModel | StrPath


def as_reader(given: AnyReader, beside: EMDR2FiDReader, **settings: Any) -> Reader:
    """One that is given by name computes where and as `beside` does. One that writes gets the `settings`."""
    if isinstance(given, Reader):
        return given
    if isinstance(given, str | os.PathLike):
        kind, settings = (EMDR2SpanReader, {}) if is_extractive(os.fspath(given)) else (EMDR2FiDReader, settings)
        settings |= {"uniform_questions": True} if beside.config.uniform_questions else {}
        precision = beside.run_precision or beside.config.precision or "fp32"
        return kind.from_backbones(given, **settings).run_on(beside.device, precision)
    if isinstance(given, PreTrainedModel) and isinstance(reader := reader_of(given), Reader):
        return reader
    raise InputError(
        f"A reader is an instance of a subclass of Reader, a model that has one, or a model's name, not a "
        f"{type(given).__name__}."
    )
