"""Matches a graph's variables to a checkpoint, and makes the Scaffold that loads them."""

import itertools
import logging
from collections.abc import Collection, Sequence

from harness.checkpoints.loading import Checkpoint
from harness.compat import Session, Variable, tf
from harness.errors import HarnessError, InputError

log = logging.getLogger(__name__)

_NAMES_SHOWN = 8


def model_weights() -> dict[str, Variable]:
    """What the default graph's model computes with, as opposed to the state of its training."""
    variables = (*tf.trainable_variables(), *tf.moving_average_variables())
    return {variable.op.name: variable for variable in variables}


def require_weights(checkpoint: Checkpoint, flag: str) -> None:
    """The checkpoint must hold the default graph's model: no weight fewer, and none more."""
    weights = set(model_weights())
    _check_shapes(checkpoint, flag)
    scopes = {name.partition("/")[0] for name in weights}
    surplus = [name for name in _unused(checkpoint, weights) if name.partition("/")[0] in scopes]
    if mismatched := sorted(weights - checkpoint.shapes.keys()) or surplus:
        raise InputError(
            f"{flag}: {checkpoint.prefix} is not of the model in the config; only one of the two "
            f"has {_some(mismatched)}. Use the config that the checkpoint was trained with."
        )


def for_resume(checkpoint: Checkpoint, flag: str) -> list[Variable]:
    """All weights must match. Training state that is absent starts afresh."""
    require_weights(checkpoint, flag)
    variables = tf.global_variables()
    loaded = [v for v in variables if checkpoint.dtypes.get(v.op.name) == v.dtype.base_dtype]
    if fresh := {v.op.name for v in variables} - {v.op.name for v in loaded}:
        log.warning("%s lacks %s, which start afresh.", checkpoint.prefix, _some(fresh))
    return loaded


def for_warm_start(
    checkpoint: Checkpoint, flag: str, replaceable: Collection[str] = ()
) -> list[Variable]:
    """Only weights are loaded, by name. `replaceable` ones may have another shape."""
    _check_shapes(checkpoint, flag, replaceable)
    weights = model_weights()
    loaded = [variable for variable in weights.values() if _fits(checkpoint, variable)]
    if not loaded:
        raise InputError(
            f"{flag}: no variable of {checkpoint.prefix} matches the model. It has "
            f"{_some(checkpoint.shapes)}, and the model has {_some(weights)}. "
            "Give a checkpoint of this model."
        )
    new = weights.keys() - {variable.op.name for variable in loaded}
    unused = _unused(checkpoint, weights)
    counts = (len(loaded), len(new), len(unused))
    log.info("%s %s: %d loaded, %d new, %d unused.", flag, checkpoint.prefix, *counts)
    if new:
        log.warning("new, so with random or initial values: %s.", _some(new))
    if unused:
        log.info("Unused: %s.", _some(unused))
    return loaded


def scaffold(checkpoint: Checkpoint | None, loaded: Sequence[Variable]) -> tf.train.Scaffold:
    """Loads `loaded` from the checkpoint, and initialises the other variables."""
    names = [variable.op.name for variable in loaded]
    taken = set(names)
    rest = [variable for variable in tf.global_variables() if variable.op.name not in taken]
    assignments = []
    if checkpoint:
        with tf.device("/cpu:0"):
            values = tf.raw_ops.RestoreV2(
                prefix=str(checkpoint.prefix),
                tensor_names=names,
                shape_and_slices=[""] * len(names),
                dtypes=[checkpoint.dtypes[name] for name in names],
            )
        assignments = [
            variable.assign(
                tf.reshape(tf.cast(value, variable.dtype.base_dtype), variable.shape),
                read_value=False,
            )
            for variable, value in zip(loaded, values, strict=True)
        ]

    def load(_: object, session: Session) -> None:
        try:
            session.run(assignments)
        except tf.errors.OpError as error:
            raise HarnessError(
                f"the checkpoint changed while it was being loaded ({error.message}). Run again."
            ) from None

    return tf.train.Scaffold(init_op=tf.variables_initializer(rest), init_fn=load)


def _fits(checkpoint: Checkpoint, variable: Variable) -> bool:
    """Leading ones do not count: a dense kernel and a 1x1 convolution's are the same weights."""

    def core(shape: Sequence[int]) -> list[int]:
        return list(itertools.dropwhile(lambda size: size == 1, shape))

    stored = checkpoint.shapes.get(variable.op.name)
    return stored is not None and core(stored) == core(variable.shape.as_list())


def _check_shapes(checkpoint: Checkpoint, flag: str, exempt: Collection[str] = ()) -> None:
    for name, variable in model_weights().items():
        if name in checkpoint.shapes and name not in exempt and not _fits(checkpoint, variable):
            raise InputError(
                f"{flag}: {name} has shape {checkpoint.shapes[name]} in {checkpoint.prefix}, but "
                f"{variable.shape.as_list()} in the model. Use the config that the checkpoint was "
                "trained with."
            )


def _unused(checkpoint: Checkpoint, weights: Collection[str]) -> list[str]:
    """The checkpoint's other weights, leaving out counters and the optimiser's slots."""
    return [
        name
        for name, shape in checkpoint.shapes.items()
        if shape and name not in weights and name.rpartition("/")[0] not in checkpoint.shapes
    ]


def _some(names: Collection[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(sorted(names)[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
