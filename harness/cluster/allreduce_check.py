"""Checks, before training, that an all-reduce of known tensors returns their sum.

On a GPU, Horovod copies tensors into a fusion buffer with its own CUDA kernels. If those were
compiled for another GPU or a newer driver they do not run, and the gradients would be uninitialized
memory.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from harness.compat import Tensor, tf
from harness.errors import HarnessError, InputError, op_error_cause
from harness.host import gpu_faults

# Set to 1 to skip the comparison of the sums, for a fake CUDA driver whose kernels compute nothing.
# The all-reduce must still run without an error.
WAIVER_VARIABLE = "HARNESS_SKIP_ALLREDUCE_COMPARISON"

_SIZES = (1000, 77)
_REBUILD = (
    "Horovod was probably compiled for another GPU, or by an nvcc that is newer than the driver. "
    "Compare 'nvcc --version' with 'nvidia-smi', set HOROVOD_CUDA_HOME to a CUDA toolkit that "
    "supports this GPU and driver, and run 'python -m harness.install_horovod'."
)


def in_session(hvd: Any, config: tf.ConfigProto, device: Any) -> None:
    """Checks that a test all-reduce gives the right sums, in a separate graph and session.

    Every rank must call it.

    Args:
        hvd: The initialized `horovod.tensorflow` module.
        config: The training session's config. The check uses a copy with soft placement.
        device: Where to place the all-reduce: a device name or function for `tf.device`.

    Raises:
        HarnessError: If NCCL or one of Horovod's CUDA kernels fails, or the sums are wrong.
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
    """Checks that a test all-reduce gives the right sums, in a `tf.function`.

    This is for TF2 programs, which have no session. Every rank must call it, with eager execution
    on.

    Args:
        hvd: The initialized `horovod.tensorflow` module.
        device: The name of the device to run on, or "" to let TensorFlow choose.

    Raises:
        HarnessError: If NCCL or one of Horovod's CUDA kernels fails, or the sums are wrong.
    """
    sums = tf.function(functools.partial(_sums, hvd), autograph=False)
    with tf.device(device or None):
        _check(hvd, lambda values: [x.numpy() for x in sums(list(map(tf.constant, values)))])


def _sums(hvd: Any, tensors: list[Tensor]) -> Any:
    """Returns ops that sum each of the test's `tensors` over all ranks, with Horovod (`hvd`).

    The tensors are all-reduced as one group, so that Horovod always copies them into its fusion
    buffer. That copy is what the check has to exercise.
    """
    return hvd.grouped_allreduce(tensors, op=hvd.Sum, name="check", ignore_name_scope=True)


def _check(hvd: Any, run: Callable[[list[Any]], list[Any]]) -> None:
    # Small integers sum exactly in float32, in any order.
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
        hint = ". ".join(gpu_faults.find_hidden_peers() or ["set NCCL_DEBUG=WARN to see why."])
        raise HarnessError(f"{failure} NCCL failed: {hint}") from None
    is_right = all(np.array_equal(x, y * sum(factors)) for x, y in zip(sums, patterns, strict=True))
    if not (is_right or os.environ.get(WAIVER_VARIABLE) == "1"):
        raise InputError(
            f"a test all-reduce of known tensors gave rank {hvd.rank()} wrong sums, so gradients "
            f"would be wrong too. {_REBUILD}"
        )
