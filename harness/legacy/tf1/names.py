"""Restores the names inside TensorFlow that have moved, and small behaviors that TF1 had."""

import functools
import importlib
import inspect
import operator
import types
from collections.abc import Callable
from typing import Any

from harness.compat import tf
from harness.nn.dependencies import reachable
from harness.patching import Patch, When, within

_PRIVATE = "tensorflow.python"
_V1 = "tensorflow.compat.v1"
# For each private module: the modules, or parts of the TF1 API, that now hold the names it lost.
_SUCCESSORS = {
    "feature_column.feature_column_lib": ["tf.keras.layers", "tf.keras.experimental"],
    "feature_column.feature_column_v2": ["feature_column.feature_column_v2_types"],
    "framework.graph_util": ["tf.graph_util"],
    "framework.graph_util_impl": ["tf.graph_util"],
    "framework.ops": ["framework.tensor", "framework.tensor_conversion", "tf"],
    "layers.normalization": ["tf.layers"],
    "ops.array_ops": ["ops.array_ops_stack"],
    "ops.control_flow_ops": ["tf"],
    "ops.math_ops": ["tf.math"],
    "ops.random_ops": ["ops.random_crop_ops"],
    "ops.variable_scope": ["ops.resource_variables_toggle"],
    "ops.variables": ["ops.variable_v1", "ops.ref_variable"],
    "pywrap_tensorflow": ["training.py_checkpoint_reader", "client.pywrap_tf_session"],
}
_RETIRED_OPTIMIZATIONS = """
    autotune autotune_algorithm autotune_buffers autotune_cpu_budget autotune_ram_budget
    filter_with_random_uniform_fusion hoist_random_uniform map_vectorization
"""
_ARITHMETIC = ("Add", "AddV2", "Cast", "Identity", "Mul", "Neg", "Pow", "RealDiv", "Sub")

_MOVED_NAMES = Patch(
    When.USER_CODE,
    (f"{_PRIVATE}.{name}.__getattr__" for name in _SUCCESSORS),
    "Looks for a name that one of these modules has lost in the modules to which it has moved.",
    is_new=True,
)
_REMOVED_NAMES = Patch(
    When.USER_CODE,
    [
        *within(_PRIVATE, "ops.variable_scope.variable util.nest.is_sequence"),
        f"{_PRIVATE}.framework.op_def_registry.get_registered_ops",
        f"{_PRIVATE}.framework.ops.register_dense_tensor_like_type",
        *within(_V1, "pywrap_tensorflow config.experimental_list_devices"),
    ],
    "Restores names that old code uses and TensorFlow has removed.",
    is_new=True,
)
_DATA_OPTIONS = Patch(
    When.USER_CODE,
    [
        *within(f"{_V1}.data.experimental.OptimizationOptions", _RETIRED_OPTIMIZATIONS),
        f"{_V1}.data.Options.experimental_stats",
    ],
    "Accepts and ignores removed `tf.data` options, which only tuned or measured a pipeline.",
    is_new=True,
)
_VARIABLE_CHECK = Patch(
    When.TF1,
    f"{_V1}.Variable.__class__.__instancecheck__",
    "Makes `isinstance(x, tf.Variable)` true for resource variables too, as it was in TF1.",
)
_DATASET_PROPERTIES = Patch(
    When.TF1,
    within(
        f"{_PRIVATE}.data.ops.dataset_ops.DatasetV2", "output_shapes output_types output_classes"
    ),
    "Gives TF1's properties to every Dataset, such as those that `group_by_window` passes to its "
    "function.",
    is_new=True,
)
_BUILT_WITH_CUDA = Patch(
    When.TF1,
    f"{_V1}.test.is_built_with_cuda",
    "Returns true only if a GPU is visible. Scripts choose channels-first by it, because in TF1 "
    "only machines with a GPU had the CUDA build.",
)
_OLD_MOMENTS = Patch(
    When.TF1,
    f"{_V1}.layers.BatchNormalization._moments",
    "Lets a subclass, such as a cross-replica batch norm, override this method without the `mask` "
    "argument that Keras now passes. It adds `__init_subclass__` to the class that defines it.",
)
_TRANSPOSED_SHAPE = Patch(
    When.TF1,
    f"{_PRIVATE}.ops.gen_nn_ops.conv2d_backprop_input",
    "Gives a transposed convolution the static batch size of its `output_shape`, as TF1 did.",
)
_BOOLEAN_ATTRIBUTES = Patch(
    When.TF1,
    f"{_V1}.AttrValue.__init__",
    "Accepts a bool for the integer field, as protobuf once did. The Object Detection API's TFLite "
    "exporter passes one.",
)
_ZERO_OVER_ZERO = Patch(
    When.TF1,
    within(_V1, "minimum maximum math.minimum math.maximum"),
    "Returns the first argument, as TF1 did, if the second is NaN from a division by a constant 0. "
    "A warm-up of no steps, `tf.minimum(1.0, step / 0)`, would otherwise make every weight NaN.",
)
_SMALLEST_EPSILON = Patch(
    When.LEGACY,
    f"{_PRIVATE}.ops.gen_nn_ops.fused_batch_norm_v3",
    "Raises the epsilon of a fused batch norm to at least 1.001e-5, as TF1 and early TF2 did.",
)


def _private(name: str) -> Any:
    return importlib.import_module(f"{_PRIVATE}.{name}")


def restore_moved_names() -> None:
    """Makes the names that TensorFlow has moved or removed available again, to TF1 or TF2 code."""
    _MOVED_NAMES.set(*map(_finding_moved_names, _SUCCESSORS))
    _REMOVED_NAMES.set(
        tf.Variable,
        tf.nest.is_nested,
        functools.cache(_registered_ops),
        lambda tensor_type: None,  # Tensor-like classes no longer need to be registered.
        _private("pywrap_tensorflow"),
        lambda: [device.name for device in tf.config.list_logical_devices()],
    )
    _DATA_OPTIONS.set(
        property(lambda self: types.SimpleNamespace(enabled=False), lambda self, value: None)
    )


def restore_tf1_behavior() -> None:
    """Patches in the small behaviors of TF1 that `tf.disable_v2_behavior` does not restore.

    For example, every Dataset gets `output_shapes`, and `isinstance(x, tf.Variable)` becomes true
    for resource variables.
    """
    base = _private("ops.variables").Variable
    _VARIABLE_CHECK.set(
        lambda kind, value: type.__instancecheck__(base if kind is tf.Variable else kind, value)
    )
    getters = (tf.data.get_output_shapes, tf.data.get_output_types, tf.data.get_output_classes)
    _DATASET_PROPERTIES.set(*map(property, getters))
    _BUILT_WITH_CUDA.wrap(lambda built: built() and bool(tf.config.list_physical_devices("GPU")))
    _OLD_MOMENTS.check()
    layer = next(x for x in tf.layers.BatchNormalization.__mro__ if "_moments" in vars(x))
    _OLD_MOMENTS.assign(layer, "__init_subclass__", classmethod(_accept_old_moments))
    _TRANSPOSED_SHAPE.wrap(_with_output_shape)
    _BOOLEAN_ATTRIBUTES.wrap(_with_integer)
    _ZERO_OVER_ZERO.wrap(_without_zero_over_zero)


def restore_smallest_epsilon() -> None:
    """Gives fused batch norms the lower limit on epsilon that they had, in TF1 or TF2 code."""

    def batch_norm(original: Any, *arguments: Any, **options: Any) -> Any:
        if "epsilon" in options:
            options["epsilon"] = max(options["epsilon"], 1.001e-5)
        return original(*arguments, **options)

    _SMALLEST_EPSILON.wrap(batch_norm)


def _registered_ops() -> dict[str, Any]:
    from tensorflow.core.framework import op_def_pb2

    api = _private("client.pywrap_tf_session")
    ops = op_def_pb2.OpList.FromString(api.TF_GetBuffer(api.TF_GetAllOpList()))
    return {op.name: op for op in ops.op}


def _finding_moved_names(module: str) -> Callable[[str], Any]:
    """Returns a module-level `__getattr__` that finds the names that a TF1 module has since lost.

    `module` is a name under `tensorflow.python`, such as `framework.ops`. The function looks in the
    modules to which `_SUCCESSORS` says that its names have moved.
    """
    own_look_up = vars(_private(module)).get("__getattr__")

    def look_up(name: str) -> Any:
        for place in () if name.startswith("__") else _SUCCESSORS[module]:
            root, _, path = place.partition(".")
            source = (
                _private(place) if root != "tf" else operator.attrgetter(path)(tf) if path else tf
            )
            if hasattr(source, name):
                return getattr(source, name)
        if own_look_up:
            return own_look_up(name)
        raise AttributeError(f"module '{_PRIVATE}.{module}' has no attribute {name!r}")

    return look_up


def _accept_old_moments(kind: Any) -> None:
    own = vars(kind).get("_moments")
    if own and "mask" not in inspect.signature(own).parameters:
        kind._moments = lambda *arguments, mask=None, **options: own(*arguments, **options)


def _with_output_shape(original: Any, input_sizes: Any, *arguments: Any, **options: Any) -> Any:
    sizes = tf.convert_to_tensor(input_sizes, tf.int32)
    result = original(sizes, *arguments, **options)
    known = _private("framework.tensor_util").constant_value_as_shape(sizes)
    if known.rank == 4 and result.shape.is_compatible_with(known):
        result.set_shape(known)
    return result


def _with_integer(initialize: Any, self: Any, **fields: Any) -> None:
    is_boolean = isinstance(fields.get("i"), bool)
    initialize(self, **({**fields, "i": int(fields["i"])} if is_boolean else fields))


def _without_zero_over_zero(original: Any, x: Any, y: Any, name: str | None = None) -> Any:
    if tf.is_symbolic_tensor(y) and y.dtype.is_floating and _divides_by_zero(y):
        y = tf.where_v2(tf.is_nan(y), tf.convert_to_tensor(x, y.dtype), y)
    return original(x, y, name=name)


def _divides_by_zero(tensor: Any) -> bool:
    """Returns whether a tensor is a scalar whose formula has a division by a constant 0."""

    def scalars(tensors: Any) -> list[Any]:
        return [x.op for x in tensors if x.shape.ndims == 0 and x.op.type in _ARITHMETIC]

    formula = reachable(scalars([tensor]), lambda op: scalars(op.inputs))
    return any(op.type == "RealDiv" and tf.get_static_value(op.inputs[1]) == 0 for op in formula)
