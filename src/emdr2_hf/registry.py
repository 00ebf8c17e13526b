"""Plug-ins by name. A config stores the name, never an import path."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from emdr2_hf.errors import InputError, require_known

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


class Registry(Generic[T]):
    """The plug-ins of one kind. `build` turns a registered function and its options into the stored entry."""

    def __init__(self, kind: str, build: Callable[..., T]) -> None:
        self._kind = kind
        self._build = build
        self._entries: dict[str, T] = {}

    def register(self, name: str, **options: Any) -> Callable[[F], F]:
        """Return a decorator that registers a function under `name`."""
        if not isinstance(name, str) or not name:
            raise InputError(f'Give the {self._kind} a name, as in register("mine").')

        def decorate(function: F) -> F:
            if name in self._entries:
                raise InputError(f"The {self._kind} name {name!r} is taken.")
            self._entries[name] = self._build(function, **options)
            return function

        return decorate

    def names(self) -> list[str]:
        return sorted(self._entries)

    def get(self, name: str) -> T:
        require_known(self._kind, name, self._entries)
        return self._entries[name]
