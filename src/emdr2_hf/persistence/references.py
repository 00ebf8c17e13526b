"""A frozen reader that is saved as its name and revision, and not as its weights."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from emdr2_hf.backbones.loading import load_reader, rounded_digest
from emdr2_hf.errors import InputError, warn
from emdr2_hf.interfaces import Seq2SeqReader, reader_of


class Absent(nn.Module):
    """Stands for the backbone among the saved weights, and learns in which dtype and where it is wanted."""

    def __init__(self) -> None:
        super().__init__()
        self.absent = nn.Parameter(torch.zeros(1))


def weights_to_save(model: PreTrainedModel) -> dict[str, Tensor] | None:
    """All but the reader's, if those are still the ones that it names. None stands for all."""
    if (reader := reader_of(model)) is None or not reader.config.reader_by_name:
        return None
    if reader.config.base_digest != rounded_digest(reader.seq2seq):
        warn("The reader's weights are not those of a repository that it could name, so they are saved with it.")
        reader.config.reader_by_name = False
        return None
    prefix = "seq2seq." if reader is model else "reader.seq2seq."
    others = {name: tensor for name, tensor in model.state_dict().items() if not name.startswith(prefix)}
    return others | {f"{prefix}absent": torch.zeros(1, dtype=reader.dtype)}


def fetch_named(reader: Seq2SeqReader, options: dict[str, Any]) -> None:
    """Load the backbone that an `Absent` stands for."""
    if not isinstance(stand_in := reader.seq2seq, Absent):
        return
    config = reader.config
    (name,), (place,) = config.base_models or [""], config.base_places or [{}]
    where = {key: place[key] for key in ("revision", "subfolder") if key in place}
    backbone, _ = load_reader(name, **{key: value for key, value in options.items() if key != "revision"}, **where)
    if rounded_digest(backbone) != config.base_digest:
        raise InputError(f"{name} no longer has the weights that this model's reader was saved with.")
    reader.seq2seq = backbone.to(stand_in.absent.device, stand_in.absent.dtype).requires_grad_(False)
    config.seq2seq = backbone.config
