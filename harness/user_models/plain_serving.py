"""Derives the inference graph of a user's Estimator `model_fn`, if there is no --serving_input_fn.

Its inputs are modelled on the features that the user's `input_fn` returns.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from harness.compat import Tensor, side_graph, tf
from harness.errors import first_line
from harness.export import inference
from harness.export.graph.editable import Graph
from harness.export.sources.noise import noise
from harness.spec import NoInferenceGraph, Serving


def serving(make_features: Callable[[], Any], predict: Callable[[Any], Any]) -> Serving:
    """Returns a `Serving`, the description of an inference graph, for a user's `model_fn`.

    The graph's inputs are the features that the model's predictions depend on.

    Args:
        make_features: Builds one batch of features in the default graph.
        predict: Maps features to the model's `EstimatorSpec` in PREDICT mode.

    Raises:
        NoInferenceGraph: The model does not predict numbers from dense numeric features.
    """
    with side_graph().as_default():
        features = make_features()
    is_named = isinstance(features, Mapping)
    named = features if is_named else {"features": features}
    if not all(isinstance(x, tf.Tensor) and x.shape.rank for x in named.values()):
        raise NoInferenceGraph("the input_fn's features are not all dense tensors of known rank")
    specs = {name: tf.TensorSpec([None, *x.shape[1:]], x.dtype) for name, x in named.items()}

    def build(inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        # The code may read features, such as labels, that no prediction depends on.
        whole = {
            name: inputs[name] if name in inputs else tf.placeholder(spec.dtype, spec.shape)
            for name, spec in specs.items()
        }
        tf.train.get_or_create_global_step()  # Estimator makes it in every mode.
        spec = predict(whole if is_named else whole["features"])
        if spec.scaffold.local_init_op is not None:
            inference.set_init_op(spec.scaffold.local_init_op)
        elif tf.local_variables():
            inference.set_init_op(tf.train.Scaffold.default_local_init_op())
        return _outputs(spec.predictions, inputs)

    needed = _needed(specs, build)

    def sample(batch: int, random: np.random.Generator) -> dict[str, Any]:
        return {x: noise(specs[x].dtype, specs[x].shape.as_list(), batch, random) for x in needed}

    free = {
        name: [axis for axis, size in enumerate(specs[name].shape.as_list()) if size is None]
        for name in needed
    }
    return Serving(sample, build, free_axes=free)


def _outputs(predictions: Any, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    named = predictions if isinstance(predictions, Mapping) else {"output": predictions}
    return {
        f"{name}_out" if name in inputs else name: x
        for name, x in named.items()
        if isinstance(x, tf.Tensor) and x.dtype != tf.string
    }


def _needed(specs: Mapping[str, Any], build: Callable[[Any], Any]) -> list[str]:
    with side_graph().as_default() as probe:
        inputs = {name: tf.placeholder(x.dtype, x.shape) for name, x in specs.items()}
        try:
            outputs = [x.op.name for x in build(inputs).values()]
        except NoInferenceGraph:
            raise
        except Exception as error:  # Many a model_fn was only ever trained and evaluated.
            raise NoInferenceGraph(
                f"in PREDICT mode the model_fn raises {type(error).__name__} ({first_line(error)})"
            ) from None
    behind = {node.name for node in Graph(probe.as_graph_def(), [], outputs).ancestors(outputs)}
    needed = [name for name, x in inputs.items() if x.op.name in behind]
    if not needed or any(specs[name].dtype == tf.string for name in needed):
        raise NoInferenceGraph(
            "the model has no numeric predictions that are computed from numeric features alone"
        )
    return needed
