"""Digests of values, texts and weights, and results that are cached under them.

Saved models, indexes, runs and feedback files hold these digests, so none may change. They depend on no name or
serialisation that a library could change. torch is imported late, since the processes that parse documents need none.
"""

import json
import uuid
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import xxhash
from huggingface_hub import cached_assets_path

from emdr2_hf.storage.files import StrPath, make_folder

if TYPE_CHECKING:
    from torch.nn import Module

T = TypeVar("T")
_SAMPLED = 256  # values of each tensor


def value_digest(value: Any) -> str:
    """Of anything that JSON can hold."""
    return xxhash.xxh3_128_hexdigest(_as_json(value))


def short_value_digest(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(_as_json(value))


def rows_digest(rows: Iterable[Any]) -> str:
    """Of many values, which are not all held at once."""
    digest = xxhash.xxh3_128()
    for row in rows:
        digest.update(_as_json(row))
    return digest.hexdigest()


def text_digest(text: str | bytes) -> str:
    return xxhash.xxh3_64_hexdigest(_as_bytes(text))


def long_text_digest(text: str | bytes) -> bytes:
    """For where two texts among billions must not share one."""
    return xxhash.xxh3_128_digest(_as_bytes(text))


def brief_text_digest(text: str) -> str:
    """For where thousands are kept in a config."""
    return xxhash.xxh32_hexdigest(text.encode())


def weights_digest(module: "Module") -> str:
    """The parameters' values as "<dtype>:<digest>". Adapters that have learned nothing yet do not count."""
    named = dict(module.named_parameters())
    is_adapted = any(weight.any() for name, weight in named.items() if ".lora_B." in name)
    weights = [weight for name, weight in named.items() if is_adapted or ".lora_" not in name]
    dtype = str(weights[0].dtype).removeprefix("torch.")
    return f"{dtype}:{_tensors_digest(weights)}"


def rounded_weights_digest(module: "Module") -> str:
    """Of the weights in bf16, so that it holds in either precision."""
    return _tensors_digest(weight.detach().cpu().bfloat16() for weight in module.parameters())


def sampled_weights_digest(module: "Module") -> str:
    """Of a few values of each tensor. Training changes it; a cast to bf16, or a copy of a tower, does not."""
    samples = set()
    for weight in module.parameters():
        values = weight.detach().reshape(-1)
        sample = values[:: max(1, len(values) // _SAMPLED)]
        samples.add(bytes(_tensor_bytes(sample.cpu().bfloat16().contiguous())))
    return text_digest(b"".join(sorted(samples)))


def first_weights(module: "Module") -> list[float]:
    """The first value of each tensor. This is no digest, but a sign of training that is cheap enough for every call."""
    import torch

    firsts = [weight.detach().flatten()[:1] for weight in module.parameters() if not weight.is_meta]
    return list(torch.cat([first.to(firsts[0].device) for first in firsts]).tolist()) if firsts else []


def _tensors_digest(tensors: Iterable[Any]) -> str:
    digests = sorted(xxhash.xxh3_128_digest(_tensor_bytes(tensor)) for tensor in tensors)
    return long_text_digest(b"".join(digests)).hex()


def _tensor_bytes(tensor: Any) -> Any:
    import torch

    return tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data


def _as_json(value: Any) -> bytes:
    return json.dumps(value, sort_keys=True, default=str).encode()


def _as_bytes(text: str | bytes) -> bytes:
    return text.encode() if isinstance(text, str) else text


class Journal:
    """Results that cost a model's time, kept on disk so that nothing is asked twice.

    Each process appends to its own file, so none needs a lock, and a kill loses a line. `source` is all that the
    results depend on. One of None cannot be told from another, so its results stay in memory.
    """

    def __init__(self, root: StrPath | None, kind: str, source: Any) -> None:
        self._file: Path | None = None
        self._known: dict[str, Any] = {}
        if source is None:
            return
        cache = Path(root).expanduser() if root else cached_assets_path("emdr2_hf", kind)
        folder = cache / value_digest(source)
        make_folder(folder)
        self._file = folder / f"{uuid.uuid4().hex}.jsonl"
        for path in sorted(folder.glob("*.jsonl")):
            for line in path.read_bytes().splitlines():
                with suppress(ValueError, TypeError):
                    self._known.update([json.loads(line)])

    def __len__(self) -> int:
        return len(self._known)

    def get(
        self, items: Sequence[T], key: Callable[[T], Any], compute: Callable[[list[T]], list[Any]], at_once: int
    ) -> list[Any]:
        """`compute(items)`, run only on those not seen before."""
        keys = [value_digest(key(item)) for item in items]
        new = {name: item for name, item in zip(keys, items, strict=True) if name not in self._known}
        names = list(new)
        for start in range(0, len(names), at_once):
            part = names[start : start + at_once]
            results = compute([new[name] for name in part])
            self._keep(list(zip(part, results, strict=True)))
        return [self._known[name] for name in keys]

    def _keep(self, rows: list[tuple[str, Any]]) -> None:
        if self._file:
            with self._file.open("a", encoding="utf-8") as file:
                file.write("".join(json.dumps(row) + "\n" for row in rows))
        self._known.update(rows)
