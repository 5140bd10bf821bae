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

# What tf.contrib passed on from private modules, by its name there.
CONTRIB = {
    "compiler.jit": f"{_PRIVATE}.compiler.xla.jit",
    "compiler.xla": f"{_PRIVATE}.compiler.xla.xla",
    "framework.get_graph_from_inputs": f"{_PRIVATE}.framework.ops._get_graph_from_inputs",
    "framework.get_name_scope": f"{_PRIVATE}.framework.ops.get_name_scope",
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
            "HashTable",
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
        for name in ("tpu_config", "tpu_context", "tpu_estimator")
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
