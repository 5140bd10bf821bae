"""Quantization during and after training, in every format, and `harness.predict`."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.compat import tf
from harness.export import graph as graphs
from harness.export import weight_codes
from harness.nn.compute import Compute
from harness.nn.convolution import BatchNorm, ConvLayers
from harness.nn.quantization import Quantizers, QuantizerSettings
from tests.support import reference_resnet
from tests.support.exports import freeze, manifest_of, nodes_of, run_export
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
        assert ("This buys size" in result.output) == bool(flags)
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
    freeze(job.out, path, *flags).ok().says("size and speed")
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


def decoded(stored):
    return (np.float32(stored.codes) - np.float32(stored.zero_point)) * stored.scale


@given(st.integers(0, 2**32 - 1), st.integers(0, 2), st.floats(1e-6, 1e6))
def test_int8_weights_are_within_half_a_step(seed, axis, size):
    rng = np.random.default_rng(seed)
    weights = np.float32(rng.standard_normal((3, 4, 5)) * size * rng.integers(0, 9, (3, 4, 5)))
    stored = weight_codes.per_channel(weights, axis)
    assert stored.scale.size == weights.shape[axis] and np.abs(stored.codes).max() == 127
    assert (np.abs(decoded(stored) - weights) <= 0.5001 * stored.scale).all()


@given(st.integers(0, 2**32 - 1), st.floats(-3, 0), st.floats(0.01, 3))
def test_a_trained_grid_is_stored_exactly(seed, low, high):
    values = np.random.default_rng(seed).uniform(low, high, 600).astype(np.float32)
    weights = tf.quantization.fake_quant_with_min_max_vars(values, low, high, narrow_range=True)
    np.testing.assert_allclose(decoded(weight_codes.of_grid(weights.numpy())), weights, atol=1e-5)
    assert weight_codes.of_grid(values) is None


@pytest.mark.parametrize("symmetric", [False, True])
def test_ranges_follow_the_old_rules(symmetric):
    compute = Compute(seed=np.zeros(2))
    with tf.Graph().as_default(), graphs.session() as session:
        with tf.variable_scope("", use_resource=True):
            quantizers = Quantizers(compute, QuantizerSettings(symmetric, delay=1))
            x = tf.placeholder(tf.float32, [3])
            outputs = [quantizers.weights(x, "w"), quantizers.activations(x, "act_quant")]
        with tf.control_dependencies(outputs + [value for _, value in compute.with_update]):
            update = [variable.assign(value) for variable, value in compute.with_update]
        session.run(tf.global_variables_initializer())
        first, _ = session.run([outputs, update], {x: [1, 0.3001, 2]})
        second, _ = session.run([outputs, update], {x: [-1, 0.3001, 4]})
        found = session.run({v.op.name: v for v in tf.moving_average_variables()})
    assert np.array_equal(first, np.float32([[1, 0.3001, 2]] * 2))
    high = (0.999 * 2 + 4) / 1.999
    low = -high * 256 / 254 if symmetric else -1 / 1.999
    expected = {"w/min": -4 if symmetric else -1, "w/max": 4}
    assert found == pytest.approx({**expected, "act_quant/min": low, "act_quant/max": high}, 1e-3)
    step = (8 if symmetric else 5) / 254
    assert second[0][1] == pytest.approx(step * round(0.3001 / step), rel=1e-5)
    assert second[1][2] == pytest.approx(high, abs=0.02)


def test_a_folded_norm_trains_like_a_plain_one():
    rng = np.random.default_rng(0)
    x, kernel = (np.float32(rng.standard_normal(s)) for s in ((2, 5, 5, 3), (3, 3, 3, 4)))
    compute = Compute(seed=np.zeros(2))
    with tf.Graph().as_default(), graphs.session() as session:
        layers, x, kernel = ConvLayers(compute), tf.constant(x), tf.constant(kernel)
        norm = BatchNorm(layers, "norm", 4, 0.9, 1e-3)
        folded = layers.conv(x, kernel * norm.folding_factor)
        ys = [
            norm(layers.conv(x, kernel)),
            norm.after_folding(folded, lambda: layers.conv(x, kernel), "y"),
        ]
        wanted = [kernel, *tf.trainable_variables()]
        results = [[y, *tf.gradients(y**3, wanted)] for y in ys]
        for place, result in enumerate(results):
            result += [value for _, value in compute.with_update[2 * place :][:2]]
        session.run([v.assign(rng.uniform(1, 2, 4)) for v in tf.global_variables()])
        for plain, ours in zip(*session.run(results), strict=True):
            np.testing.assert_allclose(ours, plain, rtol=1e-3, atol=2e-3)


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
