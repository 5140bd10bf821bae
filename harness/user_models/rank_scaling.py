"""Multiplies a learning rate by the number of ranks, as a Horovod script does in its `main()`."""

import contextlib
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

from harness.errors import InputError
from harness.user_models import module_flags


class RankScaling:
    """Scales the `params`, and the flags of the user's module, that --scale_by_ranks names.

    Args:
        names: The flag's value: comma-separated names.
        ranks: The number of ranks.

    Attributes:
        values: The scaled values by name, once `scaled` has been called.
    """

    def __init__(self, names: str | None, ranks: int) -> None:
        self._names = list(dict.fromkeys(filter(None, map(str.strip, (names or "").split(",")))))
        self._ranks = ranks
        self._flags = {name: x for name, x in module_flags.defined().items() if name in self._names}
        self.values: dict[str, Any] = {}

    @contextlib.contextmanager
    def in_flags(self) -> Iterator[None]:
        """Within the block, the named flags of the user's module have their scaled values.

        Outside it they keep the given ones, which the manifest records and a later run scales anew.
        """
        with contextlib.ExitStack() as stack:
            for name, flag in self._flags.items():
                stack.callback(setattr, flag, "value", flag.value)
                flag.value = self.values[name] = self._times_ranks(name, flag.value)
            yield

    def scaled(self, params: Any, is_from_flags: bool) -> Any:
        """Returns `params` with the named entries scaled. An unknown name raises `InputError`.

        Args:
            params: A dictionary, or any other object, whose attributes are not scaled.
            is_from_flags: Whether a function made `params` within `in_flags`. An entry that has a
                scaled flag's name and value is then not scaled a second time.
        """
        entries = params if isinstance(params, Mapping) else {}
        with self.in_flags():
            changed = {
                name: self._times_ranks(name, entries[name])
                for name in self._names
                if name in entries
                and not (is_from_flags and entries[name] == self.values.get(name))
            }
        if unknown := [name for name in self._names if name not in (*entries, *self._flags)]:
            known = ", ".join(map(str, [*entries, *module_flags.defined()])) or "none"
            raise InputError(
                f"--scale_by_ranks: {unknown[0]} is neither a key of the params nor a flag of the "
                f"model's module (those are: {known}). Name one of them, or multiply by "
                "hvd.size() in the model_fn."
            )
        self.values |= changed
        return {**params, **changed} if changed else params

    def _times_ranks(self, name: str, value: Any) -> Any:
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise InputError(
                f"--scale_by_ranks: {name} is {value!r}, which is not a number. Give it a number, "
                "or multiply by hvd.size() in the model_fn."
            )
        return value * self._ranks
