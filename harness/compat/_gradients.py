"""Lets us see the gradients that a user's code takes, whichever function it calls for them."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

# (gradients, what each is taken with respect to) -> gradients
Change = Callable[[list[Any], list[Any]], list[Any]]


@contextlib.contextmanager
def changing_gradients(change: Change) -> Iterator[None]:
    """Only outermost calls count, and none that Horovod makes: it combines those itself."""
    import tensorflow as tf
    from tensorflow.python.ops import gradients_util

    depth = 0

    def wrapped(original: Any, place: int, name: str) -> Any:
        def differentiate(*arguments: Any, **keywords: Any) -> Any:
            nonlocal depth
            depth += 1
            try:
                found = original(*arguments, **keywords)
            finally:
                depth -= 1
            if depth or _is_called_by_horovod():
                return found
            sources = keywords[name] if name in keywords else arguments[place]
            changed = change(tf.nest.flatten(found), tf.nest.flatten(sources))
            return tf.nest.pack_sequence_as(found, changed)

        return differentiate

    helper, tape = gradients_util._GradientsHelper, tf.GradientTape.gradient
    gradients_util._GradientsHelper = wrapped(helper, 1, "xs")
    tf.GradientTape.gradient = wrapped(tape, 2, "sources")
    try:
        yield
    finally:
        gradients_util._GradientsHelper, tf.GradientTape.gradient = helper, tape


def _is_called_by_horovod() -> bool:
    frame = inspect.currentframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("horovod."):
        frame = frame.f_back
    return frame is not None
