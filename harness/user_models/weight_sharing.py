"""Builds a plain `model_fn` again in the training graph, on the weights that are there.

Keras's layers and the canned estimators make new variables at each call, under new names. But two
ops with one `shared_name` hold one variable, and a call in an empty graph shows the true names.
"""

from collections.abc import Callable
from typing import Any

from harness.compat import own_collections, set_attribute, side_graph, tf
from harness.errors import InputError

_KEYS = tf.GraphKeys
_KEPT = (_KEYS.LOCAL_VARIABLES, _KEYS.METRIC_VARIABLES, _KEYS.TABLE_INITIALIZERS)
_TABLES = ("MutableDenseHashTableV2", "MutableHashTableOfTensorsV2", "MutableHashTableV2")


def build_again(build: Callable[[], Any], build_alone: Callable[[], Any]) -> Any:
    """`build_alone` does the same as `build`, with features of its own."""
    with side_graph().as_default() as alone:
        tf.train.create_global_step()
        names = [op.name for op in _holders_made_by(build_alone, alone)[1]]
    graph = tf.get_default_graph()
    trained = {op.name: op for op in _holders(graph.get_operations())}
    # It must not find the losses or the updates of training, either.
    with own_collections(graph, [_KEYS.GLOBAL_STEP]) as collected:
        result, made = _holders_made_by(build, graph)
    if len(made) != len(names):
        raise InputError(
            "--eval_every_steps: the model_fn makes other variables each time that it is called. "
            "Make them all inside it, or drop the flag."
        )
    for op, name in zip(made, names, strict=True):
        if name not in trained:
            raise InputError(
                f"--eval_every_steps: the model evaluates with {name}, which training does not "
                "make. Make it in both modes."
            )
        set_attribute(op, "shared_name", trained[name].get_attr("shared_name").decode() or name)
    for key in _KEPT:
        graph.get_collection_ref(key).extend(collected.get(key, ()))
    return result


def _holders_made_by(build: Callable[[], Any], graph: Any) -> tuple[Any, list[Any]]:
    count = len(graph.get_operations())
    with tf.variable_scope(tf.get_variable_scope(), reuse=tf.AUTO_REUSE, use_resource=True):
        result = build()
    return result, _holders(graph.get_operations()[count:])


def _holders(ops: list[Any]) -> list[Any]:
    """Those that hold what a checkpoint does."""
    variables = {variable.op for variable in tf.global_variables()}
    return [op for op in ops if op in variables or op.type in _TABLES]
