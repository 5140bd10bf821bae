"""Turns off TF32 for a TF1 script, and ends the script if it trains beside an unusable GPU.

If TensorFlow cannot load CUDA, for example, it would otherwise train on the CPU without notice.
"""

import functools
from typing import Any

from harness.compat import Session, tf
from harness.host import gpu_faults
from harness.legacy.refusals import ending_script
from harness.legacy.tf1 import sessions
from harness.nn.dependencies import ancestors
from harness.patching import Patch, When

_SESSIONS = Patch(
    When.SCRIPT,
    sessions.RUN_OR_MAKE_CALLABLE,
    "Ends the script with an error if a session computes gradients while the machine has a GPU "
    "that TensorFlow cannot use. It would otherwise train on the CPU without notice.",
)
_TAPES = Patch(
    When.SCRIPT,
    "tensorflow.GradientTape.__enter__",
    "Ends the script with an error if eager code trains beside a GPU that TensorFlow cannot use.",
)


def prepare() -> None:
    """Turns off TF32, and patches sessions and gradient tapes to check the GPUs before training.

    If the machine then has a GPU that TensorFlow cannot use, the script exits with an error. The
    GPUs cannot be checked now, because the script may still set CUDA_VISIBLE_DEVICES.
    """
    # TensorFlow 1 had no TF32, which keeps only 10 bits of each matmul's inputs.
    tf.config.experimental.enable_tensor_float_32_execution(False)
    sessions.before_running(_SESSIONS, _check_session)
    _TAPES.wrap(_check_tape)


def _check_tape(enter: Any, tape: Any) -> Any:
    if tf.executing_eagerly_outside_functions() and _has_fault():
        _refuse()
    return enter(tape)


def _check_session(session: Session, config: Any, fetched: list[Any]) -> None:
    # A session that is given no config gets one that counts the devices which TensorFlow found.
    counts = dict(config.device_count)
    wants_gpu = counts.get("GPU", 1) > 0 or counts == {"CPU": 1, "GPU": 0}
    # A script that only converts data or predicts may as well use the CPU.
    if wants_gpu and _has_fault() and any(map(_is_gradient, ancestors(fetched))):
        _refuse()


def _is_gradient(op: Any) -> bool:
    return "_grad/" in op.name or "gradient_tape/" in op.name


def _has_gpus() -> bool:
    return bool(tf.config.list_physical_devices("GPU"))


@functools.cache
def _has_fault() -> bool:
    return gpu_faults.find(_has_gpus()) is not None


def _refuse() -> None:
    with ending_script():
        gpu_faults.require_usable(_has_gpus())
