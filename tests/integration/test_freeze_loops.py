"""Loops in TF1's and TF2's form, cuDNN's layers, tables, and models that sample."""

import numpy as np
import pytest
import tensorflow

from harness.compat import tf
from tests.support.exports import freeze, manifest_of, nodes_of, run_export
from tests.support.small_graphs import KERNEL, X, frozen, save

RNG = np.random.default_rng(1)


def outputs(prefix, *flags, x=X):
    frozen(prefix, *flags).ok()
    return run_export(prefix.with_name("y.pb"), {"x": x})["y"]


def nested_loops(x):
    """A variable, dropout, an assertion and a branch, two loops deep."""
    inner = tf.get_variable("inner", initializer=KERNEL / 4, use_resource=True)

    def step(y, n):
        with tf.control_dependencies([tf.debugging.assert_less(n, 9)]):
            bias = tf.constant(0.5)
        y = tf.nn.dropout(tf.tanh(y @ inner + bias), rate=0.5)
        return tf.cond(tf.equal(n, 1), lambda: -y, lambda: y @ inner)

    return tf.while_loop(
        lambda n, y: n < 2, lambda n, y: (n + 1, tf.scan(step, tf.range(3), y)[-1]), (0, x)
    )[1]


@pytest.mark.parametrize("kind", ["graphdef", "onnx", "tflite"])
@pytest.mark.parametrize("version", [1, 2])
def test_nested_loops_and_branches(tmp_path, version, kind):
    expected = X @ KERNEL
    for n in [0, 1, 2] * 2:
        expected = np.tanh(expected @ KERNEL / 4 + 0.5)
        expected = -expected if n == 1 else expected @ KERNEL / 4
    found = outputs(save(tmp_path, nested_loops, version), f"--format={kind}")
    np.testing.assert_allclose(found, expected, atol=1e-5)
    compared_with = manifest_of(tmp_path / "y.pb")["compared_with"]
    assert compared_with == ("original" if version == 1 else "rewritten")


def wrong_dropout_removal():
    from harness.export.sources import dropouts

    find = dropouts.Formulas.dropouts

    def keeping_the_scale(formulas):
        return [x._replace(start=formulas.graph.nodes[x.join].input[1]) for x in find(formulas)]

    dropouts.Formulas.dropouts = keeping_the_scale


def test_a_wrong_rewrite_is_caught_even_in_a_small_output(tmp_path):
    prefix = save(tmp_path, lambda x: 1e-5 * tf.nn.dropout(x, rate=0.01))
    flags = (prefix, tmp_path / "y.pb", "--output_node_names=y")
    freeze(*flags, prepare=wrong_dropout_removal).fails("y differs by", "old.meta", status=1)
    freeze(*flags).ok()


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@pytest.mark.parametrize("kind", ["graphdef", "tflite"])
def test_a_cudnn_lstm_runs_on_a_cpu(tmp_path, kind):
    """As in TF1, the checkpoint has the matrices, and a kernel for GPUs restores the one vector."""
    weights = [*RNG.standard_normal((4, 3, 2)), *RNG.standard_normal((4, 3, 3))]
    biases = list(RNG.standard_normal((8, 3)))
    with tf.Graph().as_default(), tf.Session() as session:
        parts = [tf.Variable(np.float32(x)) for x in weights + biases]
        x = tf.placeholder(tf.float32, [None, 4], "x")
        sizes = {"num_layers": 1, "num_units": 3, "input_size": 2}
        saver = tf.train.Saver()
        session.run(tf.global_variables_initializer())
        saver.save(session, str(tmp_path / "old"))
        vector = tf.Variable(tf.zeros([84]), name="opaque_kernel")
        with tf.control_dependencies(
            [tf.get_default_graph().get_operation_by_name("save/restore_all")]
        ):
            read = [tf.identity(part) for part in parts]
        packed = tf.raw_ops.CudnnRNNCanonicalToParams(**sizes, weights=read[:8], biases=read[8:])
        zeros = tf.zeros([1, tf.shape(x)[0], 3])
        by_time = tf.transpose(tf.reshape(x, [-1, 2, 2]), [1, 0, 2])
        found = tf.raw_ops.CudnnRNN(input=by_time, input_h=zeros, input_c=zeros, params=vector)
        tf.identity(found.output[-1], "y")
        meta = saver.export_meta_graph()
        meta.saver_def.restore_op_name = tf.group(vector.assign(packed)).name
        meta.graph_def.CopyFrom(tf.get_default_graph().as_graph_def(add_shapes=True))
    (tmp_path / "old.meta").write_bytes(meta.SerializeToString())

    h = c = np.zeros((len(X), 3))
    for now in (X[:, :2], X[:, 2:]):
        i, f, new, o = (
            now @ weights[n].T + h @ weights[n + 4].T + biases[n] + biases[n + 4] for n in range(4)
        )
        c = sigmoid(f) * c + sigmoid(i) * np.tanh(new)
        h = sigmoid(o) * np.tanh(c)
    np.testing.assert_allclose(outputs(tmp_path / "old", f"--format={kind}"), h, atol=1e-5)


@pytest.mark.parametrize("kind", ["graphdef", "onnx"])
def test_a_model_that_samples_does_so_on_request(tmp_path, kind):
    def build(x):
        def step(y, _):
            return y + tf.cast(tf.random.categorical(x, 1), tf.float32)

        return tf.scan(step, tf.range(3), x * 0)[-1] + tf.random_normal(tf.shape(x))

    prefix = save(tmp_path, build)
    frozen(prefix).fails("is random", "--allow_sampling")
    logits = np.float32([[0, 0, 50, 0]] * 2000) @ np.linalg.inv(KERNEL)
    sampled = outputs(prefix, "--allow_sampling", f"--format={kind}", x=logits)
    assert len(np.unique(sampled)) > 5000
    np.testing.assert_allclose([sampled.mean(), sampled.std()], [6, 1], atol=0.06)


def test_tf2_tables_mutable_ones_and_their_files_travel_inside_the_graph(tmp_path):
    (vocabulary := tmp_path / "words.txt").write_text("zero\none\ntwo\n")
    lookup = tensorflow.lookup

    class Model(tensorflow.Module):
        def __init__(self):
            lines = lookup.TextFileInitializer(str(vocabulary), tf.string, -2, tf.int64, -1)
            self.words = lookup.StaticHashTable(lines, -1)
            self.rows = lookup.experimental.MutableHashTable(tf.int64, tf.float32, [9.0, 9.0])
            self.rows.insert(np.int64([-1, 2]), np.float32([[1, 2], [3, 4]]))

        @tensorflow.function(input_signature=[tensorflow.TensorSpec([None], tf.string, "text")])
        def serve(self, text):
            return {"rows": self.rows.lookup(self.words.lookup(text) * 3 // self.words.size())}

    tensorflow.saved_model.save(model := Model(), str(tmp_path / "saved"), model.serve)
    vocabulary.unlink()
    freeze(tmp_path / "saved", tmp_path / "model.pb").ok()
    assert not [node for node in nodes_of(tmp_path / "model.pb").values() if "Table" in node.op]
    text = np.array([b"two", b"one", b"other"], object)
    found = run_export(tmp_path / "model.pb", {"serving_default_text": text})
    assert found["rows"].tolist() == [[3, 4], [9, 9], [1, 2]]


@pytest.mark.parametrize("kind", ["graphdef", "onnx"])
def test_only_the_rows_that_are_looked_up_are_widened(tmp_path, kind):
    table = np.float32(RNG.standard_normal((20_000, 8)) * np.geomspace(1e-3, 1, 20_000)[:, None])

    def build(x):
        ids = tf.cast(tf.abs(x[:, 0]) * 1000, tf.int32) % len(table)
        return tf.gather(tf.get_variable("table", initializer=table), ids)

    found = outputs(save(tmp_path, build), "--quantize", f"--format={kind}")
    expected = table[np.int32(np.abs(X @ KERNEL)[:, 0] * 1000)]
    assert (np.abs(found - expected).max(1) <= np.abs(expected).max(1) / 250).all()
    assert (tmp_path / "y.pb").stat().st_size < 0.4 * table.nbytes
    if kind == "graphdef":
        readers = [x.op for x in nodes_of(tmp_path / "y.pb").values() if "table/int8" in x.input]
        assert readers == ["GatherV2"]


def test_inputs_with_no_batch_and_ones_that_noise_does_not_suit(tmp_path):
    with tf.Graph().as_default(), tf.Session() as session:
        edges = tf.sparse_placeholder(tf.float32, name="edges")
        nodes = tf.placeholder(tf.float32, [None, 4], "nodes")
        tf.sparse.sparse_dense_matmul(edges, nodes @ tf.Variable(KERNEL), name="product")
        session.run(tf.global_variables_initializer())
        prefix = tf.train.Saver().save(session, str(tmp_path / "old"))
    feeds = {"edges/indices": np.int64([[0, 1], [1, 4]]), "edges/values": np.float32([1, 2])}
    feeds |= {"edges/shape": np.int64([2, 5]), "nodes": X}
    np.savez(tmp_path / "graph.npz", **feeds)
    output = "product/SparseTensorDenseMatMul"
    flags = (prefix, tmp_path / "y.pb", f"--output_node_names={output}", "--nobatched")
    freeze(*flags).fails(f"the node {output}", "--validation_files")
    freeze(*flags, f"--validation_files={tmp_path / 'graph.npz'}").ok()
    found = run_export(tmp_path / "y.pb", feeds)[output]
    np.testing.assert_allclose(found, (X @ KERNEL)[[1, 4]] * [[1], [2]], atol=1e-5)


def test_batch_norm_that_was_only_ever_used_on_one_example_stays_so(tmp_path):
    def build(x):
        return tf.nn.fused_batch_norm(x[:, :, None, None], [1.0], [0.0], epsilon=1e-3)[0][..., 0, 0]

    x = X @ KERNEL
    expected = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-3)
    np.testing.assert_allclose(outputs(save(tmp_path, build, batch=1)), expected, atol=1e-5)
