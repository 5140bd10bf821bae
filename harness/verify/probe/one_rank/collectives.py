"""Horovod's collective ops on one rank, with the names and arguments that Horovod gives them."""

import copy
from typing import Any, List

import tensorflow as tf


class NoneCompressor:
    """Leaves a tensor as it is."""

    @staticmethod
    def compress(tensor: Any) -> Any:
        return tensor, None

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return tensor


class FP16Compressor:
    """Rounds floating-point tensors to float16."""

    @staticmethod
    def compress(tensor: Any) -> Any:
        return tf.cast(tensor, tf.float16) if tensor.dtype.is_floating else tensor, tensor.dtype

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return tf.cast(tensor, ctx)


class Compression:
    """The ways to compress a tensor for an all-reduce."""

    none = NoneCompressor
    fp16 = FP16Compressor


def allreduce(
    tensor: Any,
    average: Any = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    op: Any = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: Any = None,
    **placement: Any,
) -> Any:
    """Returns the tensor, rounded by the compression and multiplied by the factors."""
    if isinstance(tensor, tf.IndexedSlices):
        if prescale_factor != 1 or postscale_factor != 1:
            raise NotImplementedError("Horovod cannot scale tf.IndexedSlices in an all-reduce.")
        return tensor
    sent, context = compression.compress(tf.convert_to_tensor(tensor))
    for factor in (prescale_factor, postscale_factor):
        if factor != 1:
            exact = tf.float32 if sent.dtype in (tf.float16, tf.float32) else tf.float64
            sent = tf.cast(tf.cast(sent, exact) * factor, sent.dtype)
    return compression.decompress(tf.identity(sent), context)


def grouped_allreduce(tensors: Any, *arguments: Any, **options: Any) -> List[Any]:
    return [allreduce(x, *arguments, **options) for x in tensors]


def unchanged(tensor: Any, *arguments: Any, **options: Any) -> Any:
    """Stands in for `allgather` and `broadcast`."""
    return tf.identity(tensor)


def grouped_allgather(tensors: Any, *arguments: Any, **options: Any) -> List[Any]:
    return [tf.identity(x) for x in tensors]


def alltoall(tensor: Any, splits: Any = None, *arguments: Any, **options: Any) -> Any:
    received = tf.identity(tensor)
    return received if splits is None else (received, tf.convert_to_tensor(splits, tf.int32))


def broadcast_variables(variables: Any, *arguments: Any, **options: Any) -> Any:
    return None if tf.executing_eagerly() else tf.no_op()


def broadcast_global_variables(root_rank: int) -> Any:
    return broadcast_variables(())


def broadcast_object(obj: Any, *arguments: Any, **options: Any) -> Any:
    return obj


def allgather_object(obj: Any, *arguments: Any, **options: Any) -> List[Any]:
    return [copy.deepcopy(obj)]


class BroadcastGlobalVariablesHook(tf.compat.v1.train.SessionRunHook):
    """Does nothing, as there is no other rank to send the variables to."""

    def __init__(self, root_rank: int, device: str = "") -> None:
        self.root_rank, self.device = root_rank, device
