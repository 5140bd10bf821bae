"""Matches a graph's variables to a checkpoint, and makes the Scaffold that loads them."""

import itertools
import logging
from collections.abc import Callable, Collection, Sequence
from typing import Any

from harness.checkpoints import stored_names
from harness.checkpoints.loading import Checkpoint
from harness.compat import Session, Variable, slice_of, tf
from harness.errors import HarnessError, InputError
from harness.nn.dependencies import ancestors

log = logging.getLogger(__name__)

_NAMES_SHOWN = 8
_ALLOWS_SURPLUS = "allows_surplus_weights"

# Variables, each with its name in the checkpoint.
Loaded = Sequence[tuple[Variable, str]]


def model_weights() -> dict[str, Variable]:
    """Returns the default graph's trainable, moving-average and model variables, by op name.

    Training state, such as optimizer slots and the global step, is left out.
    """
    variables = (*tf.trainable_variables(), *tf.moving_average_variables(), *tf.model_variables())
    return {variable.op.name: variable for variable in variables}


def allow_surplus() -> None:
    """Makes `require_weights` accept a checkpoint that has weights which the default graph lacks.

    This is for a model that builds some layers only in another mode, such as training. The mark is
    kept in a collection of the default graph.
    """
    tf.add_to_collection(_ALLOWS_SURPLUS, 1)


def require_weights(checkpoint: Checkpoint, flag: str) -> None:
    """Raises `InputError` unless the checkpoint has the default graph's weights, by name and shape.

    Extra variables in the checkpoint are accepted if they are scalars or optimizer slots, if they
    lie outside the model's top-level scopes, or after `allow_surplus`. `flag` is the flag that
    named the checkpoint, for the error message.
    """
    names = _stored_names()
    wanted = [(v, names.get(key, slice_of(v).name)) for key, v in model_weights().items()]
    weights = {name for _, name in wanted}
    _check_shapes(checkpoint, flag, wanted)
    is_whole = not tf.get_collection(_ALLOWS_SURPLUS)
    scopes = {name.partition("/")[0] for name in weights if is_whole}
    surplus = [name for name in _unused(checkpoint, weights) if name.partition("/")[0] in scopes]
    if mismatched := sorted(weights - checkpoint.shapes.keys()) or surplus:
        raise InputError(
            f"{flag}: {checkpoint.prefix} does not match the model in the config; only one of the "
            f"two has the variable(s) {_some(mismatched)}. Use the config that the checkpoint was "
            "trained with."
        )


def for_resume(checkpoint: Checkpoint, flag: str) -> Loaded:
    """Returns the default graph's variables to load on resuming, as (variable, checkpoint name).

    It raises `InputError` unless all the model's weights match the checkpoint. Other variables that
    the checkpoint lacks, such as optimizer slots, are left out with a warning, and so get their
    initial values. `flag` is the flag that named the checkpoint, for the error message.
    """
    require_weights(checkpoint, flag)
    wanted = stored_names.of_variables()
    loaded = [(v, name) for v, name in wanted if checkpoint.dtypes.get(name) == v.dtype.base_dtype]
    fresh = {name for _, name in wanted} - {name for _, name in loaded}
    if fresh := fresh | {x.name for x in _saveables() if not _is_stored(checkpoint, x)}:
        log.warning(
            "the checkpoint %s lacks %s, which start afresh from their initial values.",
            checkpoint.prefix,
            _some(fresh),
        )
    return loaded


def for_evaluation(checkpoint: Checkpoint, flag: str) -> Loaded:
    """Returns the default graph's variables to load for evaluation, as (variable, checkpoint name).

    As in Estimator, the checkpoint must have every variable that the model's Saver lists. The
    exception is a non-trainable scalar that is not a slot of another variable, such as a counter,
    which may keep its initial value. A missing variable or a wrong shape raises an `InputError`
    that names `flag`, the flag that gave the checkpoint.
    """
    wanted, listed = stored_names.of_variables(), stored_names.chosen()
    _check_shapes(checkpoint, flag, wanted)
    required = {
        name
        for variable, name in wanted
        if (listed is None or variable.op.name in listed)
        and (
            variable.trainable
            or variable.shape.rank
            or name.rpartition("/")[0] in checkpoint.shapes
        )
    }
    if lacking := required - checkpoint.shapes.keys():
        raise InputError(
            f"{flag}: the model evaluates with the variable(s) {_some(lacking)}, which "
            f"{checkpoint.prefix} lacks. Create those variables in training mode too, or pass a "
            "checkpoint of this model."
        )
    return [(variable, name) for variable, name in wanted if name in checkpoint.shapes]


def for_warm_start(
    checkpoint: Checkpoint,
    flag: str,
    replaceable: Collection[str],
    stored_name: Callable[[str], str | None],
) -> Loaded:
    """Returns the weights to initialize from a checkpoint, each with its name in the checkpoint.

    Optimizer slots and the global step are not loaded. Weights that the checkpoint lacks keep their
    initial values, with a warning.

    Args:
        checkpoint: The checkpoint to take weights from.
        flag: The flag that named the checkpoint, for messages.
        replaceable: The op names of weights that are skipped if their shape differs, such as those
            of a classifier's head. Any other difference in shape is an error.
        stored_name: Maps a weight's name to its name in the checkpoint, or to None to skip it.
    """
    weights = model_weights()
    # The checkpoint may come from a model that did not rename its variables as this one does.
    names = {key: name for key, name in _stored_names().items() if name in checkpoint.shapes}
    offered = [(v, stored_name(names.get(key, slice_of(v).name))) for key, v in weights.items()]
    wanted = [(variable, name) for variable, name in offered if name]
    _check_shapes(checkpoint, flag, [pair for pair in wanted if pair[0].op.name not in replaceable])
    loaded = [pair for pair in wanted if _fits(checkpoint, *pair)]
    if not loaded:
        raise InputError(
            f"{flag}: no variable of {checkpoint.prefix} matches the model. The checkpoint has "
            f"{_some(checkpoint.shapes)}, and the model has {_some(weights)}. Pass a checkpoint "
            "of this model."
        )
    new = weights.keys() - {variable.op.name for variable, _ in loaded}
    tables = {part.name for saveable in _saveables() for part in saveable.specs}
    unused = _unused(checkpoint, tables | {stored for _, stored in wanted})
    counts = (len(loaded), len(new), len(unused))
    log.info("%s %s: %d loaded, %d new, %d unused.", flag, checkpoint.prefix, *counts)
    if new:
        log.warning(
            "these weights are not loaded from the checkpoint, so they start with random or "
            "initial values: %s.",
            _some(new),
        )
    if unused:
        log.info("Unused weights in the checkpoint: %s.", _some(unused))
    return loaded


def require_all_loaded(checkpoint: Checkpoint, flag: str, loaded: Loaded) -> None:
    """Raises `InputError` unless every weight of the default graph is loaded from the checkpoint.

    A job that does not train calls it, since its results would otherwise come from random weights.

    Args:
        checkpoint: The checkpoint, for the error message.
        flag: The flag that named the checkpoint, for the error message.
        loaded: The variables that will be loaded, each with its name in the checkpoint.
    """
    if absent := model_weights().keys() - {variable.op.name for variable, _ in loaded}:
        raise InputError(
            f"{flag}: {checkpoint.prefix} has no values for {_some(absent)}, so the results would "
            "come from random weights. Train the model first, or pass a checkpoint that has all "
            "of its weights."
        )


def scaffold(
    checkpoint: Checkpoint | None, loaded: Loaded, own: tf.train.Scaffold, resuming: bool
) -> "LoadingScaffold":
    """Returns a Scaffold that loads variables from a checkpoint and initializes the others.

    Args:
        checkpoint: The checkpoint to load, or None to initialize every variable.
        loaded: The variables to load, each with its name in the checkpoint.
        own: The model's own Scaffold, whose other settings are kept.
        resuming: Whether the checkpoint is this run's own. If so, saved iterators are restored too,
            and the `init_op` and `init_fn` of `own` are skipped.
    """
    taken = {variable.op.name for variable, _ in loaded}
    rest = [variable for variable in tf.global_variables() if variable.op.name not in taken]
    assignments = []
    if checkpoint:
        values = _read(checkpoint, [(name, slice_of(variable).spec) for variable, name in loaded])
        assignments = [
            variable.assign(
                tf.reshape(tf.cast(value, variable.dtype.base_dtype), variable.shape),
                read_value=False,
            )
            for (variable, _), value in zip(loaded, values, strict=True)
        ]
        assignments += _restore_saveables(checkpoint, resuming)

    def load(session: Session) -> None:
        if own.init_fn and not resuming:
            own.init_fn(session)
        try:
            session.run(assignments)
        except tf.errors.OpError as error:
            raise HarnessError(
                f"the checkpoint changed while it was being loaded ({error.message}). Make sure "
                "that no other job writes or deletes it, and run the command again."
            ) from None

    if resuming or own.init_op is None:
        init_op = tf.variables_initializer(rest)
    else:
        init_op = _also_initializing(own.init_op, rest)
    local_init_op = own.local_init_op
    if local_init_op is not None:
        local_init_op = completed_local_init_op(local_init_op)
    has_own_saver = own.saver is not None or stored_names.chosen() is not None
    return LoadingScaffold(
        own,
        load,
        init_op=init_op,
        local_init_op=local_init_op,
        saver=stored_names.saver(sharded=True) if has_own_saver else None,
    )


def completed_local_init_op(own: Any) -> Any:
    """Returns a `local_init_op` that runs `own` and also initializes whatever `own` leaves out.

    `own` is the `local_init_op` of the model's Scaffold, or None. The result covers all local
    variables, and all tables except those whose initializers need a placeholder to be fed.
    """
    return _also_initializing([] if own is None else own, tf.local_variables(), _unfed_tables())


class LoadingScaffold(tf.train.Scaffold):
    """A copy of the model's Scaffold whose `init_fn` loads a checkpoint.

    Args:
        own: The model's Scaffold.
        load: Loads the checkpoint's values in a session.
        **replaced: Arguments of `tf.train.Scaffold` that replace those of `own`.
    """

    def __init__(
        self, own: tf.train.Scaffold, load: Callable[[Session], None], **replaced: Any
    ) -> None:
        super().__init__(copy_from_scaffold=own, init_fn=self._initialize, **replaced)
        self._own, self._load = own, load
        self._known = {variable.op for variable in tf.global_variables()}
        # It is called between loading the variables and running `local_init_op`.
        self.after_loading: Callable[[Session], None] = lambda session: None

    def finalize(self) -> Any:
        # The model's hooks and its init_fn hold the original, and may use its default Saver.
        self._own.finalize()
        return super().finalize()

    def _initialize(self, scaffold: Any, session: Session) -> None:
        self._load(session)
        # A hook may make variables in `begin`, which comes after `init_op` was built.
        session.run([x.initializer for x in tf.global_variables() if x.op not in self._known])
        self.after_loading(session)


def _also_initializing(op: Any, variables: Sequence[Variable], tables: Sequence[Any] = ()) -> Any:
    """Returns an op that runs `op`, and the further initializers that `op` does not already run.

    A model's own init op misses the variables that the harness creates after the `model_fn`.

    Args:
        op: The model's init op, or a list of ops.
        variables: The variables that must be initialized.
        tables: The initializer ops of the tables that must be initialized.
    """
    own = tf.group(op)
    covered = set(ancestors([own]))
    left_out = [v.initializer for v in variables if v.op not in covered]
    return tf.group(own, left_out, [x for x in tables if x not in covered])


def _unfed_tables() -> list[Any]:
    """Returns the default graph's table initializers that can run without a `feed_dict`.

    One that depends on a placeholder is left out, for the model's own hook to run.
    """
    initializers = [getattr(x, "op", x) for x in tf.get_collection(tf.GraphKeys.TABLE_INITIALIZERS)]
    return [x for x in initializers if not any(op.type == "Placeholder" for op in ancestors([x]))]


def _stored_names() -> dict[str, str]:
    return {variable.op.name: name for variable, name in stored_names.of_variables()}


def _saveables() -> list[Any]:
    """Returns the graph's saveable objects: mutable tables, and iterators that the model saves."""
    return list(tf.get_collection(tf.GraphKeys.SAVEABLE_OBJECTS))


def _is_stored(checkpoint: Checkpoint, saveable: Any) -> bool:
    return all(checkpoint.dtypes.get(part.name) == part.dtype for part in saveable.specs)


def _restore_saveables(checkpoint: Checkpoint, resuming: bool) -> list[Any]:
    """Returns ops that restore the default graph's mutable tables from the checkpoint.

    If `resuming` a run from its own checkpoint, the iterators that the model saves are restored
    too. Objects that the checkpoint lacks are skipped.
    """
    return [
        saveable.restore(_read(checkpoint, [(x.name, x.slice_spec) for x in saveable.specs]), None)
        for saveable in _saveables()
        if _is_stored(checkpoint, saveable) and (resuming or saveable.specs[0].dtype != tf.variant)
    ]


def _read(checkpoint: Checkpoint, parts: Sequence[tuple[str, str]]) -> Any:
    """Returns tensors that read from the checkpoint, one for each (name, slice spec) in `parts`."""
    with tf.device("/cpu:0"):
        return tf.raw_ops.RestoreV2(
            prefix=str(checkpoint.prefix),
            tensor_names=[name for name, _ in parts],
            shape_and_slices=[spec for _, spec in parts],
            dtypes=[checkpoint.dtypes[name] for name, _ in parts],
        )


def _fits(checkpoint: Checkpoint, variable: Variable, name: str) -> bool:
    """Returns whether the checkpoint's tensor `name` has the variable's shape.

    Leading dimensions of size 1 are ignored, so that a dense kernel matches a 1x1 convolution's.
    """

    def core(shape: Sequence[int]) -> list[int]:
        return list(itertools.dropwhile(lambda size: size == 1, shape))

    stored = checkpoint.shapes.get(name)
    return stored is not None and core(stored) == core(slice_of(variable).shape)


def _check_shapes(checkpoint: Checkpoint, flag: str, wanted: Loaded) -> None:
    for variable, name in wanted:
        if name in checkpoint.shapes and not _fits(checkpoint, variable, name):
            raise InputError(
                f"{flag}: {name} has shape {checkpoint.shapes[name]} in {checkpoint.prefix}, but "
                f"{slice_of(variable).shape} in the model. Use the config that the checkpoint was "
                "trained with."
            )


def _unused(checkpoint: Checkpoint, weights: Collection[str]) -> list[str]:
    """Returns the names of the checkpoint's weights that the model does not use.

    `weights` holds the checkpoint names that the model does use. Scalars and optimizer slots do not
    count as weights.
    """
    return [
        name
        for name, shape in checkpoint.shapes.items()
        if shape and name not in weights and name.rpartition("/")[0] not in checkpoint.shapes
    ]


def _some(names: Collection[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(sorted(names)[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
