"""Evaluation in the middle of training, on the weights that the training session holds."""

import abc
from collections.abc import Callable
from typing import Any

from harness.checkpoints import restoring, stored_names
from harness.compat import Session, Variable, slice_of, tf
from harness.errors import InputError
from harness.graph_edits import rules
from harness.nn.dependencies import ancestors
from harness.training.hooks.metrics import MetricsHook
from harness.training.hooks.table_broadcast import can_broadcast
from harness.training.workers import Worker

# Builds the input and the model in the default graph, and returns the spec and its metrics.
Builder = Callable[[], tuple[Any, MetricsHook]]


class Validation(abc.ABC):
    """The base class of evaluation during training (--eval_every_steps).

    Create it while the training graph is being built, and call `run` for each evaluation. Its
    arguments are `worker`, this rank, and `build`, a function that builds the input and the model
    in the default graph and returns the `EstimatorSpec` and its `MetricsHook`.
    """

    metrics: MetricsHook

    @abc.abstractmethod
    def __init__(self, worker: Worker, build: Builder) -> None: ...

    @abc.abstractmethod
    def run(self, training: Session, interrupted: Callable[[], bool]) -> dict[str, float]:
        """Evaluates the weights in the `training` session, and returns the metrics.

        Every rank must call it. `interrupted` is called before each batch, to ask whether to stop
        early. The result is empty if it returned true on any rank.
        """

    def close(self) -> None:  # noqa: B027
        """Closes the validation's own session, if it has one."""


class InTrainingGraph(Validation):
    """Evaluates a built-in model during training, inside the training graph and on its variables.

    Args:
        worker: This rank.
        build: Builds the evaluation input and model, and returns the spec and its `MetricsHook`.
    """

    def __init__(self, worker: Worker, build: Builder) -> None:
        with tf.name_scope("evaluation"):
            _, self.metrics = build()
            self._share_statistics = _copy_from_chief(worker, tf.moving_average_variables())

    def run(self, training: Session, interrupted: Callable[[], bool]) -> dict[str, float]:
        training.run(self._share_statistics)
        return self.metrics.run(training, interrupted)


class InOwnGraph(Validation):
    """Evaluates a user's model during training, in a separate graph and session, built once.

    Users' code finds variables, tensors and losses by name or in collections, and in the training
    graph it would find those of training. Each `run` first copies the weights from the training
    session.

    Args:
        worker: This rank.
        build: Builds the evaluation input and model, and returns the spec and its `MetricsHook`.
    """

    def __init__(self, worker: Worker, build: Builder) -> None:
        trained, tables, seed = _stored_variables(), _stored_tables(), tf.get_default_graph().seed
        trainable = {variable.op for variable in tf.trainable_variables()}
        statistics = {name for name, variable in trained.items() if variable.op not in trainable}
        contents = {name: [part.tensor for part in table.specs] for name, table in tables.items()}
        with tf.Graph().as_default() as self._graph:
            tf.set_random_seed(seed)
            tf.train.create_global_step()
            spec, self.metrics = build()
            self._spec = spec
            for hook in spec.evaluation_hooks:
                hook.begin()
            _refuse_hooks_that_restore(spec)
            # Each placeholder of this graph takes the value of a tensor of the training graph.
            self._sources: dict[Any, Any] = {}
            own = _stored_variables()
            loads = [self._load_variable(name, x, trained) for name, x in own.items()]
            loads += [self._load_table(name, x, contents) for name, x in _stored_tables().items()]
            self._load = tf.group(loads)
            shared = [variable for name, variable in own.items() if name in statistics]
            self._share_statistics = _copy_from_chief(worker, shared)
            self._local_init_op = restoring.completed_local_init_op(spec.scaffold.local_init_op)
            rules.apply(self._graph, worker.graph_rules())
            self._session = tf.Session(config=worker.session_config)

    def run(self, training: Session, interrupted: Callable[[], bool]) -> dict[str, float]:
        self._session.run(self._load, training.run(self._sources))
        with self._graph.as_default():
            self._session.run(self._share_statistics)
            self._session.run(self._local_init_op, self._spec.scaffold.local_init_feed_dict)
            return self.metrics.run(self._session, interrupted, self._spec.evaluation_hooks)

    def close(self) -> None:
        self._session.close()

    def _load_variable(self, name: str, variable: Variable, trained: dict[str, Variable]) -> Any:
        source = trained.get(name)
        if source is None or not variable.shape.is_compatible_with(source.shape):
            trains = "" if source is None else f" (it makes one of shape {source.shape})"
            raise _not_trained(f"the variable {name} of shape {variable.shape}", trains)
        value = tf.placeholder(variable.dtype.base_dtype, variable.shape)
        self._sources[value] = source
        return variable.assign(value, read_value=False)

    def _load_table(self, name: str, table: Any, contents: dict[str, list[Any]]) -> Any:
        if name not in contents:
            raise _not_trained(f"the table {name}")
        values = [tf.placeholder(part.dtype) for part in table.specs]
        self._sources.update(zip(values, contents[name], strict=True))
        return table.restore(values, None)


def _copy_from_chief(worker: Worker, statistics: list[Variable]) -> Any:
    """Returns ops that overwrite the variables `statistics` on every rank with the chief's values.

    Moving statistics, such as batch norm's, differ between ranks. Checkpoints hold the chief's, so
    evaluation during training must use those too.
    """
    return worker.cluster.copy_from_chief(list(filter(can_broadcast, statistics)))


def _stored_variables() -> dict[str, Variable]:
    """Returns the default graph's variables, keyed by checkpoint name and any slice spec."""
    pairs = stored_names.of_variables()
    return {f"{name} {slice_of(variable).spec}".strip(): variable for variable, name in pairs}


def _stored_tables() -> dict[str, Any]:
    """Returns the default graph's mutable lookup tables, by name."""
    saveables = tf.get_collection(tf.GraphKeys.SAVEABLE_OBJECTS)
    return {table.name: table for table in saveables if table.specs[0].dtype != tf.variant}


def _not_trained(what: str, instead: str = "") -> InputError:
    return InputError(
        f"--eval_every_steps: the model evaluates with {what}, which training does not "
        f"make{instead}. Change the model_fn to create the same one in TRAIN and EVAL mode."
    )


def _refuse_hooks_that_restore(spec: Any) -> None:
    if not spec.evaluation_hooks:
        return
    graph, loading = tf.get_default_graph(), [x.initializer for x in tf.global_variables()]
    if saver_def := getattr(spec.scaffold.saver, "saver_def", None):
        loading.append(graph.as_graph_element(saver_def.restore_op_name))
    others = set(graph.get_operations()).difference(ancestors(loading))
    if any(op.type == "RestoreV2" for op in others):
        raise InputError(
            "--eval_every_steps: one of the model's evaluation_hooks can restore a checkpoint, "
            "which would replace the weights being trained with older ones. Pass that hook's "
            "Saver as Scaffold(saver=...) instead, or remove --eval_every_steps."
        )
