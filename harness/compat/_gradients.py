"""Lets us see the gradients that a user's code takes, whichever function it calls for them."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

# Takes the gradients, each multiplied by the factor that it is given, if any.
Differentiate = Callable[[Any], list[Any]]
# Returns the gradients that the caller is to get. It is given that function, the tensors to be
# differentiated, their sources, and whether Horovod will combine the gradients.
Change = Callable[[Differentiate, list[Any], list[Any], bool], list[Any]]


@contextlib.contextmanager
def changing_gradients(change: Change) -> Iterator[None]:
    """Only outermost calls count."""
    import tensorflow as tf
    from tensorflow.python.ops import gradients_util

    depth = 0

    def wrapped(original: Any, targets: str, sources: str, seeds: str) -> Any:
        def gradients(*arguments: Any, **keywords: Any) -> Any:
            if depth:
                return original(*arguments, **keywords)
            call = inspect.signature(original).bind(*arguments, **keywords)
            given, found = call.arguments, None

            def differentiate(factor: Any) -> list[Any]:
                nonlocal depth, found
                if factor is not None:
                    ends = tf.nest.flatten(given[targets])
                    own = given.get(seeds)
                    given[seeds] = [
                        (tf.ones_like(end) if x is None else x) * tf.cast(factor, end.dtype)
                        for end, x in itertools.zip_longest(ends, tf.nest.flatten(own))
                    ]
                depth += 1
                try:
                    found = original(*call.args, **call.kwargs)
                finally:
                    depth -= 1
                return list(tf.nest.flatten(found))

            ends, starts = tf.nest.flatten(given[targets]), tf.nest.flatten(given[sources])
            changed = change(differentiate, ends, starts, _is_called_by_horovod())
            return tf.nest.pack_sequence_as(found, changed)

        return tf.autograph.experimental.do_not_convert(gradients)

    helper, tape = gradients_util._GradientsHelper, tf.GradientTape.gradient
    gradients_util._GradientsHelper = wrapped(helper, "ys", "xs", "grad_ys")
    tf.GradientTape.gradient = wrapped(tape, "target", "sources", "output_gradients")
    try:
        yield
    finally:
        gradients_util._GradientsHelper, tf.GradientTape.gradient = helper, tape


def _is_called_by_horovod() -> bool:
    frame = inspect.currentframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("horovod."):
        frame = frame.f_back
    return frame is not None
