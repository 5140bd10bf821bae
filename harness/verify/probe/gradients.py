"""Reports each time that a script takes gradients, with `tf.gradients` or with a tape."""

import sys
import threading
from typing import Any, Callable, List

from .hooking import internal, wrap

Listener = Callable[[Any, List[Any], List[Any]], None]


def listen(listener: Listener) -> None:
    """Calls `listener(loss, sources, gradients)` after each such call, if any gradient exists.

    The sources are variables or tensors, and only those that have a gradient are listed.
    """
    tf: Any = sys.modules["tensorflow"]
    inside = threading.local()

    def report(compute: Any, targets: Any, sources: Any, is_internal: bool) -> Any:
        # TensorFlow itself takes gradients of functions, branches and loops.
        was_inside, inside.is_set = getattr(inside, "is_set", False), True
        try:
            gradients = compute()
        finally:
            inside.is_set = was_inside
        pairs = [x for x in zip(tf.nest.flatten(sources), gradients) if x[1] is not None]
        losses = [x for x in tf.nest.flatten(targets) if x is not None]
        if pairs and losses and not (was_inside or is_internal):
            listener(losses[0], [x for x, _ in pairs], [x for _, x in pairs])
        return gradients

    def symbolic(original: Any, ys: Any, xs: Any, *arguments: Any, **options: Any) -> Any:
        is_internal = options.get("src_graph") is not None
        return report(lambda: original(ys, xs, *arguments, **options), ys, xs, is_internal)

    def taped(original: Any, tape: Any, target: Any, sources: Any, *rest: Any, **more: Any) -> Any:
        return report(
            lambda: original(tape, target, sources, *rest, **more), target, sources, False
        )

    wrap(internal("ops.gradients_util", "ops.gradients_impl"), "_GradientsHelper", symbolic)
    wrap(internal("eager.imperative_grad"), "imperative_grad", taped)
