"""Quantization during and after training, in every format, and `harness.predict`."""

import numpy as np
import pytest

from tests.support import reference_resnet
from tests.support.exports import (
    freeze,
    json_lines,
    manifest_of,
    nodes_of,
    predict_with,
    run_export,
)
from tests.support.image_jobs import encode, make_images
from tests.support.jobs import write_checkpoint
from tests.support.processes import Forked

OUTPUT = "resnet20/output/softmax"
PIXELS = make_images(6, seed=4, shape=(8, 8, 3))[0]
IMAGES = np.float32((PIXELS - [123.68, 116.28, 103.53]) / [58.395, 57.120, 57.385])
BATCH = {"input": IMAGES.transpose(0, 3, 1, 2).copy()}


def predict(path, *arguments):
    return Forked("harness.predict", f"--model={path}", *arguments).result()


@pytest.mark.parametrize("kind", ["graphdef", "saved_model", "onnx", "tflite"])
def test_every_mode_in_every_format(trained_resnet, kind):
    job = trained_resnet
    logits = reference_resnet.logits(job.out.tensors(), "resnet20", IMAGES)
    expected = reference_resnet.softmax(logits)
    sizes = {}
    for mode, flags, share, tolerance in [
        ("float32", [], 1, 1e-4),
        ("float16_weights", ["--float16_weights"], 0.55, 5e-3),
        ("int8_weights", ["--quantize"], 0.33, 0.1),
        ("int8_calibrated", ["--quantize", f"--calibration_files={job.data}"], 0.33, 0.15),
    ]:
        path = job.root / mode
        result = freeze(job.out, path, f"--format={kind}", *flags).ok()
        assert ("reduces the file size" in result.output) == bool(flags)
        content = manifest_of(path)
        sizes[mode] = content["size_bytes"]
        assert content["mode"] == mode and sizes[mode] <= share * sizes["float32"]
        error = np.linalg.norm(run_export(path, BATCH)[OUTPUT] - expected)
        assert error < tolerance * np.linalg.norm(expected)
    assert (content["error"]["measured_on"], content["error"]["examples"]) == ("held-out", 8)

    (job.root / "a photo.png").write_bytes(encode(PIXELS[0], "PNG"))
    (job.root / "labels.txt").write_text("".join(f"class {n}\r\n" for n in range(10)))
    flags = (job.root / "a photo.png", "--top=1", f"--labels_file={job.root / 'labels.txt'}")
    line = f"a photo.png\tclass {expected[0].argmax()} {expected[0].max():.4f}"
    predict(job.root / "float32", *flags).ok().says(line[:-1])


def test_the_class_names_beside_the_data_reach_the_export(resnet):
    (resnet.data / "labels.txt").write_text("".join(f"kind {n}\n" for n in range(10)))
    resnet.run("--num_iter=1")
    freeze(resnet.out, path := resnet.root / "model.pb").ok()
    (photo := resnet.root / "a photo.png").write_bytes(encode(PIXELS[0], "PNG"))
    (listing := resnet.root / "names").write_text(f"{photo}\r\n")
    predict_with(path, "-", "--output_file", resnet.root / "out.jsonl", stdin=listing).ok()
    (row,) = json_lines((resnet.root / "out.jsonl").read_text())
    best = run_export(path, BATCH)[OUTPUT][0].argmax()
    assert (row["file"], row["top_classes"][0]) == (str(photo), f"kind {best}")


def test_int8_onnx_is_what_tensorrt_expects(trained_resnet):
    import onnx

    job, path = trained_resnet, trained_resnet.root / "model.onnx"
    freeze(job.out, path, "--format=onnx", "--quantize", f"--calibration_files={job.data}").ok()
    graph = onnx.load(path).graph
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    makers = {node.output[0]: node for node in graph.node}
    convolutions = [node for node in graph.node if node.op_type == "Conv"]
    assert len(convolutions) == 21
    for node in convolutions:
        activations, weights = (makers[name] for name in node.input[:2])
        assert activations.op_type == weights.op_type == "DequantizeLinear"
        assert makers[activations.input[0]].op_type == "QuantizeLinear"
        assert constants[weights.input[1]].shape == constants[weights.input[0]].shape[:1]
        for zero_point in (constants[side.input[2]] for side in (activations, weights)):
            assert zero_point.dtype == np.int8 and not zero_point.any()


def test_onnx_without_symmetry_has_zero_points(trained_resnet):
    import onnx

    job, path = trained_resnet, trained_resnet.root / "model.onnx"
    flags = ("--format=onnx", "--quantize", "--nosymmetric", f"--calibration_files={job.data}")
    freeze(job.out, path, *flags).ok().says("file size", "speeds up")
    graph = onnx.load(path).graph
    types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    found = {types[node.input[2]] for node in graph.node if node.op_type == "QuantizeLinear"}
    assert found == {onnx.TensorProto.UINT8} and manifest_of(path)["error"]["relative"] < 0.1


def test_the_error_limit_holds_on_real_examples_only(trained_resnet):
    job, path = trained_resnet, trained_resnet.root / "model.pb"
    freeze(job.out, path, "--quantize", "--max_error=1e-6").ok().says("synthetic examples")
    before = path.read_bytes(), manifest_of(path)
    held_out = f"--validation_files={job.data}"
    freeze(job.out, path, "--float16_weights", "--max_error=1e-9", held_out).fails(
        "21 held-out examples", "--max_error=1e-09", status=1
    )
    assert (path.read_bytes(), manifest_of(path)) == before
    path.write_bytes(before[0][:-1])
    predict(path, "photo.jpg").fails("is damaged")


@pytest.mark.parametrize("kind", ["graphdef", "onnx", "tflite"])
def test_bert_is_quantized_and_fills_gaps(trained, kind):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijklmnopqrs"]
    (trained.root / "vocab.txt").write_text("\n".join(words))
    path, calibration = trained.root / "model", f"--calibration_files={trained.data}"
    freeze(trained.out, path, f"--format={kind}", "--quantize", calibration).ok()
    assert 0 < manifest_of(path)["error"]["relative"] < 0.1
    freeze(trained.out, path, f"--format={kind}").ok()
    ids = np.int32([[2, 5, 4, 6, 3] + [0] * 11])
    inputs = {"input_ids": ids, "input_mask": np.sign(ids), "segment_ids": 0 * ids}
    best = words[run_export(path, inputs)["masked_lm_logits"][0, 2].argmax()]
    vocabulary = f"--vocab_file={trained.root / 'vocab.txt'}"
    predict(path, vocabulary, "A [MASK] b").ok().says(f"A [MASK] b\t{best} 0.")
    predict(path, vocabulary, "a " * 15).fails("has 17 tokens")


@pytest.mark.parametrize("flags", [[], ["--symmetric", "--use_qdq"]], ids=["fake", "qdq"])
def test_quantization_aware_training_from_a_float_checkpoint(trained_resnet, flags):
    job, out, path = trained_resnet, trained_resnet.output("int8"), trained_resnet.root / "model"
    job.attempt("--quantize", "--num_iter=13").fails("is a float checkpoint")
    start = (f"--finetune_checkpoint={job.out}", "--num_iter=4", "--quantize", *flags)
    job.run(*start, "--mode=train_and_evaluate", out="int8").says("TRAINING ENABLED : True")
    quantized, tensors = out.results()["loss"], out.tensors()
    assert tensors["resnet20/output/dense/act_quant/min"] < 0
    job.run("--mode=evaluate", "--iter_unit=epoch", "--noquantize", out="int8")
    assert abs(out.results()["loss"] - quantized) > 1e-5

    freeze(out, path).ok().says("int8_trained")
    op = "QuantizeAndDequantizeV3" if flags else "FakeQuantWithMinMaxVars"
    assert sum(node.op == op for node in nodes_of(path).values()) == 22 + 31
    expected = run_export(path, BATCH)[OUTPUT]
    for kind in ("onnx", "tflite"):
        freeze(out, path, f"--format={kind}").ok()
        error = np.linalg.norm(run_export(path, BATCH)[OUTPUT] - expected)
        assert error < 0.1 * np.linalg.norm(expected) and path.stat().st_size < 400_000

    scope = "resnet20/output/dense/act_quant"
    untrained = {f"{scope}/min": 0, f"{scope}/max": 6, f"{scope}/{scope}/max/local_step": 0}
    write_checkpoint(
        job.root / "old", {**tensors, **{k: np.float32(x) for k, x in untrained.items()}}
    )
    freeze(job.root / "old", path, "--quantize", *flags).ok().says("logits was never trained")
    assert f"{scope}/{op}" not in nodes_of(path)


@pytest.mark.ranks
def test_quantization_aware_training_resumes_exactly_on_two_ranks(resnet):
    flags = ("--quantize", "--quant_delay=2", "--num_iter=5")
    resnet.observe(
        {"flags": resnet.flags(*flags, out="straight")},
        {"flags": resnet.flags(*flags), "stop_after": 3},
        {"flags": resnet.flags(*flags)},
        ranks=2,
    )
    assert resnet.out.bits() == resnet.output("straight").bits()
    assert resnet.out.tensors()["fake_quantization_step"] == 5
