"""What ties an index to a passage tower. The digests depend on no name or serialisation that a library could change."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from emdr2_hf.configuration import vector_width
from emdr2_hf.index.build import PassageEncoder
from emdr2_hf.interfaces import Retriever
from emdr2_hf.outputs import Passage

_TEXT_SETTINGS = ("pooling", "normalize", "lowercase", "passage_prefix", "passage_format", "retriever_max_length")
_PROBE = "Zoë's CAFÉ sold 12.5 naïve cakes."


def weights_digest(tower: nn.Module) -> str:
    """The parameters' values as "<dtype>:<digest>". Adapters that have learned nothing yet do not count."""
    named = dict(tower.named_parameters())
    adapted = any(parameter.any() for name, parameter in named.items() if ".lora_B." in name)
    parameters = [parameter for name, parameter in named.items() if adapted or ".lora_" not in name]
    digests = (xxhash.xxh3_128_digest(p.detach().cpu().reshape(-1).view(torch.uint8).numpy().data) for p in parameters)
    dtype = str(parameters[0].dtype).removeprefix("torch.")
    return f"{dtype}:{xxhash.xxh3_128_hexdigest(b''.join(sorted(digests)))}"


class Fingerprint:
    """All that a retriever's passage vectors depend on, as it is now. A cast of the weights changes nothing."""

    def __init__(self, retriever: Retriever) -> None:
        encoder, weights = retriever.processor.passages, weights_digest(retriever.passage_tower)
        vocabulary = "".join(f"{number} {token}\n" for token, number in sorted(encoder.tokenizer.get_vocab().items()))
        probe = encoder([_PROBE])[0]["input_ids"].astype("<i4").tobytes()
        self.values = {"weights": weights, "tokenizer": xxhash.xxh3_128_hexdigest(vocabulary.encode() + probe)}
        self.values |= {name: getattr(retriever.config, name) for name in _TEXT_SETTINGS}
        self.before_cast = self.values | {"weights": retriever.history.before_cast.get(weights, weights)}

    def differences(self, other: dict[str, Any]) -> list[str]:
        return [key for key, value in self.values.items() if other.get(key) not in (value, self.before_cast[key])]


def passage_encoder(retriever: Retriever) -> PassageEncoder:
    def embed(titles: list[str], texts: list[str]) -> np.ndarray:
        passages = [Passage(id="", title=title, text=text) for title, text in zip(titles, texts, strict=True)]
        return retriever.embed_passages(passages).cpu().numpy()

    config = retriever.config
    is_hybrid = bool(config.lexical or config.scorers)
    return PassageEncoder(embed, vector_width(config), Fingerprint(retriever).before_cast, reads_vectors=is_hybrid)


@contextmanager
def noting_a_cast(retriever: Retriever, convert: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Around the conversion of a retriever's weights, so that the indexes of those before a cast still fit."""
    weight, digests = next(retriever.passage_tower.parameters()), retriever.history.before_cast
    probe = convert(weight.new_empty(0))
    casts = probe.dtype != weight.dtype and not (weight.is_meta or probe.is_meta)
    before = weights_digest(retriever.passage_tower) if casts else None
    yield
    if before:
        digests[weights_digest(retriever.passage_tower)] = digests.get(before, before)
