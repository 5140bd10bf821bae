"""`tf.contrib.tfprof.model_analyzer`, over `tf.profiler`."""

from typing import Any

from harness.compat import tf

TRAINABLE_VARS_PARAMS_STAT_OPTIONS = (
    tf.profiler.ProfileOptionBuilder.trainable_variables_parameter()
)
FLOAT_OPS_OPTIONS = tf.profiler.ProfileOptionBuilder.float_operation()
PRINT_ALL_TIMING_MEMORY = tf.profiler.ProfileOptionBuilder.time_and_memory()


def print_model_analysis(
    graph: Any,
    run_meta: Any = None,
    op_log: Any = None,
    tfprof_cmd: str = "scope",
    tfprof_options: Any = TRAINABLE_VARS_PARAMS_STAT_OPTIONS,
) -> Any:
    options = {**tfprof_options, "output": tfprof_options.get("output") or "stdout"}
    return tf.profiler.profile(graph, run_meta, op_log, tfprof_cmd, options)
