"""A graph edit that speeds up `tf.summary.histogram` of an embedding's gradient.

TensorFlow searches the histogram's buckets for each value of the dense gradient, which can take
half the time of a training step. Nearly all the values are in rows of zeros, so this edit only
counts those. The summary stays the same.
"""

from collections.abc import Callable, Iterable
from typing import Any

from harness.compat import Tensor, reroute, tf
from harness.graph_edits.rule import Rule

# The op through which an `IndexedSlices` becomes a tensor.
_DENSIFIES = "UnsortedSegmentSum"
_SUMMARY, _VALUE = {"value": tf.string}, {"tag": tf.string, "histo": tf.string}
_HISTOGRAM = dict.fromkeys(
    ("min", "max", "num", "sum", "sum_squares", "bucket_limit", "bucket"), tf.float64
)

Fields = dict[str, Tensor]


class SparseHistograms(Rule):
    """A graph edit that speeds up each `tf.summary.histogram` of an `IndexedSlices`.

    Only the nonzero rows of the dense tensor go through the histogram op. The other rows' zeros are
    counted and added to the result, so the summary stays the same.
    """

    def select(self, graph: Any) -> Iterable[Any]:
        for op in graph.get_operations():
            is_sparse = op.type == "HistogramSummary" and op.inputs[1].op.type == _DENSIFIES
            if is_sparse and graph.is_fetchable(op):
                yield op

    def edit(self, op: Any) -> None:
        tag, values = op.inputs
        with (
            op.graph.as_default() as graph,
            graph.name_scope(f"{op.name}/"),
            tf.device(op.device),
            tf.control_dependencies(op.control_inputs),
        ):
            is_used = tf.reduce_any(tf.not_equal(values, 0), tf.range(1, tf.rank(values)))
            rest = tf.reshape(tf.gather(values, tf.where_v2(is_used)[:, 0]), [-1])
            zeros = tf.size(values, out_type=tf.int64) - tf.size(rest, out_type=tf.int64)
            # One zero stands for all, so that their bucket is listed.
            shown = tf.minimum(zeros, 1)
            summary = tf.raw_ops.HistogramSummary(tag=tag, values=tf.pad(rest, [[0, shown]]))
            reroute(op.outputs[0], _with_zeros(summary, tf.cast(zeros - shown, tf.float64)))


def _with_zeros(summary: Tensor, count: Tensor) -> Tensor:
    """Returns the histogram `summary` as it would be had its data held `count` more zeros.

    Both it and the result are string tensors with a serialized `Summary` proto. Unless `count` is
    0, the histogram must already list the bucket that holds zero.
    """

    def in_histogram(old: Fields) -> Fields:
        place = tf.reduce_sum(tf.cast(old["bucket_limit"] <= 0, tf.int32))
        added = count * tf.one_hot(place, tf.size(old["bucket"]), dtype=tf.float64)
        return {"num": old["num"] + count, "bucket": old["bucket"] + added}

    def in_value(old: Fields) -> Fields:
        return {"histo": _edited(old["histo"], "HistogramProto", _HISTOGRAM, in_histogram)}

    def in_summary(old: Fields) -> Fields:
        return {"value": _edited(old["value"], "Summary.Value", _VALUE, in_value)}

    return tf.reshape(_edited(summary, "Summary", _SUMMARY, in_summary), [])


def _edited(
    message: Tensor, kind: str, types: dict[str, Any], change: Callable[[Fields], Fields]
) -> Tensor:
    """Returns a string tensor with the serialized proto `message`, with some fields replaced.

    It uses ops and not Python, since the session may run in another process.

    Args:
        message: A string tensor that holds one serialized proto.
        kind: The proto's type in the `tensorflow` package, such as "Summary".
        types: The dtype of each field to keep, by name. Other fields are dropped.
        change: Takes the decoded fields by name, and returns those that get new values.
    """
    names, kind = list(types), f"tensorflow.{kind}"
    sizes, values = tf.io.decode_proto(tf.reshape(message, [1]), kind, names, list(types.values()))
    fields = dict(zip(names, values, strict=True))
    changed = list((fields | change(fields)).values())
    return tf.io.encode_proto(sizes, changed, names, kind)[:, None]
