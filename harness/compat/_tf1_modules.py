"""Where TensorFlow 1.15's private modules went.

This is data alone, so that `harness.legacy --check` can read it without importing TensorFlow.
"""

_TPU = "tensorflow_estimator.python.estimator.tpu"

PRIVATE = "tensorflow.python"

# A package brings its submodules along.
MOVED = {
    f"{PRIVATE}.{old}": new
    for old, new in {
        "estimator": "tensorflow_estimator.python.estimator",
        "estimator.keras": "tensorflow_estimator.python.estimator.keras_lib",
        "tpu.tpu_config": f"{_TPU}.tpu_config",
        "tpu.tpu_context": f"{_TPU}.tpu_context",
        "tpu.tpu_estimator": f"{_TPU}.tpu_estimator",
        "training.tracking": f"{PRIVATE}.trackable",
        "training.tracking.graph_view": f"{PRIVATE}.checkpoint.graph_view",
        "training.tracking.tracking": f"{PRIVATE}.trackable.autotrackable",
        "training.tracking.util": f"{PRIVATE}.checkpoint.checkpoint",
    }.items()
}

# What tf.contrib passed on from private modules, by its name there.
CONTRIB = {
    "compiler.jit": f"{PRIVATE}.compiler.xla.jit",
    "compiler.xla": f"{PRIVATE}.compiler.xla.xla",
    "framework.get_graph_from_inputs": f"{PRIVATE}.framework.ops._get_graph_from_inputs",
    "framework.get_name_scope": f"{PRIVATE}.framework.ops.get_name_scope",
    "framework.nest": f"{PRIVATE}.util.nest",
    **{
        f"framework.{name}": f"{PRIVATE}.{module}.{name}"
        for module, names in {
            "framework.smart_cond": "smart_case smart_cond smart_constant_value",
            "ops.confusion_matrix": "remove_squeezable_dimensions",
            "util.deprecation": "deprecated deprecated_arg_values deprecated_args",
        }.items()
        for name in names.split()
    },
    "lookup.MutableHashTable": f"{PRIVATE}.ops.lookup_ops.MutableHashTable",
    **{
        f"lookup.{name}": f"{PRIVATE}.ops.lookup_ops.{name}"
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
        f"summary.{name}": f"{PRIVATE}.ops.summary_ops_v2.{name}"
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
    "summary.all_summary_ops": f"{PRIVATE}.ops.summary_ops_v2.all_v2_summary_ops",
    "tpu.python.ops.tpu_ops": f"{PRIVATE}.tpu.ops.tpu_ops",
    **{
        f"tpu.python.tpu.{name}": f"{PRIVATE}.tpu.{name}"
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
