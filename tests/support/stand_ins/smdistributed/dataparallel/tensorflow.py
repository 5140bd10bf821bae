"""AWS's library as its reference describes it, with no more names than that, on top of Horovod."""

import enum

import horovod.tensorflow as _hvd

Compression = _hvd.Compression
size, rank, local_size, local_rank = _hvd.size, _hvd.rank, _hvd.local_size, _hvd.local_rank
ReduceOp = enum.Enum("ReduceOp", "AVERAGE SUM MIN MAX")


def init():
    assert not _hvd.is_initialized(), "init was called twice"
    _hvd.init()
    print("smdistributed has started", flush=True)


def allreduce(tensor, param_index, num_params, compression=Compression.none, op=ReduceOp.AVERAGE):
    assert 0 <= param_index < num_params
    return _hvd.allreduce(tensor, compression=compression, op=getattr(_hvd, op.name.title()))


def oob_allreduce(tensor, compression=Compression.none, op=ReduceOp.AVERAGE):
    assert op is ReduceOp.AVERAGE
    return _hvd.allreduce(tensor, compression=compression)


def broadcast(tensor, root_rank):
    return _hvd.broadcast(tensor, root_rank)


def BroadcastGlobalVariablesHook(root_rank):
    return _hvd.BroadcastGlobalVariablesHook(root_rank)
