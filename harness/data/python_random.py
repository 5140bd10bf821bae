"""Seeds the global generators of `random` and NumPy for a user's `input_fn`.

An `input_fn` that shuffles with them must give the same order on every rank, and again when the
run resumes. A generator that the user's modules seed or draw from as they are imported is not
seeded again, so that such code gets the numbers that it would get from a plain Estimator.
"""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np

# For each generator, the functions that get its state, set its state and seed it.
_GENERATORS: tuple[tuple[Any, Any, Any], ...] = (
    (random.getstate, random.setstate, random.seed),
    (np.random.get_state, np.random.set_state, lambda seed: np.random.seed(seed % 2**32)),
)
# By the name of a model's module: the states before its import, and then which of them it changed.
_before_import: dict[str, list[Any]] = {}
_changed_by: dict[str, list[bool]] = {}


def note_states_before_import(model: str) -> None:
    """Call it just before the module that --model names is imported, unless it already was."""
    _before_import[model.partition(":")[0]] = _states()


class PythonRandom:
    """The generators as the user's modules left them. Make it once those are imported."""

    def __init__(self, model: str = "") -> None:
        self._after_import, module = _states(), model.partition(":")[0]
        if before := _before_import.pop(module, None):
            _changed_by[module] = list(map(_differ, before, self._after_import))
        # A script that imported the module itself may have seeded either.
        self._is_users = _changed_by.get(module, [True] * len(_GENERATORS))

    def start_training_input(self, seed: int) -> None:
        """Sets the generators for a call of the training `input_fn`, whatever was called before."""
        for (_, set_state, set_seed), state, is_users in zip(
            _GENERATORS, self._after_import, self._is_users, strict=True
        ):
            if is_users:
                set_state(state)
            else:
                set_seed(seed)

    def start_evaluation_input(self, seed: int) -> None:
        for (_, _, set_seed), is_users in zip(_GENERATORS, self._is_users, strict=True):
            if not is_users:
                set_seed(seed)

    @contextlib.contextmanager
    def restored_afterwards(self) -> Iterator[contextlib.ExitStack]:
        """Undoes our seeding, so that noise that the model draws differs between the ranks.

        Calling `pop_all` on the result keeps the seeded states instead.
        """
        with contextlib.ExitStack() as stack:
            for (get_state, set_state, _), is_users in zip(
                _GENERATORS, self._is_users, strict=True
            ):
                if not is_users:
                    stack.callback(set_state, get_state())
            yield stack


def _states() -> list[Any]:
    return [get_state() for get_state, _, _ in _GENERATORS]


def _differ(before: Any, after: Any) -> bool:
    return not all(map(np.array_equal, before, after))
