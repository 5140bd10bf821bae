"""Each op that is rewritten gives what the real one gives, on seeded inputs."""

import numpy as np
import pytest
import tensorflow
from ai_edge_litert.interpreter import Interpreter

from harness.compat import tf
from harness.export import comparison
from harness.export.graph import splicing, tables
from harness.export.graph.editable import Graph
from harness.export.plain_ops import detection, feature_columns
from tests.support.exports import run_export
from tests.support.small_graphs import KERNEL, X, run_freeze, save

SEEDS = range(4)


def rewritten(build, builders):
    """The outputs of a graph, and of its rewritten form."""
    with tf.Graph().as_default() as built:
        names = [tf.identity(x, f"out_{n}").op.name for n, x in enumerate(build())]
    graph, results = Graph(built.as_graph_def(), [], names), []
    for _ in range(2):
        with graph.running() as run:
            results.append(list(run({}).values()))
        assert splicing.expand(graph, builders) == (len(results) == 1)
    return zip(*results, strict=True)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_cross_of_ragged_and_dense_columns(seed):
    random = np.random.default_rng(seed)
    rows = [
        [random.integers(-(2**63), 2**63, random.integers(4)).tolist() for _ in range(6)]
        for _ in "ab"
    ]

    def build():
        ragged = [tensorflow.ragged.constant(x, tf.int64).to_sparse() for x in rows]
        columns = [*ragged, tf.constant(random.integers(9, size=(6, 2)))]
        crossed = tf.sparse.cross_hashed(columns, int(random.integers(1, 2**31)))
        return crossed.indices, crossed.values, crossed.dense_shape

    for real, plain in rewritten(build, feature_columns.BUILDERS):
        np.testing.assert_array_equal(plain, real)


def test_a_fingerprint_has_all_64_bits():
    words = [f"wörd {n}" * n for n in range(50)]
    found = feature_columns.fingerprint(tf.constant(words)).numpy().view(np.uint64)
    for count in (7, 1000, 2**61 - 1):
        np.testing.assert_array_equal(
            found % np.uint64(count), tf.strings.to_hash_bucket_fast(words, count)
        )


@pytest.mark.parametrize("seed", SEEDS)
def test_suppression_over_a_batch_and_its_classes(seed):
    random = np.random.default_rng(seed)
    corners = random.random((2, 40, 3 if seed % 2 else 1, 2), "f")
    boxes, scores = np.concatenate([corners, corners + 0.4], -1), random.random((2, 40, 3), "f")

    def build():
        return tf.image.combined_non_max_suppression(boxes, scores, 5, 12 + 2 * seed, 0.3, seed / 4)

    for real, plain in rewritten(
        build, {"CombinedNonMaxSuppression": detection.combined_suppression}
    ):
        np.testing.assert_array_equal(plain, real)


@pytest.mark.parametrize("is_regular", [False, True])
def test_the_last_op_of_the_object_detection_api_is_tflites(is_regular):
    random = np.random.default_rng(0)
    inputs = [
        random.standard_normal((1, 50, 4), "f"),
        random.random((1, 50, 4), "f"),
        random.random((50, 4), "f"),
    ]
    attr = {f"{side}_scale": {"f": x} for side, x in zip("yxhw", (10, 9, 5, 4), strict=True)}
    attr |= {
        "max_detections": {"i": 9},
        "max_classes_per_detection": {"i": 1},
        "num_classes": {"i": 3},
    }
    attr |= {
        "nms_iou_threshold": {"f": 0.3},
        "nms_score_threshold": {"f": 0.2},
        "use_regular_nms": {"b": is_regular},
    }
    node = tf.NodeDef(attr={key: tf.AttrValue(**value) for key, value in attr.items()})
    stated = " ".join(f'attr {{ key: "{k}" value {{ {x} }} }}' for k, x in node.attr.items())

    @tensorflow.function(experimental_implements=f'name: "TFLite_Detection_PostProcess" {stated}')
    def stand_in(codes, scores, anchors):
        return tuple(
            tf.constant(0.0, name=name) for name in ("boxes", "classes", "scores", "count")
        )

    real = tensorflow.function(lambda a, b: stand_in(a, b, tf.constant(inputs[2])))
    converter = tensorflow.lite.TFLiteConverter.from_concrete_functions(
        [real.get_concrete_function(*map(tf.constant, inputs[:2]))], tf.Module()
    )
    converter.allow_custom_ops = True
    interpreter = Interpreter(model_content=converter.convert())
    interpreter.allocate_tensors()
    (op,) = (x for x in interpreter._get_ops_details() if "PostProcess" in x["op_name"])
    for index, value in zip(op["inputs"][:2], inputs, strict=False):
        interpreter.set_tensor(index, value)
    interpreter.invoke()
    for index, plain in zip(
        op["outputs"], detection.post_process(node, *map(tf.constant, inputs)), strict=True
    ):
        np.testing.assert_allclose(plain, interpreter.get_tensor(index), atol=1e-6)


@pytest.mark.parametrize("size", [0, 1, 2, 3000])
@pytest.mark.parametrize("is_text", [False, True])
def test_a_frozen_table_answers_as_a_dictionary(size, is_text):
    numbers = np.random.default_rng(size).choice(np.arange(-5000, 5000) * 2**20, size + 50, False)
    asked = np.array([str(x).encode() for x in numbers], object) if is_text else numbers
    with tf.Graph().as_default() as built:
        table = tf.raw_ops.HashTableV2(
            key_dtype=tf.as_dtype(asked.dtype), value_dtype=tf.int64, name="table"
        )
        tf.raw_ops.LookupTableFindV2(
            table_handle=table, keys=asked, default_value=np.int64(-7), name="found"
        )
    graph = Graph(built.as_graph_def(), [], ["found"])
    tables.freeze(graph, {"table": tables.Contents(asked[:size], np.arange(size))})
    with graph.running() as run:
        assert run({})["found"].tolist() == [*range(size), *[-7] * 50]


@pytest.mark.parametrize(
    ("expected", "found", "is_same"),
    [
        ({"p": [1e-3]}, {"p": [1.003e-3]}, False),
        ({"p": [1e-3]}, {"p": [1.00001e-3]}, True),
        ({"p": [-np.inf, -3e38, 1.0]}, {"p": [-np.inf, -np.inf, 1.0]}, True),
        ({"p": [-3e38, 1.0]}, {"p": [-3e38, 2.0]}, False),
        ({"p": [np.nan]}, {"p": [np.nan]}, False),
        ({"p": [1.0], "tags": [1, 2, 3]}, {"p": [1.0], "tags": [1, 2, 4]}, True),
        ({"p": [1.0], "tags": [1, 2, 3]}, {"p": [1.0], "tags": [3, 2, 1]}, False),
        ({"ids": [2**40]}, {"ids": [2**40 + 1]}, False),
    ],
)
def test_what_counts_as_the_same_output(expected, found, is_same):
    difference = comparison.compare(lambda _: expected, lambda _: found, [{"x": [0]}])
    assert (difference.scaled <= comparison.TOLERANCE) == is_same


@pytest.mark.parametrize("axis", [-1, 0, 1, 2])
def test_an_index_of_minus_one_is_no_class_in_onnx_on_any_axis(tmp_path, axis):
    prefix = save(
        tmp_path, lambda x: tf.one_hot(tf.cast(x > 0, tf.int32) * 3 - 1, 5, axis=axis), batch=len(X)
    )
    path, expected = tmp_path / "y.onnx", tf.one_hot((X @ KERNEL > 0) * 3 - 1, 5, axis=axis).numpy()
    run_freeze(
        f"--checkpoint={prefix}", f"--output_file={path}", "--output_node_names=y", "--nobatched"
    )
    assert 0 < expected.sum() < X.size
    np.testing.assert_array_equal(run_export(path, {"x": X})["y"], expected)


def test_a_kernel_that_would_overflow_float16_stays_float32_in_onnx(tmp_path):
    large = np.full([4, 1024], 1e5, np.float32)
    prefix = save(tmp_path, lambda x: tf.tanh(x) @ tf.get_variable("large", initializer=large))
    path = tmp_path / "y.onnx"
    run_freeze(
        f"--checkpoint={prefix}",
        f"--output_file={path}",
        "--output_node_names=y",
        "--float16_weights",
    )
    np.testing.assert_allclose(run_export(path, {"x": X})["y"], np.tanh(X @ KERNEL) @ large, atol=1)
