"""The common optimizers of `tf.contrib.opt`, with the slot names that old checkpoints hold."""

from collections.abc import Callable, Sequence
from typing import Any

from harness.compat import Tensor, Variable, tf


class DecoupledWeightDecayExtension:
    """A mixin that adds weight decay to an optimizer.

    Shrinks each weight by `weight_decay`, whatever the rate, before the optimizer's update.
    """

    def __init__(self, weight_decay: Any, *arguments: Any, **options: Any) -> None:
        self._weight_decay = weight_decay
        self._decayed: Sequence[Variable] | None = None
        super().__init__(*arguments, **options)

    @property
    def _base(self) -> Any:
        return super()

    def minimize(self, *arguments: Any, decay_var_list: Any = None, **options: Any) -> Any:
        return self._decaying(decay_var_list, lambda: self._base.minimize(*arguments, **options))

    def apply_gradients(self, *arguments: Any, decay_var_list: Any = None, **options: Any) -> Any:
        chosen = decay_var_list or self._decayed
        return self._decaying(chosen, lambda: self._base.apply_gradients(*arguments, **options))

    def _decaying(self, variables: Any, build: Callable[[], Any]) -> Any:
        self._decayed = variables
        try:
            return build()
        finally:
            self._decayed = None

    def _after_decay(self, variable: Variable, gradient: Tensor, rows: Tensor = None) -> Any:
        if self._decayed and not any(variable is other for other in self._decayed):
            return tf.control_dependencies([])
        rate = self._weight_decay() if callable(self._weight_decay) else self._weight_decay
        # The gradient may read the variable, and is that of the weights before they shrink.
        with tf.control_dependencies([gradient]):
            if rows is None:
                decay = tf.assign_sub(variable, rate * variable)
            else:
                decay = tf.scatter_sub(variable, rows, rate * tf.gather(variable, rows))
        return tf.control_dependencies([decay])

    def _apply_dense(self, grad: Tensor, var: Variable) -> Any:
        with self._after_decay(var, grad):
            return self._base._apply_dense(grad, var)

    def _resource_apply_dense(self, grad: Tensor, var: Variable) -> Any:
        with self._after_decay(var, grad):
            return self._base._resource_apply_dense(grad, var)

    def _apply_sparse(self, grad: Any, var: Variable) -> Any:
        with self._after_decay(var, grad.values, grad.indices):
            return self._base._apply_sparse(grad, var)

    def _resource_apply_sparse(self, grad: Tensor, var: Variable, indices: Tensor) -> Any:
        with self._after_decay(var, grad, indices):
            return self._base._resource_apply_sparse(grad, var, indices)


def extend_with_decoupled_weight_decay(base_optimizer: type) -> type:
    return type(f"{base_optimizer.__name__}W", (DecoupledWeightDecayExtension, base_optimizer), {})


class AdamWOptimizer(DecoupledWeightDecayExtension, tf.train.AdamOptimizer):
    """Adam with decoupled weight decay."""

    def __init__(
        self,
        weight_decay: Any,
        learning_rate: Any = 0.001,
        beta1: Any = 0.9,
        beta2: Any = 0.999,
        epsilon: Any = 1e-8,
        use_locking: bool = False,
        name: str = "AdamW",
    ) -> None:
        super().__init__(weight_decay, learning_rate, beta1, beta2, epsilon, use_locking, name)


class MomentumWOptimizer(DecoupledWeightDecayExtension, tf.train.MomentumOptimizer):
    """Momentum with decoupled weight decay."""

    def __init__(
        self,
        weight_decay: Any,
        learning_rate: Any,
        momentum: Any,
        use_locking: bool = False,
        name: str = "MomentumW",
        use_nesterov: bool = False,
    ) -> None:
        super().__init__(weight_decay, learning_rate, momentum, use_locking, name, use_nesterov)


class _RowWiseAdam(tf.train.AdamOptimizer):
    """The arithmetic that Adam's variants share."""

    def _settings(self, variable: Variable) -> list[Tensor]:
        """The corrected rate, both betas and epsilon."""
        values = (*self._get_beta_accumulators(), self._lr_t, self._beta1_t, self._beta2_t)
        power1, power2, rate, *rest = (
            tf.cast(value, variable.dtype.base_dtype) for value in (*values, self._epsilon_t)
        )
        return [rate * tf.sqrt(1 - power2) / (1 - power1), *rest]

    def _resource_apply_sparse(self, grad: Tensor, var: Variable, indices: Tensor) -> Any:
        return self._apply_sparse(tf.IndexedSlices(grad, indices), var)


class LazyAdamOptimizer(_RowWiseAdam):
    """Adam for sparse gradients. The moments of a row that has no gradient stay as they are."""

    def _apply_sparse(self, grad: Any, var: Variable) -> Any:
        rate, beta1, beta2, epsilon = self._settings(var)
        rows, m, v = grad.indices, self.get_slot(var, "m"), self.get_slot(var, "v")
        mean = beta1 * tf.gather(m, rows) + (1 - beta1) * grad.values
        square = beta2 * tf.gather(v, rows) + (1 - beta2) * tf.square(grad.values)
        return tf.group(
            tf.scatter_update(m, rows, mean),
            tf.scatter_update(v, rows, square),
            tf.scatter_sub(var, rows, rate * mean / (tf.sqrt(square) + epsilon)),
        )


class NadamOptimizer(_RowWiseAdam):
    """Adam with Nesterov momentum."""

    def _apply_dense(self, grad: Tensor, var: Variable) -> Any:
        step, moments = self._step(grad, var)
        return tf.group(tf.assign_sub(var, step), *moments)

    _resource_apply_dense = _apply_dense

    def _apply_sparse(self, grad: Any, var: Variable) -> Any:
        dense = tf.unsorted_segment_sum(grad.values, grad.indices, tf.shape(var)[0])
        step, moments = self._step(dense, var)
        return tf.group(tf.scatter_sub(var, grad.indices, tf.gather(step, grad.indices)), *moments)

    def _step(self, grad: Tensor, var: Variable) -> tuple[Tensor, list[Any]]:
        rate, beta1, beta2, epsilon = self._settings(var)
        m, v = self.get_slot(var, "m"), self.get_slot(var, "v")
        mean, square = beta1 * m + (1 - beta1) * grad, beta2 * v + (1 - beta2) * tf.square(grad)
        ahead = beta1 * mean + (1 - beta1) * grad
        return rate * ahead / (tf.sqrt(square) + epsilon), [m.assign(mean), v.assign(square)]


class LARSOptimizer(tf.train.MomentumOptimizer):
    """Momentum whose rate follows each layer's ratio of weight to gradient norms."""

    def __init__(
        self,
        learning_rate: Any,
        momentum: float = 0.9,
        weight_decay: float = 0.0001,
        eeta: float = 0.001,
        epsilon: float = 0.0,
        name: str = "LARSOptimizer",
        skip_list: Sequence[str] | None = None,
        use_nesterov: bool = False,
    ) -> None:
        super().__init__(learning_rate, momentum, name=name, use_nesterov=use_nesterov)
        self._weight_decay, self._eeta, self._epsilon = weight_decay, eeta, epsilon
        self._skip_list = skip_list or ()

    def _apply_dense(self, grad: Tensor, var: Variable) -> Any:
        rate = tf.cast(self._learning_rate_tensor, grad.dtype)
        if not any(word in var.name for word in self._skip_list):
            weights, gradients = tf.norm(var), tf.norm(grad)
            trust = (
                self._eeta * weights / (gradients + self._weight_decay * weights + self._epsilon)
            )
            rate *= tf.where((weights > 0) & (gradients > 0), trust, tf.ones_like(trust))
            grad += self._weight_decay * var
        # The rate goes into the velocity, and not onto it as in plain momentum.
        slot, momentum = self.get_slot(var, "momentum"), tf.cast(self._momentum_tensor, grad.dtype)
        velocity = momentum * slot + rate * grad
        step = momentum * velocity + rate * grad if self._use_nesterov else velocity
        return tf.group(slot.assign(velocity), tf.assign_sub(var, step))

    _resource_apply_dense = _apply_dense


class MovingAverageOptimizer(tf.train.Optimizer):
    """An optimizer that also keeps a moving average of each weight."""

    def __init__(
        self,
        opt: Any,
        average_decay: Any = 0.9999,
        num_updates: Any = None,
        sequential_update: bool = True,
    ) -> None:
        super().__init__(use_locking=False, name="MovingAverageOptimizer")
        self._optimizer, self._sequential = opt, sequential_update
        self._ema = tf.train.ExponentialMovingAverage(average_decay, num_updates)
        self._averaged: list[Variable] = []

    def compute_gradients(self, *arguments: Any, **options: Any) -> Any:
        return self._optimizer.compute_gradients(*arguments, **options)

    def apply_gradients(
        self, grads_and_vars: Any, global_step: Any = None, name: str | None = None
    ) -> Any:
        pairs = list(grads_and_vars)
        update = self._optimizer.apply_gradients(pairs, global_step=global_step, name=name)
        self._averaged = [variable for gradient, variable in pairs if gradient is not None]
        with tf.control_dependencies([update] if self._sequential else []):
            return tf.group(update, self._ema.apply(self._averaged), name="train_with_avg")

    def swapping_saver(
        self, var_list: Any = None, name: str = "swapping_saver", **options: Any
    ) -> Any:
        """A Saver that writes each average under its variable's name, and the reverse."""
        if not self._averaged:
            raise RuntimeError("Call minimize or apply_gradients before swapping_saver.")
        twins = {}
        for variable in self._averaged:
            average = self._ema.average(variable)
            twins[variable.op.name], twins[average.op.name] = average, variable
        saved = tf.global_variables() if var_list is None else var_list
        if isinstance(saved, dict):
            swapped = {
                key: twins.get(variable.op.name, variable) for key, variable in saved.items()
            }
            return tf.train.Saver(swapped, name=name, **options)
        # The parts of a partitioned variable are saved together, under the name of the whole.
        wholes: dict[str, Any] = {}
        for variable in saved:
            twin = twins.get(variable.op.name, variable)
            if part := variable._save_slice_info:
                wholes.setdefault(part.full_name, []).append(twin)
            else:
                wholes[variable.op.name] = twin
        return tf.train.Saver(wholes, name=name, **options)
