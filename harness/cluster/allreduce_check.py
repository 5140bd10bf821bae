"""Checks, before training, that an all-reduce of known tensors gives their sum.

On a GPU, Horovod copies tensors into one buffer with kernels of its own. If those were compiled
for another card or a newer driver, gradients would be memory that was never written.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from harness.compat import Tensor, tf
from harness.errors import HarnessError, InputError, op_error_cause
from harness.host import gpu_faults

# For a driver whose kernels compute nothing. The all-reduce still has to run without an error.
WAIVER_VARIABLE = "HARNESS_SKIP_ALLREDUCE_COMPARISON"

_SIZES = (1000, 77)
_REBUILD = (
    "Horovod was probably compiled for another GPU, or by an nvcc that is newer than the driver. "
    "Compare 'nvcc --version' with 'nvidia-smi', set HOROVOD_CUDA_HOME to a toolkit that suits "
    "both, and run 'python -m harness.install_horovod'."
)


def in_session(hvd: Any, config: tf.ConfigProto, device: Any) -> None:
    """Runs the check in a graph of its own. Every rank must call it.

    `device` places the all-reduce, as the argument of `tf.device`.
    """
    config = tf.ConfigProto.FromString(config.SerializeToString())
    config.allow_soft_placement = True
    with tf.Graph().as_default(), tf.device(device), tf.Session(config=config) as session:

        def run(values: list[Any]) -> Any:
            # Grappler would fold an all-reduce of constants, on the CPU.
            fed = [tf.placeholder(tf.float32, value.shape) for value in values]
            return session.run(_sums(hvd, fed), dict(zip(fed, values, strict=True)))

        _check(hvd, run)


def in_function(hvd: Any, device: str) -> None:
    """The same for a program that has no sessions. Call it with eager execution on."""
    sums = tf.function(functools.partial(_sums, hvd), autograph=False)
    with tf.device(device or None):
        _check(hvd, lambda values: [x.numpy() for x in sums(list(map(tf.constant, values)))])


def _sums(hvd: Any, tensors: list[Tensor]) -> Any:
    """A group is fused whatever the timing."""
    return hvd.grouped_allreduce(tensors, op=hvd.Sum, name="check", ignore_name_scope=True)


def _check(hvd: Any, run: Callable[[list[Any]], list[Any]]) -> None:
    # Small whole numbers have the same sum in any order.
    patterns = [np.arange(size, dtype=np.float32) % 13 + 1 for size in _SIZES]
    factors = [rank % 8 + 1 for rank in range(hvd.size())]
    try:
        sums = run([pattern * factors[hvd.rank()] for pattern in patterns])
    except tf.errors.OpError as error:
        cause = op_error_cause(error.message)
        failure = f"rank {hvd.rank()} cannot all-reduce: {cause}."
        if "CUDA kernel" in cause:
            raise InputError(f"{failure} {_REBUILD}") from None
        if "nccl" not in cause.lower():
            raise
        hint = ". ".join(gpu_faults.find_hidden_peers() or ["NCCL_DEBUG=WARN shows the cause."])
        raise HarnessError(f"{failure} NCCL failed: {hint}") from None
    is_right = all(np.array_equal(x, y * sum(factors)) for x, y in zip(sums, patterns, strict=True))
    if not (is_right or os.environ.get(WAIVER_VARIABLE) == "1"):
        raise InputError(
            f"an all-reduce of known tensors gave rank {hvd.rank()} wrong sums, so gradients "
            f"would be wrong too. {_REBUILD}"
        )
