"""Digests of a passage tower. They depend on no name or serialisation that a library could change."""

from typing import Any

import torch
import xxhash
from torch import nn

from emdr2_hf.modeling.processing import TextEncoder

_TEXT_SETTINGS = ("pooling", "normalize", "lowercase", "passage_prefix", "passage_format", "retriever_max_length")
_PROBE = "Zoë's CAFÉ sold 12.5 naïve cakes."


def weights_digest(tower: nn.Module) -> str:
    """ "<dtype>:<digest>" of the parameters' values. Adapters that have learned nothing yet do not count."""
    named = dict(tower.named_parameters())
    adapted = any(parameter.any() for name, parameter in named.items() if ".lora_B." in name)
    parameters = [parameter for name, parameter in named.items() if adapted or ".lora_" not in name]
    digests = (xxhash.xxh3_128_digest(p.detach().cpu().reshape(-1).view(torch.uint8).numpy().data) for p in parameters)
    dtype = str(parameters[0].dtype).removeprefix("torch.")
    return f"{dtype}:{xxhash.xxh3_128_hexdigest(b''.join(sorted(digests)))}"


def text_fingerprint(encoder: TextEncoder, config: Any) -> dict[str, Any]:
    vocabulary = "".join(f"{number} {token}\n" for token, number in sorted(encoder.tokenizer.get_vocab().items()))
    probe = encoder([_PROBE])[0]["input_ids"].astype("<i4").tobytes()
    digest = xxhash.xxh3_128_hexdigest(vocabulary.encode() + probe)
    return {"tokenizer": digest} | {name: getattr(config, name) for name in _TEXT_SETTINGS}
