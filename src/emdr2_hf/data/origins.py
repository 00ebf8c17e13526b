"""Where passages came from, and how they were read."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from emdr2_hf.data.dataset_sources import is_on_the_hub
from emdr2_hf.data.ignoring import exclusions
from emdr2_hf.data.records import Source


@dataclass(frozen=True, eq=False, kw_only=True)
class Origin:
    """All that it takes to read a source again. Two that look alike are still two sources.

    Attributes:
        place: an absolute path or a Hub data set's name. It is None for rows in memory, and in a published index.
        in_memory: whether the source was given as rows.
        columns: the user's names for ours.
        exclude: the user's patterns. None stands for some that are not known, since they are never published.
        split: how its texts were split, if that is known.
        first_id: the number from which its rows without ids are counted.
        digests: of the files of a folder's documents, by name, as they were when they gave their passages.
        cutting: a digest of all that decided where those were cut.
    """

    place: str | None = None
    in_memory: bool = False
    columns: Mapping[str, str] | None = None
    exclude: tuple[str, ...] | None = ()
    split: str | None = None
    first_id: int = 0
    digests: Mapping[str, str] = field(default_factory=dict, repr=False)
    cutting: str | None = None

    @classmethod
    def of(
        cls, source: Source, columns: Mapping[str, str] | None = None, exclude: Iterable[str] = (), first_id: int = 0
    ) -> "Origin":
        place = place_of(source)
        patterns = exclusions(exclude, Path(place or ""))
        return cls(place=place, in_memory=place is None, columns=columns, exclude=patterns, first_id=first_id)

    @property
    def path(self) -> Path | None:
        """Its place, if that is on this machine."""
        return Path(self.place) if self.place and Path(self.place).is_absolute() else None

    @property
    def is_missing(self) -> bool:
        return self.path is not None and not _exists(str(self.path))

    def part_at(self, other: "Origin") -> Path | None:
        """Where the other lies within this source, by name or by where links lead. For the same source that is "."."""
        if self.path is None or other.path is None:
            return Path() if self.place and self.place == other.place else None
        for inner, outer in ((other.path, self.path), (_resolved(other.path), _resolved(self.path))):
            if inner.is_relative_to(outer):
                return inner.relative_to(outer)
        return None


def place_of(source: Source) -> str | None:
    if not isinstance(source, str | os.PathLike):
        return None
    name = os.path.expanduser(source)  # noqa: PTH111, since a Path would rewrite a Hub data set's name
    return name if is_on_the_hub(name) and not _exists(name) else os.path.abspath(name)  # noqa: PTH100


def _exists(name: str) -> bool:
    """The name of a saved data set may end in that of a split."""
    return any(map(os.path.exists, (name, name.rpartition(":")[0])))


def _resolved(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises at a loop of links
