"""Whatever is given as a `reader`, a `teacher` or a `generator`, as a `TextReader`."""

import os
from dataclasses import replace
from typing import Any, TypeAlias

import torch
from torch import Tensor
from transformers import PreTrainedModel

from emdr2_hf._files import StrPath
from emdr2_hf.configuration import settings_of
from emdr2_hf.devices import inference, on_device
from emdr2_hf.errors import InputError
from emdr2_hf.interfaces import reader_of
from emdr2_hf.modeling.reader import EMDR2FiDReader
from emdr2_hf.modeling.readers.base import Likelihoods, Reading, TextReader
from emdr2_hf.modeling.readers.endpoint import EndpointReader
from emdr2_hf.persistence.calibrations import state_of
from emdr2_hf.persistence.fingerprint import weights_digest
from emdr2_hf.processing.batches import Batch, Example, reader_batch
from emdr2_hf.processing.tokens import IGNORED_LABEL

AnyReader: TypeAlias = TextReader | PreTrainedModel | StrPath
_NO_EFFECT = ("low_memory", "fast_path", "precision", "reader_by_name", "gradient_mass")


def text_reader(given: AnyReader, beside: EMDR2FiDReader, **settings: Any) -> TextReader:
    """One that is given by name is loaded with these settings, and computes where and as `beside` does."""
    if isinstance(given, EndpointReader | LocalReader):
        return given
    if isinstance(given, str | os.PathLike):
        precision = beside.run_precision or beside.config.precision or "fp32"
        return LocalReader(EMDR2FiDReader.from_backbones(given, **settings).run_on(beside.device, precision))
    if isinstance(given, PreTrainedModel) and isinstance(reader := reader_of(given), EMDR2FiDReader):
        return LocalReader(reader)
    raise InputError(
        f"A reader is an EndpointReader, an EMDR2FiDReader, a model that has one, or a model's name, not a "
        f"{type(given).__name__}."
    )


def likelihoods(
    reader: EMDR2FiDReader, batch: Batch, log_prior: Tensor, needs: list[str], taught: Tensor | None
) -> Likelihoods:
    """A teacher's scores are spread evenly over the answer's tokens. Beside them, a frozen reader does not run."""
    if taught is None:
        return reader.method.likelihoods(batch, log_prior, needs)
    learns, mask = any(parameter.requires_grad for parameter in reader.parameters()), batch["labels"] != IGNORED_LABEL
    needs = [need for need in needs if need != "passage_likelihoods" and (learns or need != "fused_loss")]
    own = reader.method.likelihoods(batch, log_prior, needs) if needs else Likelihoods()
    return replace(own, alone=taught[..., None] * (mask / mask.sum(1, keepdim=True))[:, None])


class LocalReader:
    def __init__(self, reader: EMDR2FiDReader) -> None:
        self.reader = reader

    def identity(self, brief: bool = False) -> dict[str, Any]:
        if brief:
            return state_of(self.reader)
        settings = {name: value for name, value in settings_of(self.reader.config).items() if name not in _NO_EFFECT}
        return settings | {"weights": weights_digest(self.reader), "chat": self.reader.tokenizer.chat_template}

    def answer(self, examples: list[Example], log_prior: Tensor, **options: Any) -> Reading:
        return self.reader.method.answer(examples, log_prior.to(self.reader.device), **options)

    def judge(self, examples: list[Example]) -> list[float]:
        batch = on_device(reader_batch(self.reader.processor, examples)[0], self.reader.device)
        with inference(self.reader):
            prior = torch.zeros(len(examples), 1, device=self.reader.device)
            alone = self.reader.method.likelihoods(batch, prior, ["passage_likelihoods"]).alone
        assert alone is not None
        return alone.sum((1, 2)).tolist()

    def write(self, instructions: list[str], most_tokens: int) -> list[str]:
        processor = self.reader.processor
        batch = on_device(processor.pad([[ids] for ids in processor.instructions(instructions)]), self.reader.device)
        ids = self.reader.generate(**batch, max_new_tokens=most_tokens, decoding="fused")
        return [text.strip() for text in self.reader.tokenizer.batch_decode(ids, skip_special_tokens=True)]
