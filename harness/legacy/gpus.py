"""Keeps a script's float32 exact on a GPU, and refuses to train beside a GPU that cannot work."""

import functools
from typing import Any

from harness.compat import Session, _tf1_sessions, tf
from harness.host import gpu_faults
from harness.legacy.refusals import ending_script
from harness.nn.dependencies import ancestors


def prepare() -> None:
    """The script may still set CUDA_VISIBLE_DEVICES, so GPUs are looked for only as it trains."""
    # TensorFlow 1 had no TF32, which keeps only 10 bits of each matmul's inputs.
    tf.config.experimental.enable_tensor_float_32_execution(False)
    _tf1_sessions.before_running(_check_session)
    enter = tf.GradientTape.__enter__

    @functools.wraps(enter)
    def check_and_enter(tape: Any) -> Any:
        if tf.executing_eagerly_outside_functions() and _has_fault():
            _refuse()
        return enter(tape)

    tf.GradientTape.__enter__ = check_and_enter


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
