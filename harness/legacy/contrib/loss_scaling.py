"""`tf.contrib.mixed_precision`, with the variable names that old checkpoints hold."""

import abc
from typing import Any

from harness.compat import Tensor, tf
from harness.optim.loss_scale import ScalingPolicy, all_finite


class LossScaleManager(abc.ABC):
    """The base of the classes that keep a loss scale."""

    @abc.abstractmethod
    def get_loss_scale(self) -> Tensor: ...

    @abc.abstractmethod
    def update_loss_scale(self, finite_grads: Tensor) -> Any: ...


class FixedLossScaleManager(LossScaleManager):
    """A loss scale that never changes."""

    def __init__(self, loss_scale: float) -> None:
        if loss_scale < 1:
            raise ValueError(f"The loss scale is {loss_scale}. Give 1 or more.")
        self._scale = loss_scale

    def get_loss_scale(self) -> Tensor:
        return tf.constant(self._scale, tf.float32)

    def update_loss_scale(self, finite_grads: Tensor) -> Any:
        return tf.no_op()


class ExponentialUpdateLossScaleManager(LossScaleManager):
    """A loss scale that grows after good steps and shrinks after overflows."""

    def __init__(
        self,
        init_loss_scale: float,
        incr_every_n_steps: int,
        decr_every_n_nan_or_inf: int = 2,
        incr_ratio: float = 2,
        decr_ratio: float = 0.8,
    ) -> None:
        self._policy = ScalingPolicy(
            incr_every_n_steps, decr_every_n_nan_or_inf, incr_ratio, decr_ratio
        )
        self._loss_scale = tf.Variable(init_loss_scale, False, name="loss_scale", dtype=tf.float32)
        self._num_good_steps = tf.Variable(0, False, name="good_steps")
        self._num_bad_steps = tf.Variable(0, False, name="bad_steps")

    def get_loss_scale(self) -> Tensor:
        return self._loss_scale

    def update_loss_scale(self, finite_grads: Tensor) -> Any:
        variables = (self._loss_scale, self._num_good_steps, self._num_bad_steps)
        state = self._policy.next_state(tf.convert_to_tensor(finite_grads), *variables)
        with tf.control_dependencies(state):
            return tf.group(list(map(tf.assign, variables, state)))


class LossScaleOptimizer(tf.train.Optimizer):
    """An optimizer that scales the loss, and unscales the gradients.

    An update whose gradients overflow is skipped, and the global step stays as it was.
    """

    def __init__(self, opt: Any, loss_scale_manager: LossScaleManager) -> None:
        super().__init__(use_locking=False, name="LossScaleOptimizer")
        self._opt, self._loss_scale_manager = opt, loss_scale_manager

    def compute_gradients(self, loss: Any, *arguments: Any, **options: Any) -> list[Any]:
        scale = self._loss_scale_manager.get_loss_scale()

        def scaled() -> Tensor:
            return _times(loss() if callable(loss) else loss, scale)

        pairs = self._opt.compute_gradients(
            scaled if tf.executing_eagerly() else scaled(), *arguments, **options
        )
        return [(_times(gradient, 1 / scale), variable) for gradient, variable in pairs]

    def apply_gradients(
        self, grads_and_vars: Any, global_step: Any = None, name: str | None = None
    ) -> Any:
        pairs = list(grads_and_vars)
        finite = all_finite(gradient for gradient, _ in pairs)
        update = tf.cond(
            finite, lambda: tf.group(self._opt.apply_gradients(pairs, global_step, name)), tf.no_op
        )
        return tf.group(update, self._loss_scale_manager.update_loss_scale(finite))


def _times(value: Any, factor: Tensor) -> Any:
    """A sparse gradient becomes dense, as it did in contrib."""
    if value is None:
        return None
    return tf.convert_to_tensor(value) * tf.cast(factor, value.dtype.base_dtype)
