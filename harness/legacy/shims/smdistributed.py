"""Stands in for SageMaker's `smdistributed.dataparallel.tensorflow`, using Horovod."""

import enum
from typing import Any

try:
    import horovod.tensorflow as hvd
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "smdistributed is not installed, and neither is Horovod, which can replace it. "
        "Run 'python -m harness.install_horovod'.",
        name="smdistributed",
    ) from error

__all__ = [
    "BroadcastGlobalVariablesHook",
    "Compression",
    "DistributedGradientTape",
    "DistributedOptimizer",
    "ReduceOp",
    "allreduce",
    "broadcast",
    "broadcast_global_variables",
    "broadcast_variables",
    "init",
    "local_rank",
    "local_size",
    "oob_allreduce",
    "overlap",
    "rank",
    "shutdown",
    "size",
]

init, shutdown, Compression = hvd.init, hvd.shutdown, hvd.Compression
rank, size, local_rank, local_size = hvd.rank, hvd.size, hvd.local_rank, hvd.local_size
broadcast, broadcast_variables = hvd.broadcast, hvd.broadcast_variables
broadcast_global_variables = hvd.broadcast_global_variables
BroadcastGlobalVariablesHook = hvd.BroadcastGlobalVariablesHook


class ReduceOp(enum.Enum):
    """The ways to combine the ranks' values. Each value is Horovod's name for it."""

    AVERAGE = "Average"
    SUM = "Sum"
    MIN = "Min"
    MAX = "Max"


def allreduce(
    tensor: Any,
    param_index: int,
    num_params: int,
    compression: Any = Compression.none,
    op: ReduceOp = ReduceOp.AVERAGE,
) -> Any:
    return oob_allreduce(tensor, compression, op)


def oob_allreduce(
    tensor: Any, compression: Any = Compression.none, op: ReduceOp = ReduceOp.AVERAGE
) -> Any:
    return hvd.allreduce(tensor, compression=compression, op=getattr(hvd, op.value))


def overlap(tensor: Any) -> Any:
    return tensor


def DistributedOptimizer(
    optimizer: Any, *arguments: Any, bucket_cap_mb: int | None = None, **options: Any
) -> Any:
    return hvd.DistributedOptimizer(optimizer, *arguments, **_for_horovod(options))


def DistributedGradientTape(gradtape: Any, *arguments: Any, **options: Any) -> Any:
    return hvd.DistributedGradientTape(gradtape, *arguments, **_for_horovod(options))


def _for_horovod(options: dict[str, Any]) -> dict[str, Any]:
    return {**options, "op": getattr(hvd, options.get("op", ReduceOp.AVERAGE).value)}
