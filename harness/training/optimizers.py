"""Optimisers. Each updates a variable in one kernel, which also scales the gradient."""

from collections.abc import Callable, Sequence
from typing import Protocol

from harness.compat import Tensor, Variable, tf
from harness.nn.fusion import Fuser

_BETA_1, _BETA_2, _EPSILON = 0.9, 0.999, 1e-6


class Optimizer(Protocol):
    def create_slots(self, variables: Sequence[Variable]) -> None: ...

    def apply(self, fuser: Fuser, variable: Variable, gradient: Tensor, scalars: Tensor) -> Tensor:
        """`scalars` is [factor on the gradient, learning rate, number of this update from 1]."""


def zeros_like_variable(variable: Variable, suffix: str, collection: str) -> Variable:
    name = f"{variable.op.name}/{suffix}"
    zeros = tf.zeros_initializer()
    return tf.get_variable(
        name, variable.shape, initializer=zeros, trainable=False, collections=[collection]
    )


class AdamWeightDecay:
    """Adam with decoupled weight decay and no bias correction."""

    _lamb = False

    def __init__(self, weight_decay: Callable[[str], float]) -> None:
        """`weight_decay` gives the rate of decay for a variable's name."""
        self._weight_decay = weight_decay
        self._moments: dict[str, list[Variable]] = {}

    def create_slots(self, variables: Sequence[Variable]) -> None:
        for variable in variables:
            self._moments[variable.op.name] = [
                zeros_like_variable(variable, slot, tf.GraphKeys.GLOBAL_VARIABLES)
                for slot in ("adam_m", "adam_v")
            ]

    def apply(self, fuser: Fuser, variable: Variable, gradient: Tensor, scalars: Tensor) -> Tensor:
        name = variable.op.name
        inputs = (variable, *self._moments[name], gradient, scalars)
        return fuser.call(_update, *inputs, decay=self._weight_decay(name), lamb=self._lamb)


class Lamb(AdamWeightDecay):
    """Adam with bias correction, its step scaled to the norm of each tensor."""

    _lamb = True


def _update(
    weight: Variable,
    first_moment: Variable,
    second_moment: Variable,
    gradient: Tensor,
    scalars: Tensor,
    *,
    decay: float,
    lamb: bool,
) -> Tensor:
    factor, rate, count = tf.unstack(scalars, 3)
    gradient *= factor
    w = weight.read_value()
    m = _BETA_1 * first_moment + (1 - _BETA_1) * gradient
    v = _BETA_2 * second_moment + (1 - _BETA_2) * tf.square(gradient)
    writes = [first_moment.assign(m, read_value=False), second_moment.assign(v, read_value=False)]
    if lamb:
        m, v = m / (1 - _BETA_1**count), v / (1 - _BETA_2**count)
    direction = m / (tf.sqrt(v) + _EPSILON)
    if decay:
        direction += decay * w
    if lamb:
        norm, length = (tf.sqrt(2 * tf.nn.l2_loss(x)) for x in (w, direction))
        rate *= tf.where_v2((norm > 0) & (length > 0), norm / length, 1.0)
    writes.append(weight.assign(w - rate * direction, read_value=False))
    with tf.control_dependencies([write for write in writes if write is not None]):
        return tf.identity(rate)
