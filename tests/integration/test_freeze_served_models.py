"""Taggers, a translator and a wide-and-deep model, from an old checkpoint to each format."""

import json
import shutil

import numpy as np
import onnx
import pytest

from tests.support.exports import (
    freeze,
    json_lines,
    manifest_of,
    nodes_of,
    predict_with,
    run_export,
)
from tests.support.processes import ROOT, python

pytestmark = pytest.mark.xdist_group("served_models")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    python("harness.legacy", ROOT / "tests/support/old_scripts/served_models.py", folder).ok()
    return folder


def exported(folder, path, *flags):
    """Returns what the export gives for the script's inputs, and what the script got."""
    expected, inputs = (dict(np.load(folder / f"{name}.npz")) for name in ("expected", "inputs"))
    freeze(folder, path, f"--output_node_names={','.join(expected)}", *flags).ok()
    inputs = {
        k: np.char.encode(x).astype(object) if k == "words" else np.int32(x)
        for k, x in inputs.items()
    }
    return run_export(path, inputs), expected


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *(("tagger", kind) for kind in ("graphdef", "saved_model", "onnx", "tflite")),
        *(("word_tagger", kind) for kind in ("graphdef", "onnx")),
        *(("block_cells", kind) for kind in ("onnx", "tflite")),
        *(("translator", kind) for kind in ("graphdef", "onnx")),
    ],
)
def test_a_recurrent_model_gives_what_its_script_got(models, tmp_path, name, kind):
    found, expected = exported(models / name, tmp_path / "model", f"--format={kind}")
    for key, value in expected.items():
        np.testing.assert_allclose(found[key], value, atol=1e-4, rtol=0, err_msg=key)
    if name.endswith("tagger"):
        assert manifest_of(tmp_path / "model")["compared_with"] == "original"
    if kind == "graphdef":
        ops = {node.op for node in nodes_of(tmp_path / "model").values()}
        assert not [op for op in ops if "Var" in op or "Table" in op or "Random" in op]


@pytest.mark.parametrize("kind", ["graphdef", "onnx", "tflite"])
def test_the_weights_inside_a_loop_are_quantized(models, tmp_path, kind):
    path = tmp_path / "model"
    calibration = f"--calibration_files={models / 'tagger/inputs.npz'}"
    flags = (f"--format={kind}", "--quantize", *[calibration] * (kind == "graphdef"))
    found, expected = exported(models / "tagger", path, *flags)
    np.testing.assert_allclose(found["logits"], expected["logits"], atol=0.1)
    kernel = [8 + 6, 4 * 6]
    if kind == "graphdef":
        tensors = [node.attr["value"].tensor for node in nodes_of(path).values()]
        assert [x.dtype for x in tensors if [d.size for d in x.tensor_shape.dim] == kernel] == [
            6,
            6,
        ]
    if kind == "onnx":
        bodies = [a.g for node in onnx.load(path).graph.node for a in node.attribute]
        kinds = [x.data_type for g in bodies for x in g.initializer if list(x.dims) == kernel]
        assert kinds == [onnx.TensorProto.INT8] * 2


def test_words_come_from_tables_and_a_lost_vocabulary_is_named(models, tmp_path):
    folder, path = shutil.copytree(models / "word_tagger", tmp_path / "run"), tmp_path / "model.pb"
    inputs, tags = np.load(folder / "inputs.npz"), np.load(folder / "expected.npz")["tags"]
    freeze(folder, path, "--output_node_names=tags").ok().says(f"{folder}/words.txt")
    (folder / "words.txt").unlink()
    rows = (f"{n},{' '.join(x)}\n" for x, n in zip(inputs["words"], inputs["lengths"], strict=True))
    (table := tmp_path / "rows.csv").write_text("lengths,words\n" + "".join(rows))
    assert [
        row["tags"] for row in json_lines(predict_with(path, table).ok().output)
    ] == tags.tolist()
    freeze(folder, path, "--output_node_names=tags").fails("gone/words.txt", "is missing")
    flags = ("--output_node_names=tags", "--format=tflite")
    freeze(models / "word_tagger", tmp_path / "m", *flags).fails("TFLite has no op", "the node")


@pytest.mark.parametrize("kind", ["graphdef", "saved_model", "onnx"])
def test_a_wide_and_deep_model_answers_examples(models, tmp_path, kind):
    folder, path = models / "wide_and_deep", tmp_path / "model"
    freeze(folder / "export", path, f"--format={kind}").ok()
    expected = np.load(folder / "expected.npz")["scores"]
    people = json_lines((folder / "inputs.jsonl").read_text())
    cells = [
        [json.dumps(x[k]) if len(x.get(k, ())) > 1 else str(*x.get(k, ())) for k in people[0]]
        for x in people
    ]
    (table := tmp_path / "people.tsv").write_text("\n".join(map("\t".join, [people[0], *cells])))
    sources = (folder / "inputs.jsonl", folder / "inputs.tfrecord", table, "-")
    rows = json_lines(predict_with(path, *sources, stdin=sources[0]).ok().output)
    np.testing.assert_allclose(
        [row["scores"] for row in rows], np.tile(expected, (4, 1)), atol=1e-5
    )
    assert rows[0]["classes"] == ["0", "1"]


@pytest.mark.parametrize("kind", ["graphdef", "onnx"])
def test_a_wide_and_deep_checkpoint_needs_no_serving_graph(models, tmp_path, kind):
    folder, path = models / "wide_and_deep", tmp_path / "model"
    flags = ("--output_node_names=head/predictions/probabilities", f"--format={kind}")
    freeze(folder, path, *flags).ok().says("1 dropout(s)")
    people = json_lines((folder / "inputs.jsonl").read_text())[:4]
    names = [end["name"] for end in manifest_of(path)["inputs"]]
    columns = (np.array([x[key][0] for x in people]) for key in ("age", "job", "school"))
    np.savez(tmp_path / "people.npz", **dict(zip(sorted(names), columns, strict=True)))
    predict_with(path, tmp_path / "people.npz", f"--output_file={tmp_path / 'out.npz'}").ok()
    (found,) = np.load(tmp_path / "out.npz").values()
    np.testing.assert_allclose(found, np.load(folder / "expected.npz")["scores"][:4], atol=1e-5)
