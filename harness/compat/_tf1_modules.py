"""Where TensorFlow 1.15's modules are today.

This is data alone, so that `harness.legacy --check` can read it without importing TensorFlow.
"""

_TPU = "tensorflow_estimator.python.estimator.tpu"

_PRIVATE = "tensorflow.python"

PRIVATE_PACKAGES = (_PRIVATE, "tensorflow.compiler", "tensorflow.core", "tensorflow.tools")

# For TF1 and TF2: the generated packages that list the public names, and the names beyond those.
API = {
    version: {
        "tensorflow": f"tensorflow._api.v2.compat.v{version}",
        "tensorflow.estimator": f"tensorflow_estimator.python.estimator.api._v{version}.estimator",
    }
    for version in (1, 2)
}
ADDED = {
    1: (
        *("app.flags", "config.experimental_list_devices", "keras", "layers", "lite.python"),
        *("nn.rnn_cell", "pywrap_tensorflow"),
    ),
    2: ("initializers", "keras", "lite.python", "losses", "metrics", "optimizers", "summary"),
}

# A package brings its submodules along.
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
PRIVATE_KERAS = [
    f"{_PRIVATE}.keras.{name}"
    for name in (
        *("activations", "backend", "callbacks", "constraints", "initializers", "layers"),
        *("losses", "metrics", "models", "optimizers", "regularizers"),
    )
]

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


def _within(package: str, names: str) -> list[str]:
    return [f"{package}.{name}" for name in names.split()]


MOVED_TO_KERAS = {
    name: name.removeprefix(f"{_PRIVATE}.")
    for name in _within(
        f"{_PRIVATE}.keras",
        """applications datasets engine.network estimator layers.cudnn_recurrent layers.local
        layers.noise layers.normalization layers.normalization_v2 layers.recurrent_v2
        layers.wrappers preprocessing""",
    )
}

# Other modules that TensorFlow 1.15 had, and today's may lack.
GONE = frozenset(
    _within(
        "tensorflow",
        """compiler.tf2tensorrt.wrap_py_utils compiler.xla.experimental compiler.xla.python_api
        core.kernels core.profiler.op_profile_pb2 core.protobuf.graph_debug_info_pb2 examples
        lite.experimental.examples lite.experimental.tensorboard lite.python.wrap_toco
        lite.toco.model_flags_pb2 lite.toco.python models""",
    )
    + _within(
        f"{_PRIVATE}.data.experimental.ops",
        """distribute_options optimization optimization_options sleep stats_aggregator stats_ops
        stats_options threading_options threadpool""",
    )
    + _within(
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

# What tf.contrib passed on from private modules, by its name there.
CONTRIB = {
    "compiler.jit": f"{_PRIVATE}.compiler.xla.jit",
    "compiler.xla": f"{_PRIVATE}.compiler.xla.xla",
    "framework.get_graph_from_inputs": f"{_PRIVATE}.framework.ops._get_graph_from_inputs",
    "framework.get_name_scope": f"{_PRIVATE}.framework.ops.get_name_scope",
    "all_reduce.python.all_reduce": f"{_PRIVATE}.distribute.v1.all_reduce",
    "framework.RecordInput": f"{_PRIVATE}.ops.data_flow_ops.RecordInput",
    "nccl": f"{_PRIVATE}.ops.nccl_ops",
    "rnn.best_effort_input_batch_size": f"{_PRIVATE}.ops.rnn._best_effort_input_batch_size",
    "staging.StagingArea": f"{_PRIVATE}.ops.data_flow_ops.StagingArea",
    "util.ops_used_by_graph_def": f"{_PRIVATE}.framework.meta_graph.ops_used_by_graph_def",
    "util.stripped_op_list_for_graph": (
        f"{_PRIVATE}.framework.meta_graph.stripped_op_list_for_graph"
    ),
    "framework.nest": f"{_PRIVATE}.util.nest",
    **{
        f"framework.{name}": f"{_PRIVATE}.{module}.{name}"
        for module, names in {
            "framework.smart_cond": "smart_case smart_cond smart_constant_value",
            "ops.confusion_matrix": "remove_squeezable_dimensions",
            "util.deprecation": "deprecated deprecated_arg_values deprecated_args",
        }.items()
        for name in names.split()
    },
    "lookup.MutableHashTable": f"{_PRIVATE}.ops.lookup_ops.MutableHashTable",
    **{
        f"lookup.{name}": f"{_PRIVATE}.ops.lookup_ops.{name}"
        for name in (
            "FastHashSpec",
            "HashTable",
            "StrongHashSpec",
            "TextFileIdTableInitializer",
            "TextFileStringTableInitializer",
            "IdTableWithHashBuckets",
            "index_table_from_file",
            "index_table_from_tensor",
            "index_to_string_table_from_file",
            "index_to_string_table_from_tensor",
        )
    },
    **{
        f"summary.{name}": f"{_PRIVATE}.ops.summary_ops_v2.{name}"
        for name in (
            "always_record_summaries",
            "audio",
            "create_file_writer",
            "flush",
            "generic",
            "histogram",
            "image",
            "initialize",
            "never_record_summaries",
            "record_summaries_every_n_global_steps",
            "scalar",
            "should_record_summaries",
            "summary_writer_initializer_op",
        )
    },
    "summary.all_summary_ops": f"{_PRIVATE}.ops.summary_ops_v2.all_v2_summary_ops",
    **{
        f"tpu.python.tpu.{name}": f"{_TPU}.{name}"
        for name in ("error_handling", "tpu_config", "tpu_context", "tpu_estimator", "util")
    },
    "tpu.python.ops.tpu_ops": f"{_PRIVATE}.tpu.ops.tpu_ops",
    **{
        f"tpu.python.tpu.{name}": f"{_PRIVATE}.tpu.{name}"
        for name in (
            "bfloat16",
            "device_assignment",
            "topology",
            "tpu",
            "tpu_feed",
            "tpu_function",
            "tpu_optimizer",
            "training_loop",
        )
    },
}
