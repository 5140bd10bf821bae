"""The ops of feature columns that tf2onnx lacks, in dense ones. Fingerprints stand for strings."""

from typing import Any

from harness.compat import Tensor, tf
from harness.export.graph.editable import Node
from harness.export.graph.splicing import Builder

# FarmHash's multiplier, as a signed number.
_MULTIPLIER = 0xC6A4A7935BD1E995 - 2**64
_SHIFT = 47


def cross(node: Node, *inputs: Tensor) -> Any:
    """Hashes every combination of one value from each column, the last column changing fastest."""
    count, buckets = node.attr["N"].i, node.attr["num_buckets"].i
    if not (node.attr["hashed_output"].b and 0 < buckets < 2**31):
        raise ValueError("it does not hash into buckets")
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
    # Never 0, by which ONNX would divide when it reshapes the result.
    width = tf.maximum(tf.reduce_max(tf.reduce_sum(is_real, 1)), 1)
    shape = tf.stack([tf.cast(batch, tf.int64), width])
    values = _unsigned_remainder(tf.gather_nd(hashed, places), buckets)
    return [tf.stack([places[:, 0], order], 1), values, shape]


def _dense(places: Tensor, values: Tensor, shape: Tensor) -> tuple[Tensor, Tensor]:
    """The values, and 1 where there is one."""
    values, present = (tf.sparse_to_dense(places, shape, x) for x in (values, tf.ones_like(values)))
    return tf.reshape(values, shape[:2]), tf.reshape(present, shape[:2])


def hash_bucket(node: Node, fingerprints: Tensor) -> Any:
    if (count := node.attr["num_buckets"].i) >= 2**31:
        raise ValueError("it has over 2 billion buckets")
    return [_unsigned_remainder(fingerprints, count)]


def fingerprint(words: Tensor) -> Tensor:
    """FarmHash's Fingerprint64, signed. The op gives remainders; a second fixes the top bits."""
    low, fifth = (tf.strings.to_hash_bucket_fast(words, count) for count in (2**62, 5))
    return low + (low - fifth) % 5 * 2**62


def _shifted(x: Tensor, bits: int) -> Tensor:
    """As an unsigned number is shifted to the right. tf2onnx has no shift of 64 bits."""
    quotient = tf.bitwise.bitwise_and(x, -(2**bits)) // 2**bits
    return tf.bitwise.bitwise_and(quotient, 2 ** (64 - bits) - 1)


def _combined(first: Tensor, second: Tensor) -> Tensor:
    """TensorFlow's FingerprintCat64. Products wrap around."""

    def mixed(x: Tensor) -> Tensor:
        return tf.bitwise.bitwise_xor(x, _shifted(x, _SHIFT))

    start = tf.bitwise.bitwise_xor(first, _MULTIPLIER)
    result = tf.bitwise.bitwise_xor(start, mixed(second * _MULTIPLIER) * _MULTIPLIER)
    return mixed(mixed(result * _MULTIPLIER) * _MULTIPLIER)


def _unsigned_remainder(x: Tensor, count: int) -> Tensor:
    high, low = _shifted(x, 32), tf.bitwise.bitwise_and(x, 2**32 - 1)
    return (high % count * (2**32 % count) + low) % count


def bucketize(node: Node, x: Tensor) -> Any:
    boundaries = tf.constant(list(node.attr["boundaries"].list.f), tf.float32)
    return [tf.reduce_sum(tf.cast(tf.cast(x, tf.float32)[..., None] >= boundaries, tf.int32), -1)]


BUILDERS: dict[str, Builder] = {
    "Bucketize": bucketize,
    "SparseCross": cross,
    "StringToHashBucketFast": hash_bucket,
}
