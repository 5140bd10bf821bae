"""Supports TF_ENABLE_AUTO_MIXED_PRECISION, which turned on float16 in NVIDIA's containers."""

import functools
import inspect
import logging
import os
from typing import Any

from harness.compat import Tensor, tf
from harness.optim import sparse
from harness.optim.loss_scale import ScalingPolicy, all_finite
from harness.patching import Patch, When

log = logging.getLogger("tensorflow")

_VARIABLE = "TF_ENABLE_AUTO_MIXED_PRECISION"
_FIRST_SCALE, _POLICY = 2.0**15, ScalingPolicy(good_steps=2000)

_GRAPH_REWRITE = Patch(
    When.TF1,
    "tensorflow.python.training.experimental.mixed_precision_global_state"
    ".is_mixed_precision_graph_rewrite_enabled",
    f"Turns on Grappler's float16 rewrite in each new session if `{_VARIABLE}` is set.",
)
_LOSS_SCALING = Patch(
    When.TF1,
    "tensorflow.compat.v1.train.Optimizer.compute_gradients",
    f"Scales the loss, and makes the optimizer skip updates that overflow, if `{_VARIABLE}` is "
    "set. It does nothing if a class with `LossScale` in its name is on the call stack.",
)


def follow_environment() -> None:
    """Patches sessions and optimizers to obey TF_ENABLE_AUTO_MIXED_PRECISION from now on.

    While that environment variable is 1 or true, as in NVIDIA's TF1 containers, new sessions use
    Grappler's float16 rewrite, and optimizers scale the loss dynamically. Scripts set the variable
    as they run, so it is read again for each session and each call of `compute_gradients`.
    """
    _GRAPH_REWRITE.wrap(lambda is_enabled: is_enabled() or _is_on("GRAPH_REWRITE"))
    _LOSS_SCALING.wrap(_scaled_gradients)


def _scaled_gradients(original: Any, self: Any, loss: Any, *arguments: Any, **options: Any) -> Any:
    if not _is_on("LOSS_SCALING") or tf.executing_eagerly() or _is_scaled_by_caller():
        return original(self, loss, *arguments, **options)
    scaler = getattr(self, "_automatic_scaler", None)
    if scaler is None or scaler.graph is not tf.get_default_graph():
        scaler = self._automatic_scaler = _Scaler(self)
    scale = scaler.scale()
    loss = tf.convert_to_tensor(loss() if callable(loss) else loss)
    pairs = original(self, sparse.times(loss, scale), *arguments, **options)
    return [(x if x is None else sparse.times(x, 1 / scale), variable) for x, variable in pairs]


def _is_on(part: str) -> bool:
    value = os.environ.get(f"{_VARIABLE}_{part}", os.environ.get(_VARIABLE, ""))
    return value.lower() in ("1", "true")


def _is_scaled_by_caller() -> bool:
    """Returns whether a loss-scaling optimizer is on the call stack, so the loss is already scaled.

    Scripts carry their own copies of such classes, so it looks for a method of any object whose
    class has `LossScale` in its name.
    """
    callers = (record.frame.f_locals.get("self") for record in inspect.stack(0))
    return any("LossScale" in type(caller).__name__ for caller in callers)


class _Scaler:
    """One optimizer's dynamic loss scale, for TF_ENABLE_AUTO_MIXED_PRECISION.

    Creating it replaces `optimizer.apply_gradients` with a version that skips an update whose
    gradients overflow, and adjusts the scale. The caller multiplies the loss by `scale()`, and
    divides the gradients by it. The state is in no collection and needs no initializer, so
    checkpoints do not contain it.
    """

    def __init__(self, optimizer: Any) -> None:
        log.warning("%s is set, so the loss is scaled dynamically.", _VARIABLE)
        self.graph, self._apply = tf.get_default_graph(), type(optimizer).apply_gradients
        optimizer.apply_gradients = functools.partial(self._apply_if_finite, optimizer)
        with tf.init_scope(), tf.device(None), tf.device("/cpu:0"):
            name = self.graph.unique_name("automatic_loss_scale")
            self._handle = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[2], shared_name=name)
            # The scale, and the good steps since it changed.
            self._state = tf.cond(
                tf.raw_ops.VarIsInitializedOp(resource=self._handle),
                lambda: tf.raw_ops.ReadVariableOp(resource=self._handle, dtype=tf.float32),
                lambda: tf.constant([_FIRST_SCALE, 0.0]),
            )

    def scale(self) -> Tensor:
        return self._state[0]

    def _apply_if_finite(
        self, optimizer: Any, grads_and_vars: Any, *arguments: Any, **options: Any
    ) -> Any:
        pairs = list(grads_and_vars)
        if tf.get_default_graph() is not self.graph:
            return self._apply(optimizer, pairs, *arguments, **options)
        finite = all_finite(gradient for gradient, _ in pairs)
        update = tf.cond(
            finite, lambda: tf.group(self._apply(optimizer, pairs, *arguments, **options)), tf.no_op
        )
        scale, good = tf.unstack(self._state, 2)
        state = tf.stack(_POLICY.next_state(finite, scale, good, tf.constant(0))[:2])
        with tf.control_dependencies([update]):
            return tf.raw_ops.AssignVariableOp(resource=self._handle, value=state)
