"""What an index records about itself, and the fingerprints that tie it to an encoder and a corpus."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from emdr2_hf._files import read_json, reading, require_format, write_json
from emdr2_hf.hub.layout import MANIFEST_FILE

FORMAT_VERSION = 3


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """The content of index.json."""

    format_version: int = FORMAT_VERSION
    count: int
    width: int
    dtype: str
    corpus: str  # digest of the ordered passages
    encoder: dict[str, Any]  # digests of the passage tower and its tokenizer, and its text settings
    stale_for: dict[str, Any] | None = None  # the encoder that this index was saved with, if that is another one
    factory: str | None = None
    search_parameters: str | None = None
    recall: float | None = None
    backend: str | None = None
    next_id: int = 0  # no passage, present or removed, has had a whole number this high as its id
    columns: list[str] | None = field(default=None, compare=False)  # of the passages
    splitting: dict[str, Any] | None = field(default=None, compare=False)  # as in `Corpus`

    @property
    def shape(self) -> tuple[int, int]:
        return self.count, self.width

    @property
    def kind(self) -> dict[str, Any]:
        """The options of `build_index` that give another index like this one."""
        return {name: getattr(self, name) for name in ("dtype", "factory", "search_parameters", "backend", "next_id")}

    def save(self, folder: Path) -> None:
        write_json(folder / MANIFEST_FILE, asdict(self))

    @classmethod
    def load(cls, folder: Path) -> "Manifest":
        path = folder / MANIFEST_FILE
        fields = read_json(path)
        with reading(path):
            require_format(str(path), fields.get("format_version"), FORMAT_VERSION)
            return replace(cls(**fields), format_version=FORMAT_VERSION)


def corpus_digest(passages: pa.Table) -> str:
    """A digest of the ids, titles and texts in order, however the table is cut into chunks."""
    digest = xxhash.xxh3_128()
    for name in ("id", "title", "text"):
        lengths, content = xxhash.xxh3_128(), xxhash.xxh3_128()
        for chunk in passages[name].cast(pa.string()).chunks:
            if len(chunk):
                lengths.update(pc.binary_length(chunk).to_numpy().astype("<i8").tobytes())
                _, offsets, data = chunk.buffers()
                start, end = np.frombuffer(offsets, np.int32)[[chunk.offset, chunk.offset + len(chunk)]]
                content.update(memoryview(data[start:end]))
        digest.update(lengths.digest() + content.digest())
    return digest.hexdigest()
