"""Speeds up an old script on a CPU, through oneDNN, thread counts and the memory allocator.

The script's results change only by rounding. The flag --notune of `harness.legacy` turns this off.
"""

import os
import platform

from harness.host import hardware, heap, launchers
from harness.legacy.tf1 import sessions
from harness.patching import Patch, When

# Inter-op threads are not limited, because py_funcs that wait for each other hang with too few.
_THREAD_VARIABLES = ("TF_NUM_INTRAOP_THREADS", "OMP_NUM_THREADS")

_GRAPH_COPIES = Patch(
    When.SCRIPT,
    sessions.EXTEND_GRAPH,
    "Makes a CPU session run a copy of its graph, with replacement ops for oneDNN's slow or wrong "
    "kernels and for histograms of sparse gradients. `--notune` leaves this out.",
)


def environment() -> dict[str, str]:
    """Returns default environment variables that turn on oneDNN and share the cores among ranks.

    The user's own variables and the script's `ConfigProto` both override them.
    """
    chosen = {"TF_ENABLE_ONEDNN_OPTS": "1"} if platform.machine() == "x86_64" else {}
    threads = hardware.threads_per_rank(launchers.detect(reads_tf_config=False))
    if threads < (os.cpu_count() or 1):
        chosen |= dict.fromkeys(_THREAD_VARIABLES, str(threads))
    return chosen


def apply() -> None:
    """Speeds up an old script on a CPU, for the rest of the process. It imports TensorFlow.

    The memory allocator then keeps freed memory for reuse, and a session runs a copy of its graph
    if ops with slow or wrong oneDNN kernels need replacing.
    """
    from harness.legacy import graph_copy

    heap.keep_freed_memory()
    sessions.run_copies(_GRAPH_COPIES, graph_copy.where_needed)
