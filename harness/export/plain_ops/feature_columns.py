"""Builds the feature-column ops that tf2onnx lacks from dense integer ops.

Strings are represented by their 64-bit fingerprints.
"""

from typing import Any

from harness.compat import Tensor, tf
from harness.export.graph.editable import Node
from harness.export.graph.splicing import Builder

# FarmHash's multiplier, as a signed number.
_MULTIPLIER = 0xC6A4A7935BD1E995 - 2**64
_SHIFT = 47


def cross(node: Node, *inputs: Tensor) -> Any:
    """Builds the outputs of a hashed SparseCross node: the indices, values and dense shape.

    It replaces that op for ONNX. `inputs` are the node's inputs, with each string already replaced
    by its int64 fingerprint. It hashes every combination of one value from each column, with the
    last column changing fastest.
    """
    count, buckets = node.attr["N"].i, node.attr["num_buckets"].i
    if not (node.attr["hashed_output"].b and 0 < buckets < 2**31):
        raise ValueError("only crosses that are hashed into fewer than 2**31 buckets are supported")
    sparse = zip(*(inputs[n * count : (n + 1) * count] for n in range(3)), strict=True)
    columns = [_dense(*parts) for parts in sparse]
    columns += [(x, tf.ones_like(x)) for x in inputs[3 * count :]]
    batch = tf.shape(columns[0][0])[0]
    hashed = tf.fill([batch, 1], tf.constant(node.attr["hash_key"].i, tf.int64))
    is_real = tf.ones_like(hashed)
    for values, present in columns:
        hashed = tf.reshape(_combined(hashed[:, :, None], values[:, None]), [batch, -1])
        is_real = tf.reshape(is_real[:, :, None] * present[:, None], [batch, -1])
    places = tf.where(is_real > 0)
    order = tf.gather_nd(tf.cumsum(is_real, 1) - 1, places)
    # At least 1, because ONNX would divide by a width of 0 when it reshapes the result.
    width = tf.maximum(tf.reduce_max(tf.reduce_sum(is_real, 1)), 1)
    shape = tf.stack([tf.cast(batch, tf.int64), width])
    values = _unsigned_remainder(tf.gather_nd(hashed, places), buckets)
    return [tf.stack([places[:, 0], order], 1), values, shape]


def _dense(places: Tensor, values: Tensor, shape: Tensor) -> tuple[Tensor, Tensor]:
    """Returns a sparse tensor in dense form, and a mask that is 1 where it has a value.

    `places`, `values` and `shape` are the indices, values and dense shape of a 2-D sparse tensor.
    """
    values, present = (tf.sparse_to_dense(places, shape, x) for x in (values, tf.ones_like(values)))
    return tf.reshape(values, shape[:2]), tf.reshape(present, shape[:2])


def hash_bucket(node: Node, fingerprints: Tensor) -> Any:
    """Builds the output of a StringToHashBucketFast node from the strings' fingerprints.

    ONNX cannot hash strings, so `fingerprints` holds their int64 FarmHash values, which the caller
    of the exported model computes. Raises `ValueError` for 2**31 buckets or more.
    """
    if (count := node.attr["num_buckets"].i) >= 2**31:
        raise ValueError(
            "a string hashing op has 2**31 buckets or more, which is too many for ONNX export. To "
            "export the op, train with a smaller hash_bucket_size or num_buckets"
        )
    return [_unsigned_remainder(fingerprints, count)]


def fingerprint(words: Tensor) -> Tensor:
    """Returns FarmHash's Fingerprint64 of each string, as int64.

    TensorFlow's op only gives the hash modulo a bucket count. One call gives the low 62 bits, and a
    second, modulo 5, determines the top two.
    """
    low, fifth = (tf.strings.to_hash_bucket_fast(words, count) for count in (2**62, 5))
    return low + (low - fifth) % 5 * 2**62


def _shifted(x: Tensor, bits: int) -> Tensor:
    """Shifts int64 values right as if they were unsigned. tf2onnx has no 64-bit shift op."""
    quotient = tf.bitwise.bitwise_and(x, -(2**bits)) // 2**bits
    return tf.bitwise.bitwise_and(quotient, 2 ** (64 - bits) - 1)


def _combined(first: Tensor, second: Tensor) -> Tensor:
    """Combines two fingerprints as TensorFlow's FingerprintCat64 does, with int64 wraparound."""

    def mixed(x: Tensor) -> Tensor:
        return tf.bitwise.bitwise_xor(x, _shifted(x, _SHIFT))

    start = tf.bitwise.bitwise_xor(first, _MULTIPLIER)
    result = tf.bitwise.bitwise_xor(start, mixed(second * _MULTIPLIER) * _MULTIPLIER)
    return mixed(mixed(result * _MULTIPLIER) * _MULTIPLIER)


def _unsigned_remainder(x: Tensor, count: int) -> Tensor:
    """Returns `x % count`, treating the int64 values of `x` as unsigned."""
    high, low = _shifted(x, 32), tf.bitwise.bitwise_and(x, 2**32 - 1)
    return (high % count * (2**32 % count) + low) % count


def bucketize(node: Node, x: Tensor) -> Any:
    """Builds the output of a Bucketize node by counting the boundaries at or below each value."""
    boundaries = tf.constant(list(node.attr["boundaries"].list.f), tf.float32)
    return [tf.reduce_sum(tf.cast(tf.cast(x, tf.float32)[..., None] >= boundaries, tf.int32), -1)]


BUILDERS: dict[str, Builder] = {
    "Bucketize": bucketize,
    "SparseCross": cross,
    "StringToHashBucketFast": hash_bucket,
}
