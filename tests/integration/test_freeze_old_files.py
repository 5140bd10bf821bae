"""Checkpoints and graphs as old programs left them, and frozen graphs as sources."""

from pathlib import Path

import numpy as np
import pytest
from google.protobuf import text_format

from harness.compat import tf
from tests.support.exports import (
    freeze,
    json_lines,
    manifest_of,
    predict_with,
    run_export,
)
from tests.support.processes import Forked
from tests.support.small_graphs import KERNEL, X


def save(prefix, shape=(None, 4), step=None, **options):
    Path(prefix).parent.mkdir(exist_ok=True)
    with tf.Graph().as_default() as graph, tf.Session() as session:
        x = tf.placeholder(tf.float32, shape, "x")
        tf.nn.softmax(x @ tf.Variable(KERNEL, name="kernel", use_resource=False), name="y")
        session.run(tf.global_variables_initializer())
        tf.train.Saver(**options).save(session, str(prefix), step)
        return graph.as_graph_def(), tf.graph_util.convert_variables_to_constants(
            session, session.graph_def, ["y"]
        )


def assert_freezes(source, *flags):
    path = source.parent / "out/model"
    freeze(source, path, *flags).ok()
    np.testing.assert_allclose(
        run_export(path, {"x": X})["y"], tf.nn.softmax(X @ KERNEL), atol=1e-6
    )
    return path


@pytest.mark.parametrize(
    ("sharded", "step", "given"),
    [(False, None, ""), (True, None, "old"), (True, 7, ""), (True, None, "old-00000-of-00001")],
)
def test_checkpoints_of_version_1(tmp_path, sharded, step, given):
    save(
        tmp_path / "run" / ("model.ckpt" if step else "old"),
        step=step,
        sharded=sharded,
        write_version=1,
    )
    assert_freezes(tmp_path / "run" / given, "--output_node_names=y")


def test_a_prefix_that_ends_in_a_slash(tmp_path):
    (tmp_path / "weights").mkdir()
    save(f"{tmp_path}/weights/")
    assert_freezes(tmp_path / "weights", "--output_node_names=y")


def test_a_graph_under_another_name(tmp_path):
    graph_def, _ = save((folder := tmp_path / "run") / "model-2018.ckpt", step=275)
    (folder / "model-2018.ckpt-275.meta").rename(folder / "model-2018.meta")
    for given in ("", "model-2018.meta"):
        assert_freezes(folder / given, "--output_node_names=y")
    (folder / "other.meta").touch()
    freeze(folder, tmp_path / "m", "--output_node_names=y").fails("--input_graph")
    (text := tmp_path / "graph.pbtxt").write_text(
        str(tf.GraphDef(node=[x for x in graph_def.node if x.name[:4] != "save"]))
    )
    assert_freezes(folder, "--output_node_names=y", f"--input_graph={text}")


def test_the_checkpoint_file_picks_one_of_several_even_from_another_machine(tmp_path):
    for name in ("first", "second"):
        save(tmp_path / "run" / name)
    (tmp_path / "run/checkpoint").write_text('model_checkpoint_path: "/home/gone/first"\n')
    path = assert_freezes(tmp_path / "run", "--output_node_names=y")
    assert manifest_of(path)["source"].endswith("first.meta")


def test_a_placeholder_of_no_shape_takes_that_of_its_first_layer(tmp_path):
    save(tmp_path / "old", shape=None)
    path = assert_freezes(tmp_path / "old", "--output_node_names=y")
    assert manifest_of(path)["inputs"][0]["shape"] == [None, 4]


@pytest.mark.parametrize("name", ["frozen.pb", "frozen.pbtxt"])
def test_a_frozen_graph_of_an_early_tensorflow_is_converted(tmp_path, name):
    _, graph_def = save(tmp_path / "old")
    graph_def.versions.producer = 21
    graph_def.node[0].attr["shape"].shape.Clear()
    text = b"\xef\xbb\xbf" + text_format.MessageToBytes(graph_def).replace(b"\n", b"\r\n")
    (source := tmp_path / name).write_bytes(
        text if "txt" in name else graph_def.SerializeToString()
    )
    Forked("harness.freeze", f"--checkpoint={source}", "--list_nodes").result().says(
        "=x --output_node_names=y"
    )
    assert_freezes(source, "--runtime=litert")
    freeze(source, source).fails("--output_file", str(source), "replace the input")
    source.write_bytes(source.read_bytes()[:-40])
    freeze(source, tmp_path / "m").fails(f"{name} is damaged")


def test_an_export_of_ours_keeps_its_class_names_and_images_when_converted(trained_resnet):
    root, names = trained_resnet.root, [f"class {n}" for n in range(1001)]
    (root / "names.txt").write_text("\n".join(names))
    freeze(trained_resnet.out, root / "model.pb", f"--labels_file={root / 'names.txt'}").ok()
    shape = manifest_of(root / "model.pb")["inputs"][0]["shape"]
    np.save(root / "x.npy", np.random.default_rng(0).standard_normal((20, *shape[1:])))
    flags = (
        root / "model.pb",
        root / "model.onnx",
        "--quantize",
        f"--calibration_files={root / 'x.npy'}",
        "--max_error=9",
    )
    freeze(*flags, "--format=onnx").ok().says("slower than a float")
    assert "slower" not in freeze(*flags, "--runtime=onnxruntime").ok().output
    freeze(*flags, "--runtime=onnxruntime", "--format=tflite").fails(
        "--runtime=onnxruntime", "does not read", "--format=tflite"
    )
    assert manifest_of(root / "model.onnx")["model"] == manifest_of(root / "model.pb")["model"]
    printed = predict_with(root / "model.onnx", root / "x.npy", "--top=2").ok()
    assert printed.says("output/softmax [20, 10]").output.count("output/softmax [") == 1
    predict_with(root / "model.onnx", root / "x.npy", f"--output_file={root / 'y.npz'}").ok()
    scores = np.load(root / "y.npz")["resnet20/output/softmax"].reshape(20, -1)
    assert [row["top_classes"] for row in json_lines(printed.output)] == [
        [names[n] for n in np.argsort(-row, kind="stable")[:2]] for row in scores
    ]
