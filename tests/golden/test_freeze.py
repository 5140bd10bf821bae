"""Exports against those of NVIDIA's exporter, and old checkpoints with a .meta file."""

import csv
import json

import numpy as np
import pytest

from harness.compat import tf
from harness.export.graph import editable as graphs
from tests.conftest import SHARED
from tests.support import formula
from tests.support.exports import freeze, manifest_of, nodes_of, run_export
from tests.support.jobs import write_checkpoint
from tests.support.processes import Forked

LISTED = json.loads((SHARED / "golden/resnet/export.json").read_text()) if SHARED.is_dir() else []
# Where two commits were given one command, the later entry is that of the one that worked.
RUNS = list({(run["flags"], run["checkpoint"]): run for run in LISTED}.values()) or [None]
NHWC = ("--input_format=NHWC", "--compute_format=NHWC")


@pytest.fixture(scope="module")
def golden(shared):
    return shared / "golden/resnet"


@pytest.fixture(scope="module")
def checkpoint(golden, tmp_path_factory):
    directory = tmp_path_factory.mktemp("old")

    def make(name):
        if not (directory / f"{name}.index").exists():
            write_checkpoint(directory / name, formula.checkpoint(golden / name))
        return directory / name

    return make


@pytest.mark.parametrize("run", RUNS, ids=lambda run: run and f"{run['commit']} {run['flags']}")
def test_every_run_of_the_old_exporter_works(golden, checkpoint, tmp_path, run):
    flags, path = run["flags"].split(), tmp_path / "model.pb"
    arch = "resnext101-32x4d" if "resnext" in run["flags"] else "resnet50"
    source = arch if run["checkpoint"] == "float" else "quantized"
    freeze(checkpoint(source), path, *flags).ok()
    nodes, content = nodes_of(path), manifest_of(path)
    for side in ("inputs", "outputs") if "error" not in run else ():
        found = [{**end, "op": nodes[end["name"]].op} for end in content[side]]
        assert [{key: end[key] for key in run[side][0]} for end in found] == run[side]
    assert not [node for node in nodes.values() if "BatchNorm" in node.op or "Var" in node.op[:4]]

    images = formula.images(2)
    images = images if "--input_format=NHWC" in flags else images.transpose(0, 3, 1, 2)
    (scores,) = run_export(path, {"input": images}).values()
    expected = np.load(golden / source / "logits.npz")["softmax"]
    if "--quantize" in flags:
        assert path.stat().st_size < 4 * 25_559_081 / 3.8
        # A logit may be 0.1 away, and so a probability twice that share.
        np.testing.assert_allclose(scores.reshape(2, -1), expected, rtol=0.22)
    else:
        np.testing.assert_allclose(scores.reshape(2, -1), expected, atol=1e-4, rtol=1e-3)


def test_the_quantized_graph(golden, checkpoint, tmp_path):
    freeze(checkpoint("quantized"), tmp_path / "model.pb", "--quantize", *NHWC).ok()
    nodes, op = nodes_of(tmp_path / "model.pb"), "FakeQuantWithMinMaxVars"
    found = [
        [name.removesuffix(f"/{op}"), str(int(node.attr["narrow_range"].b)), *source]
        for name, node in sorted(nodes.items())
        if node.op == op
        for source in [(nodes[node.input[0]].op, node.input[0])]
    ]
    with (golden / "quantized/quantizers.tsv").open() as file:
        _, *expected = csv.reader(file, delimiter="\t")
    # The classifier's kernel is stored in 8 bits here, so it is a product and no plain read.
    expected[-1][2:] = ["Mul", "resnet50/output/dense/kernel"]
    assert sorted(found) == sorted(expected)

    stated = dict(np.load(golden / "quantized/logits.npz"))
    means = {key: f"{key[5:]}/{op}" for key in stated if key.startswith("mean/")}
    logits = f"resnet50/output/dense/act_quant/{op}"
    with tf.Graph().as_default(), graphs.session() as session:
        tf.import_graph_def(tf.GraphDef(node=nodes.values()), name="")
        results = graphs.run(session, {"input": formula.images(2)}, [logits, *means.values()])
    np.testing.assert_allclose(results[logits], stated["logits"], atol=0.1, rtol=0)
    for key, name in means.items():
        np.testing.assert_allclose(results[name].mean((1, 2)), stated[key], atol=2e-3, rtol=0)


def test_the_variables_of_quantization_aware_training(golden, resnet):
    resnet.run("--arch=resnet50", "--quantize", "--symmetric", "--num_iter=1", "--image_size=32")
    reader = tf.train.NewCheckpointReader(str(resnet.out / "model.ckpt-1"))
    assert reader.get_variable_to_shape_map() == formula.shapes(golden / "quantized")


@pytest.mark.parametrize("name", ["cnn", "estimator", "estimator_bn"])
def test_a_strangers_checkpoint(golden, tmp_path, name):
    directory, path = golden / "legacy" / name, tmp_path / "model.pb"
    source = json.loads((directory / "nodes.json").read_text())["input"].removesuffix(":0")
    listed = Forked("harness.freeze", f"--checkpoint={directory}", "--list_nodes").result().ok()
    flags = [f"--input_node_names={source}", "--output_node_names=logits,probabilities"]
    listed.says(f"Try {' '.join(flags)}")
    freeze(directory, path, *flags).ok()
    expected = np.load(directory / "expected.npz")
    for key, value in run_export(path, {source: expected["input"]}).items():
        np.testing.assert_allclose(value, expected[key], atol=1e-5, rtol=0)
    nodes = nodes_of(path).values()
    plain = {"Placeholder", "Const", "Identity", "Reshape", "Shape", "StridedSlice", "Pack"}
    plain |= {"Conv2D", "BiasAdd", "Relu", "MaxPool", "MatMul", "Softmax"}
    assert {node.op for node in nodes} <= plain and not any(node.device for node in nodes)
