"""The optimizers of harness's train op. A model picks one in its `Recipe`, the training settings.

They are not `tf.train.Optimizer`s: each only builds the update of one variable at a time, from a
gradient that it first multiplies by a factor for loss scaling and clipping.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from harness.compat import Tensor, Variable, tf
from harness.nn.fusion import Fuser, Kernel
from harness.optim import sparse

_BETA_1, _BETA_2, _EPSILON = 0.9, 0.999, 1e-6
# Keras's defaults, and the trust coefficient of the LARS paper.
_KERAS_EPSILON, _RMSPROP_RHO, _LARS_TRUST = 1e-7, 0.9, 0.001


class Optimizer(Protocol):
    """The interface of harness's optimizers, one of which a model gives in its `Recipe`.

    The train op computes the gradients, calls `create_slots` once, and then `apply` for each
    variable.
    """

    def create_slots(self, variables: Sequence[Variable]) -> None:
        """Creates the optimizer's state for each variable. It is called once, before `apply`."""

    def apply(self, fuser: Fuser, variable: Variable, gradient: Tensor, scalars: Tensor) -> Tensor:
        """Returns the op that updates one variable and its slots.

        Args:
            fuser: Runs the update as a `tf.function`, compiled with XLA or not.
            variable: The variable to update.
            gradient: Its gradient, not yet unscaled or clipped.
            scalars: A vector of three floats: the factor that unscales and clips the gradient, the
                learning rate, and the number of this update, counted from 1.
        """


def zeros_like_variable(variable: Variable, suffix: str, collection: str) -> Variable:
    """Creates a non-trainable variable of zeros, `VARIABLE/suffix`, shaped like `variable`.

    The new variable is added only to the graph collection `collection`.
    """
    name = f"{variable.op.name}/{suffix}"
    zeros = tf.zeros_initializer()
    return tf.get_variable(
        name, variable.shape, initializer=zeros, trainable=False, collections=[collection]
    )


class _Slotted:
    """The base of the optimizers that update a whole variable and its slots in one `tf.function`.

    A subclass lists the name suffixes of each variable's slots in `_slots`. Its `_kernel` takes a
    variable's name, and returns the update function and that function's keyword arguments.
    """

    _slots: tuple[str, ...] = ()

    def create_slots(self, variables: Sequence[Variable]) -> None:
        self._state = {
            variable.op.name: [
                zeros_like_variable(variable, slot, tf.GraphKeys.GLOBAL_VARIABLES)
                for slot in self._slots
            ]
            for variable in variables
        }

    def apply(self, fuser: Fuser, variable: Variable, gradient: Tensor, scalars: Tensor) -> Tensor:
        name = variable.op.name
        kernel, settings = self._kernel(name)
        return fuser.call(kernel, variable, *self._state[name], gradient, scalars, **settings)

    def _kernel(self, name: str) -> tuple[Kernel, dict[str, Any]]:
        raise NotImplementedError


class AdamWeightDecay(_Slotted):
    """Adam with decoupled weight decay and no bias correction, as in the original BERT.

    It uses beta1 = 0.9, beta2 = 0.999 and epsilon = 1e-6.

    Args:
        weight_decay: Maps a variable's name to its rate of weight decay, which may be 0.
    """

    _slots = ("adam_m", "adam_v")
    _corrected = False

    def __init__(self, weight_decay: Callable[[str], float]) -> None:
        self._weight_decay = weight_decay

    def _kernel(self, name: str) -> tuple[Kernel, dict[str, Any]]:
        settings = {"corrected": self._corrected, "scaled": self._is_scaled(name)}
        return _decoupled_adam, {"decay": self._weight_decay(name), **settings}

    def _is_scaled(self, name: str) -> bool:
        return False


class Lamb(AdamWeightDecay):
    """LAMB: Adam with bias correction and weight decay, whose step is scaled to each tensor's norm.

    It uses beta1 = 0.9, beta2 = 0.999 and epsilon = 1e-6.

    Args:
        weight_decay: Maps a variable's name to its rate of weight decay, which may be 0.
    """

    _corrected = True

    def _is_scaled(self, name: str) -> bool:
        return True


class UncorrectedLamb(AdamWeightDecay):
    """The LAMB optimizer in Google's form, which has no bias correction.

    Only variables with a weight decay above 0 have their step scaled by the trust ratio. The
    argument `weight_decay` maps a variable's name to its rate of weight decay.
    """

    def _is_scaled(self, name: str) -> bool:
        return self._weight_decay(name) > 0


class Adam(_Slotted):
    """Adam with bias correction, and beta1 = 0.9, beta2 = 0.999 and epsilon = 1e-7."""

    _slots = ("Adam", "Adam_1")

    def _kernel(self, name: str) -> tuple[Kernel, dict[str, Any]]:
        return _adam, {}


class RmsProp(_Slotted):
    """The RMSProp optimizer, with Keras's defaults: rho = 0.9, epsilon = 1e-7 and no momentum."""

    _slots = ("RMSProp",)

    def _kernel(self, name: str) -> tuple[Kernel, dict[str, Any]]:
        return _rmsprop, {}


class Momentum(_Slotted):
    """SGD with momentum, like `tf.train.MomentumOptimizer`.

    Args:
        momentum: The factor by which the accumulated gradient decays at each update.
    """

    _slots = ("Momentum",)

    def __init__(self, momentum: float) -> None:
        self._momentum = momentum

    def _kernel(self, name: str) -> tuple[Kernel, dict[str, Any]]:
        return _momentum, {"momentum": self._momentum}


class Lars(_Slotted):
    """LARS: SGD with momentum, with each layer's learning rate scaled to the norm of its weights.

    Its momentum slot includes the learning rate, unlike `Momentum`'s. So the slot has another name,
    which keeps either optimizer from restoring the other's from a checkpoint.

    Args:
        momentum: The factor by which the accumulated update decays.
        weight_decay: The rate of weight decay.
        skips: Takes a variable's name, and returns True if it gets neither scaling nor weight
            decay.
    """

    _slots = ("LARSOptimizer",)

    def __init__(self, momentum: float, weight_decay: float, skips: Callable[[str], bool]) -> None:
        self._momentum, self._weight_decay, self._skips = momentum, weight_decay, skips

    def _kernel(self, name: str) -> tuple[Kernel, dict[str, Any]]:
        decay = None if self._skips(name) else self._weight_decay
        return _lars, {"momentum": self._momentum, "decay": decay}


class _ByRows:
    """The base of the optimizers that, given a sparse gradient, update only the rows in it.

    They run TensorFlow's own `ResourceApply...` and `ResourceSparseApply...` ops, so dense
    gradients work too. A subclass names the op in `_rule`, gives each slot's suffix and initial
    value in `_slots`, and gives the op's other arguments in `_settings`. The op gets the first slot
    as `accum`, and any second as `linear`.
    """

    takes_sparse_gradients = True
    # The kernel's name after "ResourceApply", and each slot's suffix and first value.
    _rule: str
    _slots: dict[str, float]
    _settings: Mapping[str, float] = {}

    def create_slots(self, variables: Sequence[Variable]) -> None:
        self._state = {
            variable.op.name: [
                tf.get_variable(
                    f"{variable.op.name}/{suffix}",
                    variable.shape,
                    initializer=tf.constant_initializer(first),
                    trainable=False,
                )
                for suffix, first in self._slots.items()
            ]
            for variable in variables
        }

    def apply(self, fuser: Fuser, variable: Variable, gradient: Tensor, scalars: Tensor) -> Tensor:
        factor, rate, _ = tf.unstack(scalars, 3)
        gradient = sparse.times(gradient, factor)
        handles = [slot.handle for slot in self._state[variable.op.name]]
        inputs = {"var": variable.handle, "grad": sparse.values_of(gradient), "lr": rate}
        inputs |= dict(zip(("accum", "linear"), handles, strict=False), **self._settings)
        if sparse.is_sparse(gradient):
            inputs["indices"] = gradient.indices
        kind = "Sparse" * sparse.is_sparse(gradient)
        kernel = getattr(tf.raw_ops, f"Resource{kind}Apply{self._rule}")
        # A warm-up begins at 0, by which FTRL would divide.
        return tf.cond(rate > 0, lambda: tf.group(kernel(**inputs)), tf.no_op)


class Adagrad(_ByRows):
    """Adagrad, like `tf.train.AdagradOptimizer`.

    A sparse gradient updates only its own rows.

    Args:
        initial_accumulator_value: The starting value of each sum of squared gradients.
    """

    _rule = "Adagrad"

    def __init__(self, initial_accumulator_value: float = 0.1) -> None:
        self._slots = {"Adagrad": initial_accumulator_value}


class Ftrl(_ByRows):
    """FTRL-Proximal, like `tf.train.FtrlOptimizer`.

    A sparse gradient updates only its own rows.

    Args:
        learning_rate_power: How the learning rate falls as gradients accumulate. It must be 0 or
            less, and 0 keeps the rate fixed.
        initial_accumulator_value: The starting value of each sum of squared gradients.
        l1_regularization_strength: The weight of the L1 penalty.
        l2_regularization_strength: The weight of the L2 penalty.
    """

    _rule = "Ftrl"

    def __init__(
        self,
        learning_rate_power: float = -0.5,
        initial_accumulator_value: float = 0.1,
        l1_regularization_strength: float = 0.0,
        l2_regularization_strength: float = 0.0,
    ) -> None:
        self._slots = {"Ftrl": initial_accumulator_value, "Ftrl_1": 0.0}
        self._settings = {
            "lr_power": learning_rate_power,
            "l1": l1_regularization_strength,
            "l2": l2_regularization_strength,
        }


def after_assigning(result: Tensor, *writes: tuple[Variable, Tensor]) -> Tensor:
    """Assigns each `(variable, value)` of `writes`, and returns a tensor that waits for them all.

    That tensor is a copy of `result`, such as the learning rate, which only gives the calling
    `tf.function` something to return.
    """
    done = [variable.assign(value, read_value=False) for variable, value in writes]
    with tf.control_dependencies([write for write in done if write is not None]):
        return tf.identity(result)


def _norm(x: Tensor) -> Tensor:
    return tf.sqrt(2 * tf.nn.l2_loss(x))


def _adam(
    weight: Variable, first: Variable, second: Variable, gradient: Tensor, scalars: Tensor
) -> Tensor:
    factor, rate, count = tf.unstack(scalars, 3)
    gradient *= factor
    m = _BETA_1 * first + (1 - _BETA_1) * gradient
    v = _BETA_2 * second + (1 - _BETA_2) * tf.square(gradient)
    rate *= tf.sqrt(1 - _BETA_2**count) / (1 - _BETA_1**count)
    moved = weight - rate * m / (tf.sqrt(v) + _KERAS_EPSILON)
    return after_assigning(rate, (first, m), (second, v), (weight, moved))


def _rmsprop(weight: Variable, mean_square: Variable, gradient: Tensor, scalars: Tensor) -> Tensor:
    factor, rate, _ = tf.unstack(scalars, 3)
    gradient *= factor
    v = _RMSPROP_RHO * mean_square + (1 - _RMSPROP_RHO) * tf.square(gradient)
    moved = weight - rate * gradient / (tf.sqrt(v) + _KERAS_EPSILON)
    return after_assigning(rate, (mean_square, v), (weight, moved))


def _momentum(
    weight: Variable, velocity: Variable, gradient: Tensor, scalars: Tensor, *, momentum: float
) -> Tensor:
    factor, rate, _ = tf.unstack(scalars, 3)
    v = momentum * velocity + gradient * factor
    return after_assigning(rate, (velocity, v), (weight, weight - rate * v))


def _lars(
    weight: Variable,
    velocity: Variable,
    gradient: Tensor,
    scalars: Tensor,
    *,
    momentum: float,
    decay: float | None,
) -> Tensor:
    factor, rate, _ = tf.unstack(scalars, 3)
    gradient *= factor
    w = weight.read_value()
    if decay is not None:
        norm, length = _norm(w), _norm(gradient)
        trust = _LARS_TRUST * norm / (length + decay * norm)
        rate *= tf.where_v2((norm > 0) & (length > 0), trust, 1.0)
        gradient += decay * w
    v = momentum * velocity + rate * gradient
    return after_assigning(rate, (velocity, v), (weight, w - v))


def _decoupled_adam(
    weight: Variable,
    first_moment: Variable,
    second_moment: Variable,
    gradient: Tensor,
    scalars: Tensor,
    *,
    decay: float,
    corrected: bool,
    scaled: bool,
) -> Tensor:
    factor, rate, count = tf.unstack(scalars, 3)
    gradient *= factor
    w = weight.read_value()
    m = _BETA_1 * first_moment + (1 - _BETA_1) * gradient
    v = _BETA_2 * second_moment + (1 - _BETA_2) * tf.square(gradient)
    moments = (first_moment, m), (second_moment, v)
    if corrected:
        m, v = m / (1 - _BETA_1**count), v / (1 - _BETA_2**count)
    direction = m / (tf.sqrt(v) + _EPSILON)
    if decay:
        direction += decay * w
    if scaled:
        norm, length = _norm(w), _norm(direction)
        rate *= tf.where_v2((norm > 0) & (length > 0), norm / length, 1.0)
    return after_assigning(rate, *moments, (weight, w - rate * direction))
