"""Horovod's optimizers and its gradient tape, on one rank.

There Horovod skips the all-reduce of gradients, and with it their compression and
`gradient_predivide_factor`. What remains is `sparse_as_dense` and `backward_passes_per_step`.
"""

import copy
from typing import Any, Callable, Dict, List

import tensorflow as tf

v1 = tf.compat.v1
ADASUM = "Adasum"
_RELEASE = tuple(int(x) for x in tf.__version__.split(".")[:2])


def DistributedOptimizer(
    optimizer: Any,
    name: Any = None,
    use_locking: bool = False,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = None,
    sparse_as_dense: bool = False,
    backward_passes_per_step: int = 1,
    op: Any = None,
    gradient_predivide_factor: float = 1.0,
    average_aggregated_gradients: bool = False,
    **grouping: Any,
) -> Any:
    """Stands in for `horovod.tensorflow.DistributedOptimizer`."""
    if op == ADASUM:  # Horovod then leaves both steps to the wrapped optimizer.
        sparse_as_dense, backward_passes_per_step = False, 1
    passes = _Passes(sparse_as_dense, backward_passes_per_step, average_aggregated_gradients)
    if isinstance(optimizer, v1.train.Optimizer):
        passes.name = name or "Distributed" + type(optimizer).__name__
        return _Wrapper(optimizer, use_locking, passes)
    return _remade(optimizer, passes)


def keras_optimizer(
    optimizer: Any,
    name: Any = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = None,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: Any = None,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    **grouping: Any,
) -> Any:
    """Stands in for the `DistributedOptimizer` of Horovod's modules for Keras."""
    passes = _Passes(sparse_as_dense, backward_passes_per_step, average_aggregated_gradients)
    return _remade(optimizer, passes)


def DistributedGradientTape(
    gradtape: Any,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = None,
    sparse_as_dense: bool = False,
    *arguments: Any,
    **options: Any,
) -> Any:
    """Stands in for `horovod.tensorflow.DistributedGradientTape`."""
    if not sparse_as_dense:
        return gradtape
    base = type(gradtape)

    def gradient(self: Any, *given: Any, **named: Any) -> List[Any]:
        return _dense(base.gradient(self, *given, **named))

    tape = copy.copy(gradtape)
    tape.__class__ = type(base.__name__, (base,), {"gradient": gradient})
    return tape


def _dense(gradients: Any) -> List[Any]:
    return [tf.convert_to_tensor(x) if isinstance(x, tf.IndexedSlices) else x for x in gradients]


class _Passes:
    """Sums the gradients of several backward passes, and applies them after the last.

    Its variables have the names and the values of Horovod's, so that both sides can be compared.
    """

    def __init__(self, sparse_as_dense: bool, count: int, averages: bool) -> None:
        self.count, self._sparse_as_dense = count, sparse_as_dense
        self._divisor = count if averages else 1
        self.name, self.is_eager = "", tf.executing_eagerly()
        self._counter: Any = tf.Variable(0) if self.is_eager and count > 1 else None
        self._sums: Dict[int, Any] = {}

    def add(self, gradients: Any) -> List[Any]:
        """Adds the gradients of one pass, and returns what `apply` should be given."""
        given = _dense(gradients) if self._sparse_as_dense else list(gradients)
        if self.count == 1:
            return given
        if any(isinstance(x, tf.IndexedSlices) for x in given):
            raise ValueError(
                "Horovod needs sparse_as_dense=True to sum tf.IndexedSlices over several "
                "backward_passes_per_step."
            )
        present = {n: x for n, x in enumerate(given) if x is not None}
        results = self._add_eagerly(present) if self.is_eager else self._add_in_graph(present)
        return [results.get(n) for n in range(len(given))]

    def apply(self, pairs: Any, update: Callable[[], Any], step: Any) -> Any:
        """Calls `update` after the last pass. After the others, it only increments `step`."""
        if self.count == 1:
            return update()

        def skip() -> Any:
            return tf.no_op() if step is None else tf.group(step.assign_add(1))

        with tf.control_dependencies([x for x, _ in pairs if x is not None]):
            is_last = tf.equal(self._counter.read_value(), 0)
            return tf.cond(is_last, lambda: tf.group(update()), skip)

    def _add_in_graph(self, gradients: Dict[int, Any]) -> Dict[int, Any]:
        def local(name: str, like: Any) -> Any:
            zeros, kept_in = tf.zeros(like.shape, like.dtype), [v1.GraphKeys.LOCAL_VARIABLES]
            return v1.get_variable(name, initializer=zeros, trainable=False, collections=kept_in)

        with v1.variable_scope(f"aggregation_variables_{self.name}0", reuse=v1.AUTO_REUSE):
            self._counter = local("aggregation_counter", tf.constant(0))
            sums = {n: local(str(n), x) for n, x in gradients.items()}
        is_first = tf.equal(self._counter, 0)
        totals = {
            n: sums[n].assign(tf.cond(is_first, lambda x=x: x, lambda n=n, x=x: sums[n] + x))
            for n, x in gradients.items()
        }
        with tf.control_dependencies(list(totals.values())):
            counted = self._counter.assign((self._counter.read_value() + 1) % self.count)
        with tf.control_dependencies([counted]):
            return {n: x / self._divisor for n, x in totals.items()}

    def _add_eagerly(self, gradients: Dict[int, Any]) -> Dict[int, Any]:
        self._counter.assign((self._counter + 1) % self.count)
        is_last, results = tf.equal(self._counter, 0), {}
        for n, gradient in gradients.items():
            if n not in self._sums:
                self._sums[n] = tf.Variable(tf.zeros_like(gradient), trainable=False)
            total = self._sums[n] + gradient
            self._sums[n].assign(tf.where(is_last, tf.zeros_like(total), total))
            results[n] = total / self._divisor
        return results


def _refuse_passes(what: str) -> NotImplementedError:
    return NotImplementedError(
        "harness.verify's stand-in for Horovod has no backward_passes_per_step above 1 for "
        f"{what}. Install Horovod in the reference environment, or verify with one pass per step."
    )


class _Wrapper(v1.train.Optimizer):  # type: ignore[name-defined]
    """Wraps a `tf.train.Optimizer`, whose own `minimize` is then not called."""

    def __init__(self, optimizer: Any, use_locking: bool, passes: _Passes) -> None:
        if passes.count > 1 and passes.is_eager:
            raise _refuse_passes("a tf.train.Optimizer in eager execution")
        super().__init__(use_locking, passes.name)
        self._optimizer, self._passes = optimizer, passes

    def compute_gradients(self, *arguments: Any, **options: Any) -> Any:
        return _added(self._passes, self._optimizer.compute_gradients(*arguments, **options))

    def apply_gradients(
        self, grads_and_vars: Any, global_step: Any = None, name: Any = None
    ) -> Any:
        pairs = list(grads_and_vars)

        def update() -> Any:
            return self._optimizer.apply_gradients(pairs, global_step=global_step, name=name)

        return self._passes.apply(pairs, update, global_step)

    def get_slot(self, *arguments: Any, **options: Any) -> Any:
        return self._optimizer.get_slot(*arguments, **options)

    def get_slot_names(self) -> Any:
        return self._optimizer.get_slot_names()

    def variables(self) -> Any:
        return self._optimizer.variables()


def _added(passes: _Passes, pairs: Any) -> List[Any]:
    gradients, variables = zip(*pairs)
    return list(zip(passes.add(gradients), variables))


def _remade(optimizer: Any, passes: _Passes) -> Any:
    """Makes a Keras optimizer anew from its config, as Horovod does, so its state is not kept."""
    if passes.count > 1 and not (passes.is_eager and _RELEASE >= (2, 4)):
        raise _refuse_passes("a Keras optimizer in graph mode or before TensorFlow 2.4")
    base: Any = type(optimizer)

    def get_gradients(self: Any, loss: Any, params: Any) -> Any:
        return passes.add(base.get_gradients(self, loss, params))

    def _aggregate_gradients(self: Any, grads_and_vars: Any) -> Any:
        return passes.add(x for x, _ in grads_and_vars)

    def compute_gradients(self: Any, *arguments: Any, **options: Any) -> Any:
        return _added(passes, getattr(base, computes)(self, *arguments, **options))

    def apply_gradients(self: Any, grads_and_vars: Any, *arguments: Any, **options: Any) -> Any:
        pairs = list(grads_and_vars)
        if _RELEASE < (2, 2):
            return base.apply_gradients(self, _added(passes, pairs), *arguments, **options)

        def update() -> Any:
            return base.apply_gradients(self, pairs, *arguments, **options)

        return passes.apply(pairs, update, self.iterations)

    # Keras's `fit` gets its gradients from another method in each of these releases.
    computes = "compute_gradients" if hasattr(base, "compute_gradients") else "_compute_gradients"
    members: Dict[str, Any] = {"get_gradients": get_gradients, "_HAS_AGGREGATE_GRAD": True}
    if _RELEASE >= (2, 4):
        members[computes] = compute_gradients
    else:
        members["_aggregate_gradients"] = _aggregate_gradients
    if passes.count > 1 or (_RELEASE < (2, 2) and hasattr(base, "apply_gradients")):
        members["apply_gradients"] = apply_gradients
    # The same name lets a saved model be loaded without Horovod.
    remade: Any = type(base.__name__, (base,), members)
    return remade.from_config(optimizer.get_config())
