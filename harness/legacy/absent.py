"""Stands in for the modules of TensorFlow 1.15 that can be imported here, but not used."""

import types
from typing import Any, NoReturn

from harness.legacy import guards


class AbsentModule(types.ModuleType):
    """A placeholder for a removed TF1 module, or a name in one, that raises an error when used.

    Scripts import much that a run never uses, so importing it or subclassing it succeeds. Calling
    it or instantiating a subclass raises `ImportError`. Reading an attribute raises
    `AttributeError`, except to name a base class.

    Args:
        name: Its dotted name.
        explanation: The message of the error, which says what to use instead.
    """

    def __init__(self, name: str, explanation: str) -> None:
        super().__init__(name, explanation)
        self.__path__: list[str] = []
        self.__all__: list[str] = []

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("__") and guards.site().is_base_class:
            return self
        raise AttributeError(self.__doc__)

    def __call__(self, *arguments: Any, **options: Any) -> NoReturn:
        raise ImportError(self.__doc__)

    def __mro_entries__(self, bases: Any) -> tuple[type]:
        return (type("Absent", (), {"__new__": self}),)

    def __repr__(self) -> str:
        return f"<{self.__doc__}>"
