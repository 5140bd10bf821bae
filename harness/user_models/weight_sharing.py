"""Builds a plain `model_fn` again in the training graph, to validate the weights that are there.

Keras's layers and the canned estimators make new variables at each call, under new names. But two
ops with one `shared_name` hold one variable, and a call in an empty graph shows the true names.
Whatever validation may change is copied instead, so that it never affects training.
"""

from collections.abc import Callable
from typing import Any

from harness.checkpoints import stored_names
from harness.compat import own_collections, set_attribute, side_graph, slice_of, tf
from harness.errors import InputError
from harness.nn.dependencies import ancestors, holders_written_by
from harness.training.context import model_variable_scope
from harness.training.hooks.metrics import VALIDATION_COPIES

_KEYS = tf.GraphKeys
_KEPT = (_KEYS.METRIC_VARIABLES, _KEYS.TABLE_INITIALIZERS)
_TABLES = ("MutableDenseHashTableV2", "MutableHashTableOfTensorsV2", "MutableHashTableV2")


def build_again(build: Callable[[], Any], build_alone: Callable[[], Any]) -> Any:
    """Returns the spec from `build`. `build_alone` does the same with features of its own.

    The spec's hooks have begun. Its Scaffold's `init_op` copies variables from training, and its
    `local_init_op` is to run after that.
    """
    with side_graph().as_default() as alone:
        tf.train.create_global_step()
        names = _stored_holders(_made_by(build_alone, alone)[1])
    graph = tf.get_default_graph()
    trained = {name: op for op, name in _stored_holders(graph.get_operations()).items()}
    variables = {variable.op: variable for variable in tf.global_variables()}
    untrained = variables.keys() - {variable.op for variable in tf.trainable_variables()}
    # It must not find the losses or the updates of training, either.
    with own_collections(graph, [_KEYS.GLOBAL_STEP]) as collected:
        spec, ops = _made_by(build, graph)
        made, written = _stored_holders(ops), _written(spec, ops)
        variables.update({variable.op: variable for variable in tf.global_variables()})
        local_init_op = spec.scaffold.local_init_op
        if local_init_op is None:
            local_init_op = tf.local_variables_initializer()
    if len(made) != len(names):
        raise InputError(
            "--eval_every_steps: the model_fn makes other variables each time that it is called. "
            "Make them all inside it, or drop the flag."
        )
    copies = []
    for op, name in zip(made, names.values(), strict=True):
        if (source := trained.get(name)) is None:
            raise InputError(
                f"--eval_every_steps: the model evaluates with {name}, which training does not "
                "make. Make it in both modes."
            )
        shared_name = source.get_attr("shared_name").decode() or source.name
        if op in written or source in untrained:
            shared_name = f"validation/{op.name}"
            if op in variables:
                tf.add_to_collection(VALIDATION_COPIES, variables[op])
                copies.append(variables[op].assign(variables[source]))
            else:
                copies.append(_copy_table(source, op))
        set_attribute(op, "shared_name", shared_name)
    for key in _KEPT:
        graph.get_collection_ref(key).extend(collected.get(key, ()))
    scaffold = tf.train.Scaffold(
        init_op=tf.group(copies), local_init_op=local_init_op, copy_from_scaffold=spec.scaffold
    )
    return spec._replace(scaffold=scaffold)


def _made_by(build: Callable[[], Any], graph: Any) -> tuple[Any, list[Any]]:
    """The spec, and the ops that it and its hooks add to the graph."""
    count = len(graph.get_operations())
    with model_variable_scope():
        spec = build()
        for hook in spec.evaluation_hooks:
            hook.begin()
    return spec, graph.get_operations()[count:]


def _stored_holders(ops: list[Any]) -> dict[Any, str]:
    """Those that hold what a checkpoint does, each with its name and any slice there."""
    pairs = stored_names.of_variables()
    names = {variable.op: f"{name} {slice_of(variable).spec}".strip() for variable, name in pairs}
    return {op: names.get(op, op.name) for op in ops if op in names or op.type in _TABLES}


def _written(spec: Any, ops: list[Any]) -> set[Any]:
    """The variables and tables that an evaluation may change. A hook could run any of `ops`."""
    if not spec.evaluation_hooks:
        ends = [spec.loss, spec.eval_metric_ops, spec.scaffold.local_init_op]
        found = [x for x in tf.nest.flatten(ends) if x is not None]
        return holders_written_by(ancestors([tf.group(found)]))
    loading = [variable.initializer for variable in tf.global_variables()]
    if saver_def := getattr(spec.scaffold.saver, "saver_def", None):
        loading.append(tf.get_default_graph().as_graph_element(saver_def.restore_op_name))
    others = set(ops).difference(ancestors(loading))
    if any(op.type == "RestoreV2" for op in others):
        raise InputError(
            "--eval_every_steps: an evaluation hook of the model can restore a checkpoint, which "
            "would be older than the weights. Give its Saver as Scaffold(saver=...), or drop the "
            "flag."
        )
    return holders_written_by(others)


def _copy_table(source: Any, target: Any) -> Any:
    types = {"Tkeys": source.get_attr("key_dtype"), "Tvalues": source.get_attr("value_dtype")}
    keys, values = tf.raw_ops.LookupTableExportV2(table_handle=source.outputs[0], **types)
    return tf.raw_ops.LookupTableImportV2(table_handle=target.outputs[0], keys=keys, values=values)
