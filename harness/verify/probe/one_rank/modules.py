"""The contents of each module that stands in for one of Horovod or `smdistributed`."""

import enum
import importlib
from typing import Any, Callable, Dict, List

import tensorflow as tf

from . import callbacks, collectives, optimizers

_ANSWERS = (
    (0, "rank local_rank cross_rank"),
    (1, "size local_size cross_size"),
    (True, "is_homogeneous gloo_built gloo_enabled mpi_threads_supported"),
    (False, "mpi_built mpi_enabled nccl_built ddl_built ccl_built cuda_built rocm_built"),
    (None, "start_timeline stop_timeline"),
)
_REDUCTIONS = ("Average", "Sum", optimizers.ADASUM, "Min", "Max", "Product")
_inits: List[bool] = []


def _basics() -> Dict[str, Any]:
    contents: Dict[str, Any] = {name: name for name in _REDUCTIONS}
    for answer, names in _ANSWERS:
        contents.update(dict.fromkeys(names.split(), _returning(answer)))
    contents.update(
        init=lambda *arguments, **options: _inits.append(True),
        shutdown=_inits.clear,
        is_initialized=lambda: bool(_inits),
        Compression=collectives.Compression,
    )
    return contents


def _returning(answer: Any) -> Callable[..., Any]:
    return lambda *arguments, **options: answer


def _from(module: Any, names: str) -> Dict[str, Any]:
    return {name: getattr(module, name) for name in names.split()}


def compression() -> Dict[str, Any]:
    return _from(collectives, "Compression FP16Compressor NoneCompressor")


def for_tensorflow() -> Dict[str, Any]:
    class SyncBatchNormalization(tf.keras.layers.BatchNormalization):
        """Batch norm that is not fused, and that puts its updates into TF1's collection."""

        def __init__(self, fused: bool = False, name: Any = None, **options: Any) -> None:
            super().__init__(fused=fused, name=name or "sync_batch_normalization", **options)

        def call(self, *arguments: Any, **options: Any) -> Any:
            outputs = super().call(*arguments, **options)
            for update in self.updates if hasattr(tf, "add_to_collection") else ():
                tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, update)
            return outputs

    def constant(value: int) -> Callable[..., Any]:
        return lambda *arguments, **options: tf.constant(value)

    return {
        **_basics(),
        **_from(collectives, "allreduce grouped_allreduce grouped_allgather alltoall"),
        **_from(collectives, "broadcast_variables broadcast_global_variables"),
        **_from(collectives, "broadcast_object allgather_object BroadcastGlobalVariablesHook"),
        **_from(optimizers, "DistributedOptimizer DistributedGradientTape"),
        **dict.fromkeys(("allgather", "broadcast"), collectives.unchanged),
        **dict.fromkeys(("rank_op", "local_rank_op", "join"), constant(0)),
        **dict.fromkeys(("size_op", "local_size_op"), constant(1)),
        # harness.legacy wraps these two.
        "_allreduce": collectives.allreduce,
        "_grouped_allreduce": collectives.grouped_allreduce,
        "broadcast_object_fn": _returning(collectives.broadcast_object),
        "SyncBatchNormalization": SyncBatchNormalization,
    }


def for_smdistributed() -> Dict[str, Any]:
    def oob_allreduce(
        tensor: Any, compression: Any = collectives.NoneCompressor, op: Any = None
    ) -> Any:
        return collectives.allreduce(tensor, compression=compression)

    def allreduce(tensor: Any, param_index: int, num_params: int, *given: Any, **named: Any) -> Any:
        return oob_allreduce(tensor, *given, **named)

    return {
        **for_tensorflow(),
        "ReduceOp": enum.Enum("ReduceOp", "AVERAGE SUM MIN MAX"),
        "allreduce": allreduce,
        "oob_allreduce": oob_allreduce,
        "overlap": lambda tensor: tensor,
    }


def for_keras() -> Dict[str, Any]:
    return _for_any_keras(importlib.import_module("keras"))


def for_tf_keras() -> Dict[str, Any]:
    return _for_any_keras(tf.keras)


def callbacks_for_keras() -> Dict[str, Any]:
    return callbacks.for_keras(importlib.import_module("keras"))


def callbacks_for_tf_keras() -> Dict[str, Any]:
    return callbacks.for_keras(tf.keras)


def _for_any_keras(keras: Any) -> Dict[str, Any]:
    def evaluated(collective: Callable[..., Any], value: Any, **options: Any) -> Any:
        result = collective(tf.constant(value), **options)
        return result if tf.executing_eagerly() else keras.backend.eval(result)

    def allreduce(value: Any, name: Any = None, average: Any = None, **options: Any) -> Any:
        return evaluated(collectives.allreduce, value, **options)

    def unchanged(value: Any, *arguments: Any, **options: Any) -> Any:
        return evaluated(collectives.unchanged, value)

    def load_model(
        filepath: Any,
        custom_optimizers: Any = None,
        custom_objects: Any = None,
        *arguments: Any,
        **options: Any,
    ) -> Any:
        known = {x.__name__: x for x in custom_optimizers or ()}
        return keras.models.load_model(filepath, custom_objects={**known, **(custom_objects or {})})

    return {
        **_basics(),
        "DistributedOptimizer": optimizers.keras_optimizer,
        "allgather": unchanged,
        "allreduce": allreduce,
        "broadcast": unchanged,
        "broadcast_global_variables": _returning(None),
        "load_model": load_model,
    }
