"""A faster `tf.summary.histogram` of an embedding's gradient, with the same result.

TensorFlow searches its buckets for each value, which can take half a step. Nearly all are in
rows of zeros, and those are only counted here.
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
    """Speeds up each `tf.summary.histogram` of an `IndexedSlices`, by only counting its zeros."""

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
    """Returns a serialized histogram summary with `count` more zeros in it."""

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
    """Returns a serialized proto of type `kind`, with the fields that `change` returns replaced.

    It uses ops and not Python, since the session may run in another process.
    """
    names, kind = list(types), f"tensorflow.{kind}"
    sizes, values = tf.io.decode_proto(tf.reshape(message, [1]), kind, names, list(types.values()))
    fields = dict(zip(names, values, strict=True))
    changed = list((fields | change(fields)).values())
    return tf.io.encode_proto(sizes, changed, names, kind)[:, None]
