"""Intercepts the gradients that a user's code computes, whichever function it calls for them."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any

from harness.patching import Patch, When

# Computes the gradients, multiplied by the given factor unless that is None.
Differentiate = Callable[[Any], list[Any]]
Change = Callable[[Differentiate, list[Any], list[Any], bool], list[Any]]

_GRADIENTS = Patch(
    When.PLAIN_MODEL_FN,
    ["tensorflow.python.ops.gradients_util._GradientsHelper", "tensorflow.GradientTape.gradient"],
    "Scales, accumulates and all-reduces the gradients that the `model_fn` computes. The call "
    "stack shows whether Horovod asked for them, and so will all-reduce them itself.",
)


def changing_gradients(change: Change) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which `tf.gradients` and `GradientTape.gradient` call `change`.

    Nested calls, which TensorFlow makes for a loop's or a function's gradient, are not intercepted.

    Args:
        change: Called as `change(differentiate, ys, xs, by_horovod)`, and returns the gradients
            that the caller is to get, one for each of `xs`. `differentiate(factor)`, which it must
            call, computes the gradients of `ys` with respect to `xs`, multiplied by `factor` unless
            that is None. `by_horovod` says whether Horovod made the call, and so will all-reduce
            them.
    """
    import tensorflow as tf

    depth = 0

    @tf.autograph.experimental.do_not_convert
    def gradients(names: str, original: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if depth:
            return original(*arguments, **keywords)
        call = inspect.signature(original).bind(*arguments, **keywords)
        given, found, (targets, sources, seeds) = call.arguments, None, names.split()
        ys, xs = tf.nest.flatten(given[targets]), tf.nest.flatten(given[sources])

        def differentiate(factor: Any) -> list[Any]:
            nonlocal depth, found
            if factor is not None:
                given[seeds] = [
                    (tf.ones_like(y) if seed is None else seed) * tf.cast(factor, y.dtype)
                    for y, seed in itertools.zip_longest(ys, tf.nest.flatten(given.get(seeds)))
                ]
            depth += 1
            try:
                found = original(*call.args, **call.kwargs)
            finally:
                depth -= 1
            return list(tf.nest.flatten(found))

        changed = change(differentiate, ys, xs, _is_called_by_horovod())
        return tf.nest.pack_sequence_as(found, changed)

    return _GRADIENTS.wrapping(
        functools.partial(gradients, "ys xs grad_ys"),
        functools.partial(gradients, "target sources output_gradients"),
    )


def _is_called_by_horovod() -> bool:
    frame = inspect.currentframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("horovod."):
        frame = frame.f_back
    return frame is not None
