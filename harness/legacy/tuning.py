"""Makes an old script faster on a CPU, with the same numbers to rounding. `--notune` omits it."""

import os
import platform

from harness.host import hardware, heap, launchers

# Not the inter-op threads: a script whose py_funcs wait for each other hangs with too few.
_THREAD_VARIABLES = ("TF_NUM_INTRAOP_THREADS", "OMP_NUM_THREADS")


def environment() -> dict[str, str]:
    """Defaults only: the user's variables and the script's ConfigProto both win over them."""
    chosen = {"TF_ENABLE_ONEDNN_OPTS": "1"} if platform.machine() == "x86_64" else {}
    threads = hardware.threads_per_rank(launchers.detect(reads_tf_config=False))
    if threads < (os.cpu_count() or 1):
        chosen |= dict.fromkeys(_THREAD_VARIABLES, str(threads))
    return chosen


def apply() -> None:
    """Call it once TensorFlow is imported."""
    from harness.compat import _tf1_sessions
    from harness.legacy import graph_copy

    heap.keep_freed_memory()
    _tf1_sessions.run_copies(graph_copy.where_needed)
