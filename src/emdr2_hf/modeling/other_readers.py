"""Whatever is given as a `reader`, a `teacher` or a `generator`, as a `Reader`."""

import copy
import json
import os
from typing import Any, TypeAlias

from transformers import PreTrainedModel

from emdr2_hf._files import StrPath
from emdr2_hf.backbones.loading import is_extractive
from emdr2_hf.configuration import require_consistent
from emdr2_hf.errors import InputError, require_count
from emdr2_hf.interfaces import reader_of
from emdr2_hf.modeling.reader import EMDR2FiDReader
from emdr2_hf.modeling.span_reader import EMDR2SpanReader
from emdr2_hf.readers.base import Reader
from emdr2_hf.readers.endpoint import EndpointReader

AnyReader: TypeAlias = Reader | PreTrainedModel | StrPath


def named_reader(
    name: str | None, endpoint: str | None, request: str | None = None, max_requests: int | None = None
) -> AnyReader | None:
    """What a command's flags mean. `request` is JSON. Like `max_requests`, it is for an endpoint only."""
    if not endpoint:
        return name
    try:
        fields = json.loads(request or "{}")
    except ValueError:
        fields = None
    if not isinstance(fields, dict):
        raise InputError("""--request must be a JSON object, as in --request '{"max_tokens": null}'.""")
    options: dict[str, Any] = {} if max_requests is None else {"max_requests": max_requests}
    return EndpointReader(endpoint, name or "", request=fields, **options)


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


def with_answer_length(reader: Reader, tokens: int | None) -> Reader:
    """A view of a language model with this `max_answer_length`. Other readers have no such limit."""
    if tokens is None:
        return reader
    require_count("max_answer_length", tokens)
    if isinstance(reader, EndpointReader):
        remote = copy.copy(reader)
        remote.max_answer_length = tokens
        return remote
    if isinstance(reader, EMDR2FiDReader):
        local = copy.copy(reader)
        local.config = copy.copy(reader.config)
        local.config.max_answer_length = tokens
        require_consistent(local.config)
        local.processor = copy.copy(reader.processor)
        local.processor.config = local.config
        return local
    return reader
