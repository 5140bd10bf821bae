"""Puts back names that old code reaches for inside TensorFlow, where they have only moved."""

import functools
import importlib
import inspect
import operator
import types
from typing import Any

from harness.compat import tf

# module: the modules, or parts of the TF1 API, that now hold what it lost
_HEIRS = {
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
# These only tuned an input pipeline, or measured it.
_RETIRED_OPTIMIZATIONS = (
    "autotune",
    "autotune_algorithm",
    "autotune_buffers",
    "autotune_cpu_budget",
    "autotune_ram_budget",
    "filter_with_random_uniform_fusion",
    "hoist_random_uniform",
    "map_vectorization",
)


def _private(name: str) -> Any:
    return importlib.import_module(f"tensorflow.python.{name}")


def restore_moved_names() -> None:
    for name, heirs in _HEIRS.items():
        module = _private(name)
        module.__getattr__ = functools.partial(
            _inherited, module.__name__, vars(module).get("__getattr__"), heirs
        )
    _private("ops.variable_scope").variable = tf.Variable
    _private("util.nest").is_sequence = tf.nest.is_nested
    _private("framework.op_def_registry").get_registered_ops = functools.cache(_registered_ops)
    # Tensor-like classes no longer have to announce themselves.
    _private("framework.ops").register_dense_tensor_like_type = lambda tensor_type: None
    tf.pywrap_tensorflow = _private("pywrap_tensorflow")
    tf.config.experimental_list_devices = lambda: [d.name for d in tf.config.list_logical_devices()]


def _registered_ops() -> dict[str, Any]:
    from tensorflow.core.framework import op_def_pb2

    api = _private("client.pywrap_tf_session")
    ops = op_def_pb2.OpList.FromString(api.TF_GetBuffer(api.TF_GetAllOpList()))
    return {op.name: op for op in ops.op}


def _inherited(module: str, own_look_up: Any, heirs: list[str], name: str) -> Any:
    if not name.startswith("__"):
        for heir in heirs:
            root, _, path = heir.partition(".")
            source = (
                _private(heir) if root != "tf" else operator.attrgetter(path)(tf) if path else tf
            )
            if hasattr(source, name):
                return getattr(source, name)
    if own_look_up:
        return own_look_up(name)
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


def count_resource_variables_as_variables() -> None:
    """In TF1, `isinstance(x, tf.Variable)` held for them too."""
    base = _private("ops.variables").Variable

    def is_instance(kind: type, value: object) -> bool:
        return type.__instancecheck__(base if kind is tf.Variable else kind, value)

    type(tf.Variable).__instancecheck__ = is_instance  # type: ignore[assignment]


def accept_retired_data_options() -> None:
    ignored = property(lambda self: types.SimpleNamespace(enabled=False), lambda self, value: None)
    for name in _RETIRED_OPTIMIZATIONS:
        setattr(tf.data.experimental.OptimizationOptions, name, ignored)
    tf.data.Options.experimental_stats = ignored


def report_cuda_only_with_a_gpu() -> None:
    """Scripts choose channels-first by it. In TF1, only those with a GPU installed that build."""
    is_built = tf.test.is_built_with_cuda
    tf.test.is_built_with_cuda = lambda: is_built() and bool(tf.config.list_physical_devices("GPU"))


def describe_every_dataset() -> None:
    """Functions such as those of `group_by_window` are handed datasets that lack these."""
    for part in ("output_shapes", "output_types", "output_classes"):
        setattr(
            _private("data.ops.dataset_ops").DatasetV2,
            part,
            property(getattr(tf.data, f"get_{part}")),
        )


def accept_old_moments() -> None:
    """Keras now passes a mask to `_moments`, which cross-replica batch norms override."""
    base = next(x for x in tf.layers.BatchNormalization.__mro__ if "_moments" in vars(x))

    def adapt(kind: Any) -> None:
        own = vars(kind).get("_moments")
        if own and "mask" not in inspect.signature(own).parameters:
            kind._moments = lambda *arguments, mask=None, **options: own(*arguments, **options)

    base.__init_subclass__ = classmethod(adapt)


def trust_output_shapes() -> None:
    """A transposed convolution had the batch size of its `output_shape`, whatever its input's."""
    ops = _private("ops.gen_nn_ops")
    original = ops.conv2d_backprop_input

    @functools.wraps(original)
    def transposed(input_sizes: Any, *arguments: Any, **options: Any) -> Any:
        sizes = tf.convert_to_tensor(input_sizes, tf.int32)
        result = original(sizes, *arguments, **options)
        known = _private("framework.tensor_util").constant_value_as_shape(sizes)
        if known.rank == 4 and result.shape.is_compatible_with(known):
            result.set_shape(known)
        return result

    ops.conv2d_backprop_input = transposed


def accept_booleans_in_attributes() -> None:
    """The Object Detection API's TFLite exporter gives one for an int, which protobuf once took."""
    initialize = tf.AttrValue.__init__

    def with_integer(self: Any, **fields: Any) -> None:
        is_boolean = isinstance(fields.get("i"), bool)
        initialize(self, **({**fields, "i": int(fields["i"])} if is_boolean else fields))

    tf.AttrValue.__init__ = with_integer
