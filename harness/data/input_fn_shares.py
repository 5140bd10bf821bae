"""Decides which ranks share the stream of a user's `input_fn`, from what each rank would read.

Ranks whose pipelines have the same ops, arrays, files and generated elements are *peers*, and take
the batches of one stream in turn. A rank that differs from all others has been given its own data
by the user's code, and reads all of that. A difference of order alone is removed first, because
ranks that took turns at differently ordered streams would miss some rows and repeat others.
"""

import contextlib
import hashlib
import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from harness.cluster.base import Cluster
from harness.compat import set_attribute, tf
from harness.data.generators import Generator
from harness.data.input_fn_graph import MAX_FILES, InputGraph, digest_of
from harness.nn.dependencies import ancestors, consumers, reachable

# The ops that keep some elements, according to their places in the stream.
_SELECTS = re.compile("(Filter|Shard|Skip|Take)Dataset|Gather|Slice$|Split")
# tf.data gives these names to the constants that hold a shuffle's seeds.
_SEED = re.compile(r"(^|/)seed2?(_\d+)?(/|$)")
_SAMPLED_BYTES = 4096
# How many of a generator's elements are compared, and how long a pass can be put in order.
_COMPARED, _REORDERED = 32, 10_000


def join_peers(graph: InputGraph, cluster: Cluster) -> list[int]:
    """Returns the ranks whose `input_fn` reads the same data as this rank's, this one included.

    It also edits this rank's pipeline, `graph`, in place, so that those ranks read in the same
    order: where needed, it copies their seeds and the row order of their constant arrays, and makes
    parallel stages deterministic. It is a collective call, so every rank must make it.
    """
    types = [op.type for op in graph.ops]
    # Ranks may take the first rows of deliberately different orders.
    may_reorder = "ShardDataset" in types or "TakeDataset" not in types
    is_alike = len(set(cluster.gather(_hash(*map(str.encode, types))))) == 1
    if is_alike and may_reorder:
        _copy_row_orders(graph, cluster)
    peers = _find_peers(graph, cluster, by_seeds=not may_reorder)
    needs_one_order = divides_after_shuffling(graph)
    if is_alike and may_reorder:
        _copy_seeds(graph, cluster, 0 if needs_one_order else peers[0])
    if len(peers) > 1 or needs_one_order:
        _fix_parallel_order(graph)
    return peers


def _find_peers(graph: InputGraph, cluster: Cluster, by_seeds: bool) -> list[int]:
    """Returns the ranks whose input pipelines have the same ops, constants and files as `graph`.

    This rank is included. With `by_seeds`, the pipelines' random seeds must be equal too. It is a
    collective call, so every rank must make it.
    """
    parts = sorted(map(digest_of, graph.inner_nodes))
    for op in graph.ops:
        parts.append(op.type.encode())
        parts += _data_of(op)
        if op.type == "PipeModeDataset":  # SageMaker sends each host its own stream.
            parts.append(str(cluster.rank).encode())
    if by_seeds:
        parts.append(str(_seeds(graph)).encode())
    return _ranks_with(_hash(*parts), cluster)


def compare_generators(
    generators: Sequence[Generator], peers: list[int], cluster: Cluster, seed: int
) -> list[int]:
    """Returns the ranks in `peers` whose Python generators yield the same elements as this rank's.

    It compares the first elements of each generator. If the ranks' generators yield the same
    elements in different orders, and are short enough to read whole, they count as the same. This
    function then changes them: from now on, they yield their elements in a random order that is
    derived from `seed`, and is the same on all those ranks.

    It is a collective call, so every rank must make it.
    """
    if len(peers) == 1:
        generators = ()
    for generator in generators:
        generator.read_ahead(_COMPARED)
    firsts = cluster.gather([x.digests for x in generators])
    differing = [x for n, x in enumerate(generators) if _varies([firsts[r][n] for r in peers])]
    for generator in differing:
        generator.read_ahead(_REORDERED)
    passes = cluster.gather([x.has_ended and _hash_of_set(x.digests) for x in differing])
    if all(passes[cluster.rank]) and not _varies([passes[rank] for rank in peers]):
        for generator in differing:
            generator.shuffle_by(seed)
        return peers
    return [rank for rank in peers if firsts[rank] == firsts[cluster.rank]]


def compare_batches(
    sample: Callable[[], Sequence[Any]], peers: list[int], cluster: Cluster
) -> list[int]:
    """Returns the ranks in `peers` whose first input batch has the same examples as this rank's.

    Batches that are not equal still match if random augmentation explains the difference. An array
    counts as augmented if it changes when the batch is read again. All other arrays must agree, and
    so must at least one whose rows differ from each other. Every rank must call it.

    Args:
        sample: Reads this rank's first batch anew on each call, and returns its NumPy arrays.
        peers: The ranks that seem so far to read the same data, this one included.
        cluster: The ranks of the job.
    """
    batch = sample()
    own = [_hash(*_described(array)) for array in batch]
    telling = [n for n, x in enumerate(batch) if x.ndim and len(np.unique(_row_keys(x))) > 1]
    firsts = cluster.gather(own)

    def agree(one: int, other: int, places: Iterable[int]) -> list[bool]:
        return [firsts[one][n : n + 1] == firsts[other][n : n + 1] for n in places]

    # A function that reads from an iterator loses a batch each time, so it is seldom read twice.
    is_in_doubt = any(firsts[x] != own and any(agree(cluster.rank, x, telling)) for x in peers)
    again = [_hash(*_described(array)) for array in sample()] if is_in_doubt else own
    steady = [n for n, digest in enumerate(again) if digest == own[n]]
    places = cluster.gather([telling, steady])

    def are_alike(one: int, other: int) -> bool:
        telling, steady = places[one]
        is_augmented = any(agree(one, other, telling)) and all(agree(one, other, steady))
        return firsts[one] == firsts[other] or is_augmented

    leaders = {rank: next(x for x in peers if are_alike(x, rank)) for rank in peers}
    return [rank for rank in peers if leaders[rank] == leaders[cluster.rank]]


def divides_after_shuffling(graph: InputGraph) -> bool:
    """Returns whether an input pipeline may select elements after a shuffle, as `shard` does.

    All ranks must then shuffle in the same order, or their selections would overlap and miss
    elements.
    """
    shuffles = [op for op in graph.ops if "Shuffle" in op.type]
    is_picked = any(_SELECTS.search(op.type) for op in reachable(shuffles, consumers))
    return is_picked or any(node.op == "ShardDataset" for node in graph.inner_nodes)


def _copy_row_orders(graph: InputGraph, cluster: Cluster) -> None:
    """Reorders the rows of an input pipeline's constant arrays in place, to match another rank's.

    That is the lowest rank that has the same rows in any order, as when each rank has shuffled the
    same NumPy data. Ranks can split one stream only if they agree on its order. Every rank must
    call it.

    A row spans all the arrays of one length. Ranks with different examples may well have equally
    many of each label, and reordering the labels alone would separate them from their examples.
    """
    arrays = [x for x in graph.ops if x.type == "Const" and x.outputs[0].shape.rank]
    everyones = cluster.gather([_hash(*_data_of(op)) for op in arrays])
    if not _varies(everyones) or _varies([len(digests) for digests in everyones]):
        return
    if graph.calls_python and any(op.type == "ZipDataset" for op in graph.ops):
        return  # A part of each row may come from Python, in an order that cannot be changed.
    varying = [op for op, *digests in zip(arrays, *everyones, strict=True) if _varies(digests)]
    sliced = set(ancestors(op for op in _ops_in_use(graph) if op.type == "TensorSliceDataset"))
    orders, parts = {}, _other_data(graph, varying)
    for length in sorted(set(map(_length, varying))):
        columns = [x for x in arrays if _length(x) == length and (x in varying or x in sliced)]
        keys = _row_keys(*(_constant(op.outputs[0]) for op in columns))
        orders[length] = np.argsort(keys, kind="stable")
        parts += [b"%d" % length, keys[orders[length]].tobytes()]
    leader, *others = _ranks_with(_hash(*parts), cluster)
    is_copied = leader == cluster.rank and others
    wanted = cluster.gather([x.tolist() for x in orders.values()] if is_copied else None)[leader]
    for op in varying if leader != cluster.rank else ():
        if (value := _constant(op.outputs[0])).size:
            reordered = np.empty_like(value)
            reordered[wanted[list(orders).index(len(value))]] = value[orders[len(value)]]
            set_attribute(op, "value", tf.make_tensor_proto(reordered, op.outputs[0].dtype))


def _other_data(graph: InputGraph, known: Sequence[Any]) -> list[bytes]:
    """Returns bytes that identify an input pipeline's files and arrays, for comparing ranks.

    The constant ops in `known` are left out, because the caller compares those itself. So are
    numeric scalars, since one may be the rank, and all scalars inside functions.
    """
    inner = [x for x in graph.inner_nodes if x.op == "Const"]
    parts = sorted(digest_of(x) for x in inner if x.attr["value"].tensor.tensor_shape.dim)
    for op in (op for op in graph.ops if op not in known):
        if op.type != "Const" or op.outputs[0].shape.rank or op.outputs[0].dtype == tf.string:
            parts += _data_of(op)
    return parts


def _ops_in_use(graph: InputGraph) -> list[Any]:
    if not isinstance(graph.returned, tf.compat.v2.data.Dataset):
        return list(graph.ops)
    return ancestors([tf.data.experimental.to_variant(graph.returned).op])


def _length(op: Any) -> int:
    return int(op.outputs[0].shape[0])


def _copy_seeds(graph: InputGraph, cluster: Cluster, source: int) -> None:
    """Overwrites the random seeds in this rank's input pipeline with those of rank `source`.

    The user's seeds may depend on the rank or the time, and the ranks would then shuffle
    differently. It is a collective call, so every rank must make it.
    """
    own = _seeds(graph)
    wanted = cluster.gather(own)[source]
    for (op, name), old, new in zip(_seed_places(graph), own, wanted, strict=False):
        if new != old:
            is_constant = op.type == "Const"
            set_attribute(op, name, tf.make_tensor_proto(new, tf.int64) if is_constant else new)


def _seed_places(graph: InputGraph) -> list[tuple[Any, str]]:
    """Returns (op, attribute name) for each random seed in an input pipeline, outside functions.

    Those are the "value" of a shuffle's seed constants, and the "seed" and "seed2" of random ops.
    """
    constants = [(op, "value") for op in graph.ops if op.type == "Const" and _is_seed(op)]
    random_ops = [op for op in graph.ops if op.type != "Const" and "seed2" in op.node_def.attr]
    return constants + [(op, name) for op in random_ops for name in ("seed", "seed2")]


def _seeds(graph: InputGraph) -> list[int]:
    return [
        int(_constant(op.outputs[0]) if op.type == "Const" else op.get_attr(name))
        for op, name in _seed_places(graph)
    ]


def _fix_parallel_order(graph: InputGraph) -> None:
    """Edits an input pipeline's parallel ops in place, so that they yield elements in order.

    Otherwise the order depends on timing, and ranks that split one stream would disagree on it.
    """
    for op in (op for op in graph.ops if "Parallel" in op.type or "ParseExample" in op.type):
        if "sloppy" in op.node_def.attr:
            set_attribute(op, "sloppy", False)
        if "deterministic" in op.node_def.attr:
            set_attribute(op, "deterministic", "true")


def _is_seed(op: Any) -> bool:
    tensor = op.outputs[0]
    return tensor.dtype == tf.int64 and tensor.shape.rank == 0 and bool(_SEED.search(op.name))


def _data_of(op: Any) -> list[bytes]:
    """Returns bytes that identify the data that one op of an input pipeline brings in.

    That is the files that a `MatchingFiles` op lists, or the value of a constant. Ranks compare
    these bytes. The list is empty for other ops, and for seeds, cache paths and file patterns.
    """
    if op.type == "MatchingFiles" and (patterns := _constant(op.inputs[0])) is not None:
        texts = map(os.fsdecode, patterns.ravel())
        names = [name for text in texts for name in sorted(tf.io.gfile.glob(text))]
        return _described(np.array(names, object))
    return _described(_constant(op.outputs[0])) if op.type == "Const" and _is_data(op) else []


def _is_data(op: Any) -> bool:
    """Returns whether a `Const` op counts when ranks compare the data of their input pipelines.

    A seed, a cache's path and a file pattern do not, since they may differ for the same data.
    """
    is_place = any(x.type.startswith(("CacheDataset", "MatchingFiles")) for x in consumers(op))
    return not (_is_seed(op) or (is_place and op.outputs[0].dtype == tf.string))


def _constant(tensor: Any) -> Any:
    value = tf.get_static_value(tensor)
    return (
        None if value is None else np.asarray(value, object if tensor.dtype == tf.string else None)
    )


def _row_keys(*arrays: Any) -> Any:
    """Returns a 1-D array with a sortable key for each row of `arrays`, which have equal lengths.

    A key joins the bytes of that row in all the arrays, so equal rows get equal keys.
    """
    columns = [_row_bytes(value) for value in arrays if value.size]
    if not columns:
        return np.zeros(0, "S1")
    rows = np.concatenate(columns, axis=1)
    return rows.view(f"V{rows.shape[1]}").ravel()


def _row_bytes(value: Any) -> Any:
    length = len(value)
    if value.dtype == object:
        value = np.array([hashlib.sha256(x).digest()[:16] for x in _described(value)], "S16")
    return np.ascontiguousarray(value).reshape(length, -1).view(np.uint8)


def _described(value: Any) -> list[bytes]:
    """Returns a list of byte strings that identify the NumPy array `value`, for comparing ranks.

    A numeric array gives its raw bytes. A string array gives each string, but one that names a file
    is replaced by the file's base name, size and a sample of its content, unless the array has more
    than `MAX_FILES` strings.
    """
    if value.dtype != object:
        return [value.tobytes()]
    texts = list(map(os.fsencode, value.ravel()))
    return list(map(_describe_file, texts)) if len(texts) <= MAX_FILES else texts


def _describe_file(name: bytes) -> bytes:
    """Returns a file's base name, size and a sample of its content, or `name` if it is no file.

    Hosts may keep different data under one path, or copies of a file in different folders.
    """
    with contextlib.suppress(OSError, ValueError):  # Most strings are not the names of files.
        if os.path.isfile(name):
            with open(name, "rb") as file:
                size = file.seek(0, os.SEEK_END)
                file.seek(max(size - _SAMPLED_BYTES, 0) // 2)
                return b"%b %d %b" % (os.path.basename(name), size, file.read(_SAMPLED_BYTES))
    return name


def _ranks_with(own: str, cluster: Cluster) -> list[int]:
    return [rank for rank, theirs in enumerate(cluster.gather(own)) if theirs == own]


def _varies(values: Sequence[Any]) -> bool:
    return any(value != values[0] for value in values)


def _hash_of_set(digests: list[str]) -> str:
    return _hash(*sorted(map(str.encode, digests)))


def _hash(*parts: bytes) -> str:
    total = hashlib.sha256()
    for part in parts:
        total.update(b"%d:" % len(part))
        total.update(part)
    return total.hexdigest()[:16]
