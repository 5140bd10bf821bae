"""Changes the paths that a function is called with, under every name that the function has."""

import os
import sys
import types
from typing import Any, Callable, Dict, Optional, Sequence, Tuple

from .. import hooking

Change = Callable[[Any], Any]
# An argument's position, its keywords in any release, and how to change it.
Argument = Tuple[int, str, Change]


class Hooks:
    """Wraps functions, and at the end of a `with` block also their copies in other modules."""

    def __init__(self, spared: Sequence[str] = ()) -> None:
        self._spared = spared
        self._replaced: Dict[int, Tuple[Any, Any]] = {}

    def __enter__(self) -> "Hooks":
        return self

    def __exit__(self, *_: object) -> None:
        for name, module in list(sys.modules.items()):
            if name not in self._spared and issubclass(type(module), types.ModuleType):
                # Any other way of asking would make a lazy module load.
                names = object.__getattribute__(module, "__dict__")
                for key, value in list(names.items()):
                    if id(value) in self._replaced:
                        names[key] = self._replaced[id(value)][1]

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Does what `hooking.wrap` does."""
        original = getattr(owner, name, None)
        if original is not None:
            hooking.wrap(owner, name, wrapper)
            self._replaced[id(original)] = original, getattr(owner, name)

    def change(self, owner: Any, name: str, *changes: Argument) -> None:
        """Has a function called with some of its arguments changed."""

        def call(original: Any, *arguments: Any, **keywords: Any) -> Any:
            values = list(arguments)
            for position, spellings, change in changes:
                if position < len(values):
                    values[position] = change(values[position])
                for keyword in set(spellings.split()) & set(keywords):
                    keywords[keyword] = change(keywords[keyword])
            return original(*values, **keywords)

        self.wrap(owner, name, call)


def text(path: Any) -> Optional[str]:
    """Returns a path as a string, or None for anything else, such as a descriptor or a tensor."""
    return os.fsdecode(path) if isinstance(path, (str, bytes, os.PathLike)) else None


def moved(path: Any, find: Callable[[str], str]) -> Any:
    """Returns `find(path)`, as bytes if `path` is. What is no path, or stays, is returned as is."""
    name = text(path)
    place = find(name) if name else name
    if not place or place == name:
        return path
    return os.fsencode(place) if isinstance(os.fspath(path), bytes) else place
