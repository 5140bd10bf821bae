"""Gives the rest of harness one interface to every supported TensorFlow version.

`tf` is the TF1 API, `tensorflow` is the top-level module, and `estimator` is the real Estimator.
This is the only package that imports from `tensorflow.python`. Importing it imports TensorFlow, so
programs do that only after their flags are checked.
"""

import os
import sys
from typing import Any

from harness.compat._determinism import side_graph, timestamp
from harness.compat._devices import (
    keep_eager_context_off_gpus,
    onednn_is_on,
    pci_bus_id,
    use_only_gpu,
)
from harness.compat._estimator import is_canned, load_estimator, warm_start_settings, with_params
from harness.compat._gradients import changing_gradients
from harness.compat._graphs import (
    extend_graph,
    function_body,
    keep_out_of_xla,
    op_definition,
    optimization_barrier,
    parse_asset,
    parse_saved_model,
    reroute,
    reserved,
    set_xla_scope,
    wait_for,
)
from harness.compat._iterators import element_tensors, noting_iterators, replacing_array_queues
from harness.compat._savers import saver_names, saver_of_hook
from harness.compat._startup import (
    collector_paused,
    jax_hidden,
    quiet_import,
    refuse_unusable_numpy,
    silence_deprecations,
)
from harness.compat._users_graphs import (
    Slice,
    after_tracing,
    export_without_variables,
    in_branch_of,
    iterator_handle,
    loops_around,
    noting_static_shapes,
    runs_whenever,
    set_attribute,
    slice_of,
    successors,
)

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
with quiet_import(), collector_paused(), jax_hidden():
    import tensorflow

    refuse_unusable_numpy(tensorflow.__version__, sys.modules["numpy"].__version__)
    silence_deprecations()
    estimator: Any = load_estimator()

tf: Any = tensorflow.compat.v1
Tensor = Any
Variable = Any
Session = Any

__all__ = [
    "Session",
    "Slice",
    "Tensor",
    "Variable",
    "after_tracing",
    "changing_gradients",
    "element_tensors",
    "estimator",
    "export_without_variables",
    "extend_graph",
    "function_body",
    "in_branch_of",
    "is_canned",
    "iterator_handle",
    "keep_eager_context_off_gpus",
    "keep_out_of_xla",
    "loops_around",
    "noting_iterators",
    "noting_static_shapes",
    "onednn_is_on",
    "op_definition",
    "optimization_barrier",
    "parse_asset",
    "parse_saved_model",
    "pci_bus_id",
    "quiet_import",
    "replacing_array_queues",
    "reroute",
    "reserved",
    "runs_whenever",
    "saver_names",
    "saver_of_hook",
    "set_attribute",
    "set_xla_scope",
    "side_graph",
    "slice_of",
    "successors",
    "tensorflow",
    "tf",
    "timestamp",
    "use_only_gpu",
    "wait_for",
    "warm_start_settings",
    "with_params",
]
