"""Seeds the global generators of `random` and NumPy for a user's `input_fn`.

An `input_fn` that shuffles with them must give the same order on every rank, and again when the run
resumes. A generator that the user's modules seed or use as they are imported is not seeded again,
so that such code gets the numbers that it would get from a plain Estimator.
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
    """Records the states of `random` and `np.random`, to tell later if a module changed them.

    Call it just before the first import of the module that `model`, the value of --model, names.
    """
    _before_import[model.partition(":")[0]] = _states()


class PythonRandom:
    """Seeds `random` and `np.random` for an `input_fn`, unless the user's module has used them.

    Create it after importing the module that `model`, the value of --model, names.
    """

    def __init__(self, model: str = "") -> None:
        self._after_import, module = _states(), model.partition(":")[0]
        if before := _before_import.pop(module, None):
            _changed_by[module] = list(map(_differ, before, self._after_import))
        # A script that imported the module itself may have seeded either.
        self._is_users = _changed_by.get(module, [True] * len(_GENERATORS))

    def start_training_input(self, seed: int) -> None:
        """Seeds the global `random` and `np.random` with `seed`, for the training `input_fn`.

        If importing the user's module seeded or used one of the two, that one is instead reset to
        its state after the import.
        """
        for (_, set_state, set_seed), state, is_users in zip(
            _GENERATORS, self._after_import, self._is_users, strict=True
        ):
            if is_users:
                set_state(state)
            else:
                set_seed(seed)

    def start_evaluation_input(self, seed: int) -> None:
        """Seeds the global `random` and `np.random` with `seed`, for the evaluation `input_fn`.

        If importing the user's module seeded or used one of the two, that one is left as it is.
        """
        for (_, _, set_seed), is_users in zip(_GENERATORS, self._is_users, strict=True):
            if not is_users:
                set_seed(seed)

    @contextlib.contextmanager
    def restored_afterwards(self) -> Iterator[contextlib.ExitStack]:
        """Restores the states of the global `random` and `np.random` when the block ends.

        Seed them and call the `input_fn` inside the block. Otherwise the seed, which ranks share,
        would also give the model the same random numbers on every rank. A generator that the import
        of the user's module seeded or used is not restored. Calling `pop_all` on the yielded
        `ExitStack` cancels the restoring.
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
