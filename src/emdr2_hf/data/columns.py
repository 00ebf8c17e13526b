"""Finding the columns that a loader needs: by their usual names, in any case, or as the user names them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from emdr2_hf.errors import InputError, require_known

Usual = Mapping[str, Sequence[str]]


class Columns:
    """`usual` gives each of our names its other names, and its first entry is the column that every row needs."""

    def __init__(self, usual: Usual, chosen: Mapping[str, str] | None = None) -> None:
        if not isinstance(chosen, Mapping | None):
            raise InputError(f'columns must map our names to yours, as in {{"text": "body"}}, not {chosen!r:.60}.')
        for name in chosen or ():
            require_known("column to name", name, usual)
        self._usual, self._chosen = usual, dict(chosen or {})
        self.main = next(iter(usual), "text")
        self._last: tuple[tuple[Any, ...], list[str]] = ((), [])

    def has_main(self, names: Iterable[Any]) -> bool:
        known = [self._chosen[self.main]] if self.main in self._chosen else [self.main, *self._usual.get(self.main, ())]
        return not set(map(_key, known)).isdisjoint(map(_key, names))

    @property
    def main_is_named(self) -> bool:
        return self.main in self._chosen

    def is_sure_of(self, names: Iterable[Any]) -> bool:
        """Whether the main column is there under our name or the user's, and not merely under a usual one."""
        return _key(self._chosen.get(self.main, self.main)) in map(_key, names)

    def knows_all(self, names: Iterable[Any]) -> bool:
        known = {_key(name) for role, others in self._usual.items() for name in (role, *others)}
        return known.issuperset(map(_key, names))

    def origin(self, name: str) -> str | None:
        """The usual name that the last row had for one of our columns; None if the user named it."""
        given, ours = self._last
        return _key(given[ours.index(name)]) if name in ours and name not in self._chosen else None

    def named(self, place: str, row: Mapping[Any, Any]) -> dict[str, Any]:
        if (names := tuple(row)) != self._last[0]:
            self._last = names, self._renamed(place, [str(name).strip() for name in names])
        return dict(zip(self._last[1], row.values(), strict=True))

    def _renamed(self, place: str, names: list[str]) -> list[str]:
        ours: dict[str, str] = {}
        for role in sorted(self._usual, key=lambda role: role not in self._chosen):
            wanted = [[self._chosen[role]]] if role in self._chosen else [[role], self._usual[role]]
            matches = ([n for n in names if _key(n) in map(_key, group) and n not in ours] for group in wanted)
            found = next(filter(None, matches), [])
            if len(found) > 1:
                raise InputError(
                    f"{place}: both {found[0]!r} and {found[1]!r} could be the {role}. Rename one, or name the column: "
                    + how_to_name(role, found[0])
                )
            if not found and role in self._chosen:
                raise InputError(
                    f"{place}: no {self._chosen[role]!r} column. The columns are: {', '.join(names):.200}."
                )
            ours |= dict.fromkeys(found, role)
        # A column that loses its name to the user's choice is kept under another.
        renamed = [ours.get(name, f"original_{name}" if name in ours.values() else name) for name in names]
        require_distinct(place, renamed)
        return renamed


def how_to_name(role: str, name: str) -> str:
    return f"columns={{{role!r}: {name!r}}}, or {role}={name} after --passage-columns or --question-columns."


def require_distinct(place: str, names: Sequence[str]) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise InputError(f"{place}: two columns are named {name!r}.")
        seen.add(name)


def column_pairs(pairs: Sequence[str] | None) -> dict[str, str] | None:
    """The command line's `text=body id=key` as a mapping."""
    for pair in pairs or ():
        if "=" not in pair:
            raise InputError(f"Name a column as in text=body, not {pair!r}.")
    return {pair.partition("=")[0]: pair.partition("=")[2] for pair in pairs} if pairs else None


def _key(name: Any) -> str:
    return "_".join(str(name).lower().split())
