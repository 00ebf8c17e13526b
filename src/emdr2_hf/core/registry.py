"""Plug-ins by name. A config stores the name, never an import path."""

from collections.abc import Callable
from importlib.metadata import entry_points
from typing import Any, Generic, TypeVar

from emdr2_hf.core.errors import InputError
from emdr2_hf.core.validation import require_known

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


class Registry(Generic[T]):
    """The plug-ins of one kind: those registered by decorator, and the entry points in `emdr2_hf.<group>`.

    `build` turns a registered function and its options into the stored entry. `defaults` are the built-ins whose names
    users may have taken before they came. Theirs win.
    """

    def __init__(
        self, kind: str, group: str, build: Callable[..., T] = lambda f: f, defaults: dict[str, T] | None = None
    ) -> None:
        self._kind = kind
        self._group = f"emdr2_hf.{group}"
        self._build = build
        self._entries: dict[str, T] = {}
        self._defaults = defaults or {}
        self._unclaimed: set[str] = set()  # defaults known to have no entry point: looking is slow

    def register(self, name: str, **options: Any) -> Callable[[F], F]:
        """Return a decorator that registers a function under `name`."""
        if not isinstance(name, str) or not name:
            raise InputError(f'Give the {self._kind} a name, as in register("mine").')

        def decorate(function: F) -> F:
            if name in self._entries:
                raise InputError(f"The {self._kind} name {name!r} is taken.")
            if not callable(function):
                raise InputError(f"The {self._kind} {name!r} must be a function, not {function!r:.60}.")
            self._entries[name] = self._build(function, **options)
            return function

        return decorate

    def names(self) -> list[str]:
        """All the names that `get` takes."""
        return sorted({*self._entries, *self._defaults, *entry_points(group=self._group).names})

    def get(self, name: str) -> T:
        """The plug-in of that name. An entry point is imported only when it is asked for."""
        if name not in self._entries:
            if name in self._unclaimed:
                return self._defaults[name]
            require_known(self._kind, name, self.names())
            points = entry_points(group=self._group)
            if name not in points.names:
                self._unclaimed.add(name)
                return self._defaults[name]
            point = points[name]
            try:
                function = point.load()
            except (ImportError, AttributeError) as error:
                raise InputError(f"The {self._kind} {name!r} cannot be loaded from {point.value}: {error}") from error
            if name not in self._entries:  # its module may have used the decorator, to give options
                self.register(name)(function)
        return self._entries[name]
