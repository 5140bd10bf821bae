"""Loads the `SessionRunHook`s that a script would pass to `Estimator.train` or `evaluate`."""

from collections.abc import Callable
from typing import Any

from harness.cli import objects
from harness.compat import tf
from harness.errors import InputError


class ScriptHooks:
    """The hooks that --training_hooks or --evaluation_hooks names.

    Args:
        names: The flag's value: comma-separated MODULE:NAME, each of a hook, of a list of hooks,
            or of a function or class that returns either.
        flag: The flag, for messages.
    """

    def __init__(self, names: str | None, flag: str) -> None:
        self._flag = flag
        given = filter(None, map(str.strip, (names or "").split(",")))
        self._named = [(name, objects.load(name, flag)) for name in given]
        for name, thing in self._named:
            if not _makes_hooks(thing):
                self._checked(name, thing)

    def build(self, call: Callable[[Callable[..., Any], str], Any]) -> list[Any]:
        """Returns the hooks for the default graph, in which the model has been built.

        `call(function, flag)` calls a user's function with the arguments that it names.
        """
        return [
            hook
            for name, thing in self._named
            for hook in self._checked(
                name, call(thing, self._flag) if _makes_hooks(thing) else thing
            )
        ]

    def _checked(self, name: str, given: Any) -> list[Any]:
        hooks = list(given) if isinstance(given, list | tuple) else [given]
        for hook in hooks:
            if not isinstance(hook, tf.train.SessionRunHook):
                remedy = "Name a hook, a list of hooks, or a function that returns either"
                if isinstance(hook, tf.train.CheckpointSaverListener):
                    remedy = "Give that listener to a CheckpointSaverHook, and name the hook"
                raise InputError(
                    f"{self._flag}: {name} gives a {type(hook).__name__}, which is not a "
                    f"SessionRunHook. {remedy}."
                )
        return hooks


def _makes_hooks(thing: Any) -> bool:
    return callable(thing) and not isinstance(thing, tf.train.SessionRunHook)
