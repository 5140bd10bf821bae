"""`harness.freeze`."""

import json
import shutil

import numpy as np
import pytest

from tests.support import reference
from tests.support.exports import freeze, manifest_of, nodes_of, predict_with, run_export
from tests.support.jobs import LENGTH, only_weights, write_checkpoint
from tests.support.processes import Forked

INPUTS = ("input_ids", "input_mask", "segment_ids")


def test_the_graph_is_plain_and_computes_what_numpy_does(trained):
    path = trained.root / "new folder/model.pb"
    freeze(trained.out, path).ok().says("model.ckpt-12", "pooled_output", "Largest difference")
    nodes = nodes_of(path).values()
    shapes = {
        n.name: [d.size for d in n.attr["shape"].shape.dim] for n in nodes if n.op == "Placeholder"
    }
    assert shapes == {name: [-1, LENGTH] for name in INPUTS}
    forbidden = ("Var", "Assign", "Random", "Iterator", "Horovod", "Call", "IdentityN")
    assert not [node.op for node in nodes if any(word in node.op for word in forbidden)]

    weights = reference.single(only_weights(trained.out.tensors()))
    for size in (1, 7):
        batch = reference.as_batch(trained.examples[:size])
        expected = reference.forward(weights, batch)
        found = run_export(path, {name: batch[name] for name in INPUTS})
        for name, value in expected.items():
            np.testing.assert_allclose(found[name], value[0], atol=1e-5, err_msg=name)


def test_an_old_checkpoint_needs_only_what_shapes_cannot_tell(trained):
    copy, path = trained.root / "copy", trained.root / "model.pb"
    copy.mkdir()
    encoder = {k: x for k, x in only_weights(trained.out.tensors()).items() if k[:4] == "bert"}
    write_checkpoint(copy / "bert_model.ckpt", encoder)
    freeze(copy, path).fails("is a BERT", "--bert_config_file")
    freeze(copy, path, f"--bert_config_file={trained.config}").ok().says("only its encoder")
    shutil.copy(trained.config, copy / "bert_config.json")
    freeze(copy, path, "--max_seq_length=5", "--batch_size=2").ok().says("float32 [2, 5, 8]")
    write_checkpoint(trained.root / "other", {"dense/kernel": np.ones(3, "f")})
    freeze(trained.root / "other", path).fails("which model", "--list_nodes")


@pytest.mark.parametrize("description", ["model.ckpt-8.json", "manifest.json"])
def test_a_copied_checkpoint_needs_one_description(trained, description):
    copy = trained.root / "copy"
    copy.mkdir()
    for name in (trained.out.data_file(8).name, "model.ckpt-8.index", description):
        shutil.copy(trained.out / name, copy)
    freeze(copy / "model.ckpt-8", copy / "model.pb").ok()


def misread_weights():
    from harness.export.graph.editable import Graph

    complete = Graph._complete

    def spoiled(self, node):
        if node.name == "cls/seq_relationship/output_bias":
            self.values[node.name] = self.values[node.name] + 1
        return complete(self, node)

    write = Graph.write

    def write_spoiled(self, *arguments):
        Graph._complete = spoiled
        write(self, *arguments)

    Graph.write = write_spoiled


def test_a_graph_that_fails_its_check_never_appears(trained):
    path = trained.root / "export/model.pb"
    path.parent.mkdir()
    path.write_text("earlier")
    freeze(trained.out, path, prepare=misread_weights).fails(
        "differs by", "restored from the checkpoint", str(trained.out), status=1
    )
    assert [(found, found.read_text()) for found in path.parent.iterdir()] == [(path, "earlier")]


def test_bad_arguments(trained):
    freeze(trained.data, trained.root / "m.pb").fails("--checkpoint", "holds no checkpoint")
    freeze(trained.out, trained.root).fails("--output_file", "directory")
    freeze(trained.out, trained.out.data_file()).fails("--output_file", "named like a checkpoint")
    freeze(trained.out, trained.root, "--format=saved_model").fails(
        "--output_file", "not an earlier export"
    )
    freeze(trained.out, trained.out / "manifest").fails("would replace", "manifest.json")
    path = trained.root / "m.pb"
    freeze(trained.out, path, "--quantize", "--float16_weights").fails(
        "--float16_weights", "exclude each other"
    )
    freeze(trained.out, path, "--calibration_files=x").fails(
        "--calibration_files", "no effect", "--quantize"
    )
    freeze(trained.out, path, "--quantize", "--calibration_files=x").fails("no data files match x")


def test_the_manifest_describes_the_export(trained):
    path = trained.root / "model.pbtxt"
    freeze(trained.out, path).ok()
    content = manifest_of(path)
    assert path.read_text().startswith("node {") and content["size_bytes"] == path.stat().st_size
    assert (content["version"], content["format"], content["mode"]) == (1, "graphdef", "float32")
    assert content["inputs"][0] == {
        "name": "input_ids",
        "key": "input_ids",
        "dtype": "int32",
        "shape": [None, LENGTH],
    }
    assert content["outputs"][2]["shape"] == [None, LENGTH, 24]
    assert content["error"]["largest"] < 1e-5 and content["error"]["measured_on"] == "synthetic"
    assert content["latency_ms"] > 0 and "[CLS]" in content["preprocessing"]["tokens"]


def small_limits():
    from harness.export.formats import base, graphdef

    base.MAX_FILE_BYTES, graphdef._MAX_IMPORTED_BYTES = 400_000, 0


def test_the_size_limit_is_foreseen_and_both_ways_out_work(trained_resnet):
    out, path = trained_resnet.out, trained_resnet.root / "model"
    freeze(out, path, prepare=small_limits).fails("at most 2 GB", "--format=saved_model")
    assert not path.exists()
    freeze(out, path, "--quantize", prepare=small_limits).ok()
    freeze(out, path, "--format=saved_model", prepare=small_limits).ok()
    assert (path / "saved_model.pb").stat().st_size < 400_000


def test_random_weights_must_be_asked_for(tmp_path):
    flags = ("--model_name=resnet20", "--num_classes=3", "--image_size=12")
    freeze("", tmp_path / "model.pb", *flags).fails("--checkpoint is required", "--random_weights")
    freeze("run", tmp_path / "model.pb", "--random_weights").fails(
        "--random_weights", "exclude each other"
    )
    assert not any(tmp_path.iterdir())
    result = freeze("", tmp_path / "model.pb", "--random_weights", *flags).ok()
    result.says("WEIGHTS ARE RANDOM", "[None, 3, 12, 12]", "resnet20/output/softmax")
    assert manifest_of(tmp_path / "model.pb")["source"] is None


def test_an_earlier_exports_vocabulary_is_not_used_for_a_later_one(trained):
    model = trained.root / "model.pb"
    (trained.root / "model.pb.vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nstale\n")
    Forked("harness.freeze", f"--checkpoint={trained.out}", f"--output_file={model}").result().ok()
    Forked("harness.predict", f"--model={model}", "stale [MASK]").result().fails("--vocab_file")


def test_the_output_files_name_picks_the_format(trained):
    onnx = pytest.importorskip("onnx")
    path = trained.root / "model.onnx"
    freeze(trained.out, path, "--format=graphdef").fails("ends in .onnx", "--format=graphdef")
    freeze(trained.out, path, "--runtime=litert").fails("ends in .onnx", "--runtime=litert")
    freeze(trained.out, path).ok()
    onnx.checker.check_model(str(path))


def test_an_export_whose_manifest_lists_no_files_keeps_them_when_quantized(trained_classifier):
    old, new = (trained_classifier.root / name for name in ("old.pb", "new.pb"))
    freeze(trained_classifier.out, old).ok()
    first_releases = {key: x for key, x in manifest_of(old).items() if key != "assets"}
    old.with_name("old.pb.json").write_text(json.dumps(first_releases))
    freeze(old, new, "--quantize").ok()
    predict_with(new, "a good film").ok().says("a good film\tpraise")
