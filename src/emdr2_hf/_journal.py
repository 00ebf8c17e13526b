"""Results that cost a model's time, kept on disk so that nothing is asked twice."""

import json
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import xxhash
from huggingface_hub import cached_assets_path

from emdr2_hf._files import StrPath, make_folder

T = TypeVar("T")


def digest(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


class Journal:
    """Those of one `source`. Each process appends to its own file, so none needs a lock, and a kill loses a line.

    A source of None cannot be told from another, so its results stay in memory.
    """

    def __init__(self, root: StrPath | None, kind: str, source: Any) -> None:
        self._file: Path | None = None
        self._known = dict[str, Any]()
        if source is None:
            return
        folder = (Path(root).expanduser() if root else cached_assets_path("emdr2_hf", kind)) / digest(source)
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
        keys = [digest(key(item)) for item in items]
        new = list({name: item for name, item in zip(keys, items, strict=True) if name not in self._known}.items())
        for start in range(0, len(new), at_once):
            names, part = zip(*new[start : start + at_once], strict=True)
            rows = list(zip(names, compute(list(part)), strict=True))
            if self._file:
                with self._file.open("a", encoding="utf-8") as file:
                    file.write("".join(json.dumps(row) + "\n" for row in rows))
            self._known.update(rows)
        return [self._known[name] for name in keys]
