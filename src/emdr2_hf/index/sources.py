"""Which source each passage of an index came from."""

import json
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from emdr2_hf._files import read_json, reading
from emdr2_hf.data.origins import Origin

_PRIVATE = ("place", "exclude", "digests", "cutting")


@dataclass(frozen=True)
class Sources:
    """Runs of passages, in order, each with its origin and its length. Rows that were added by hand have no origin."""

    runs: tuple[tuple[Origin | None, int], ...]

    @classmethod
    def of(cls, origin: Origin | None, count: int) -> "Sources":
        return cls(((origin, count),))

    def __add__(self, other: "Sources") -> "Sources":
        return Sources(self.runs + other.runs)

    @property
    def origins(self) -> list[Origin]:
        return list(dict.fromkeys(origin for origin, _ in self.runs if origin))

    def rows_of(self, origin: Origin | None) -> np.ndarray:
        """A mask of the passages."""
        return np.repeat([owner is origin for owner, _ in self.runs], [count for _, count in self.runs])

    def holding(self, given: Origin) -> tuple[Origin | None, Path]:
        """The innermost source that `given` is, or is a part of; and that part."""
        parts = [(origin, part) for origin in self.origins if (part := origin.part_at(given)) is not None]
        return min(parts, key=lambda found: len(found[1].parts)) if parts else (None, Path())

    def take(self, rows: np.ndarray) -> "Sources":
        """Those of some passages. A source that has none of them is forgotten."""
        owners = [*self.origins, None]
        numbers = np.repeat([owners.index(owner) for owner, _ in self.runs], [count for _, count in self.runs])[rows]
        edges = [0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(numbers)]
        return Sources(tuple((owners[numbers[start]], end - start) for start, end in pairwise(edges) if end > start))

    def replacing(self, old: Origin, new: Origin) -> "Sources":
        return Sources(tuple((new if origin is old else origin, count) for origin, count in self.runs))

    def forgetting(self, origin: Origin, files: Container[str]) -> "Sources":
        """Without the digests of these files of that source."""
        digests = {name: digest for name, digest in origin.digests.items() if name not in files}
        return self if digests == origin.digests else self.replacing(origin, replace(origin, digests=digests))

    def published(self) -> dict[str, Any]:
        """Plain values without any path: neither the places nor the patterns of what was excluded."""
        origins = self.origins
        return {
            "origins": [_published(origin) for origin in origins],
            "runs": [[origins.index(origin) if origin else None, count] for origin, count in self.runs],
        }

    @classmethod
    def from_published(cls, values: dict[str, Any]) -> "Sources":
        origins = [Origin(**fields | {"exclude": _patterns(fields["exclude"])}) for fields in values["origins"]]
        return cls(tuple((None if number is None else origins[number], count) for number, count in values["runs"]))

    def save_paths(self, file: Path, digest: str) -> None:
        """Write what `published` leaves out, if there is any, for the passages that have this digest."""
        paths = [{name: getattr(origin, name) for name in _PRIVATE} for origin in self.origins]
        if any(origin.place or origin.exclude for origin in self.origins):
            file.write_text(json.dumps({"corpus": digest, "origins": paths}, indent=2) + "\n", encoding="ascii")

    def with_paths(self, file: Path, digest: str) -> "Sources":
        """With what `save_paths` wrote. A download has no such file, or one that other passages left behind."""
        saved = read_json(file) if file.exists() else {}
        if saved.get("corpus") != digest:
            return self
        sources = self
        with reading(file):
            for origin, paths in zip(self.origins, saved["origins"], strict=True):
                known = replace(origin, **paths | {"exclude": _patterns(paths["exclude"])})
                sources = sources.replacing(origin, known)
        return sources


def _published(origin: Origin) -> dict[str, Any]:
    return {
        "in_memory": origin.in_memory,
        "columns": origin.columns and dict(origin.columns),
        "exclude": [] if origin.exclude == () else None,
        "split": origin.split,
        "first_id": origin.first_id,
    }


def _patterns(saved: Sequence[str] | None) -> tuple[str, ...] | None:
    return None if saved is None else tuple(saved)
