"""Lists where the modules of TensorFlow 1.15 are today. `tf.contrib` is in contrib/names.py.

This is only data, so that `harness.legacy --check` can read it without importing TensorFlow.
"""

from harness.patching import within

_TPU = "tensorflow_estimator.python.estimator.tpu"

_PRIVATE = "tensorflow.python"

PRIVATE_PACKAGES = (_PRIVATE, "tensorflow.compiler", "tensorflow.core", "tensorflow.tools")

# For TF1 and TF2: the generated packages whose files list the public names.
API = {
    version: {
        "tensorflow": f"tensorflow._api.v2.compat.v{version}",
        "tensorflow.estimator": f"tensorflow_estimator.python.estimator.api._v{version}.estimator",
    }
    for version in (1, 2)
}
# The public names that those files do not show, because they are added at run time.
ADDED = {
    1: (
        *("app.flags", "config.experimental_list_devices", "keras", "layers", "lite.python"),
        *("nn.rnn_cell", "pywrap_tensorflow"),
    ),
    2: ("initializers", "keras", "lite.python", "losses", "metrics", "optimizers", "summary"),
}

# The old and new names of modules. A package's submodules have moved with it.
MOVED = {
    f"{_PRIVATE}.{old}": new
    for old, new in {
        "distribute.distribution_strategy_context": f"{_PRIVATE}.distribute.distribute_lib",
        "eager.profiler": f"{_PRIVATE}.profiler.profiler_v2",
        "estimator": "tensorflow_estimator.python.estimator",
        "estimator.keras": "tensorflow_estimator.python.estimator.keras_lib",
        "distribute.all_reduce": f"{_PRIVATE}.distribute.v1.all_reduce",
        "tpu.tpu_config": f"{_TPU}.tpu_config",
        "tpu.tpu_context": f"{_TPU}.tpu_context",
        "tpu.tpu_estimator": f"{_TPU}.tpu_estimator",
        "training.gen_training_ops": f"{_PRIVATE}.ops.gen_training_ops",
        "training.training_ops": f"{_PRIVATE}.ops.gen_training_ops",
        "training.tracking": f"{_PRIVATE}.trackable",
        "training.tracking.graph_view": f"{_PRIVATE}.checkpoint.graph_view",
        "training.tracking.tracking": f"{_PRIVATE}.trackable.autotrackable",
        "training.tracking.util": f"{_PRIVATE}.checkpoint.checkpoint",
    }.items()
}

# In TF1 these were tf.keras itself. Today they are the remains of an older copy.
PRIVATE_KERAS = within(
    f"{_PRIVATE}.keras",
    """activations backend callbacks constraints initializers layers losses metrics models
    optimizers regularizers""",
)

# In TF1 these held the classes of a public module. Today they hold an older copy.
PRIVATE_LAYERS = {
    f"{_PRIVATE}.{package}.{name}": public
    for package, public, names in (
        ("layers", "layers", "base convolutional core layers normalization pooling"),
        ("ops", "nn.rnn_cell", "rnn_cell rnn_cell_impl"),
        ("keras.engine", "keras.layers", "base_layer input_layer input_spec"),
        ("keras.engine", "keras.models", "sequential training"),
        ("keras.layers", "keras.layers", "advanced_activations convolutional core embeddings"),
        ("keras.layers", "keras.layers", "merge pooling recurrent"),
    )
    for name in names.split()
}


# Lost modules of TensorFlow's private Keras, with their names in stand-alone Keras.
MOVED_TO_KERAS = {
    name: name.removeprefix(f"{_PRIVATE}.")
    for name in within(
        f"{_PRIVATE}.keras",
        """applications datasets engine.network estimator layers.cudnn_recurrent layers.local
        layers.noise layers.normalization layers.normalization_v2 layers.recurrent_v2
        layers.wrappers preprocessing""",
    )
}

# Other modules that TensorFlow 1.15 had, and today's may lack.
GONE = frozenset(
    within(
        "tensorflow",
        """compiler.tf2tensorrt.wrap_py_utils compiler.xla.experimental compiler.xla.python_api
        core.kernels core.profiler.op_profile_pb2 core.protobuf.graph_debug_info_pb2 examples
        lite.experimental.examples lite.experimental.tensorboard lite.python.wrap_toco
        lite.toco.model_flags_pb2 lite.toco.python models""",
    )
    + within(
        f"{_PRIVATE}.data.experimental.ops",
        """distribute_options optimization optimization_options sleep stats_aggregator stats_ops
        stats_options threading_options threadpool""",
    )
    + within(
        _PRIVATE,
        """compiler.tensorrt debug.cli.curses_ui debug.examples
        eager.execution_callbacks eager.profiler_client feature_column.dense_features
        feature_column.dense_features_v2 framework.composite_tensor_utils framework.tensor_like
        keras.engine.training_arrays keras.engine.training_distributed keras.engine.training_eager
        keras.engine.training_generator keras.layers.kernelized keras.mixed_precision.experimental
        keras.premade keras.utils.multi_gpu_utils keras.wrappers
        ops.distributions.transformed_distribution ops.gen_tensor_forest_ops ops.gen_user_ops
        ops.losses.loss_reduction ops.rnn_cell_wrapper_impl ops.tensor_forest_ops
        platform.parameterized platform.status_bar profiler.profile_context
        pywrap_tensorflow_internal tpu.async_checkpoint tpu.error_handling tpu.profiler tpu.util
        training.distribute training.distribution_strategy_context
        training.saving.functional_saver training.tensorboard_logging util.compat_internal
        util.deprecation_wrapper util.future_api util.memory""",
    )
)
