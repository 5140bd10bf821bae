"""No convolution takes oneDNN's reference kernel, and the way around it changes no result."""

import random
import re

import numpy as np
import pytest
from PIL import Image

from harness.compat import tf
from harness.graph_edits import onednn, rules
from harness.host import hardware, process
from tests.support.detection_jobs import MaskRcnnJob, SsdJob
from tests.support.exports import nodes_of
from tests.support.image_jobs import ConvnetJob, ResNetJob
from tests.support.processes import python

pytestmark = pytest.mark.skipif(not process.uses_onednn(), reason="oneDNN is off")
ONES = ("--eval_batch_size=1", "--num_train_steps=2")
JOBS = {
    "resnet": (ResNetJob, "--mode=train_and_evaluate", "--batch_size=1", "--num_iter=2"),
    "convnet": (ConvnetJob, "--batch-size=1", "--num_train_steps=2"),
    "ssd": (
        SsdJob,
        "+train_config batch_size: 1",
        "+eval_config batch_size: 1",
        "--notrain_only",
        ONES[1],
    ),
    "mask_rcnn": (MaskRcnnJob, "--train_batch_size=1", "--eval_after_training", *ONES),
}


def reference_kernels(result):
    kernels = re.findall(r"exec,cpu,(\w+),([^,]+),", result.ok().output)
    assert any(kind == "convolution" for kind, _ in kernels)
    return {(kind, name) for kind, name in kernels if name.startswith("ref")}


@pytest.mark.parametrize(("name", "isa"), [("resnet", "AVX2"), ("convnet", "ALL")])
def test_no_program_takes_a_reference_kernel(tmp_path, name, isa):
    kind, *flags = JOBS[name]
    job, model = kind(tmp_path), tmp_path / "model.pb"
    env = {"ONEDNN_MAX_CPU_ISA": isa, "ONEDNN_VERBOSE": "1"}
    assert not reference_kernels(python(f"harness.{job.program}", *job.flags(*flags), env=env))
    assert not any(b"workaround" in path.read_bytes() for path in job.out.path.glob("*.meta"))
    freezing = (f"--checkpoint={job.out}", f"--output_file={model}", "--quantize", "--max_error=9")
    assert not reference_kernels(python("harness.freeze", *freezing, env=env))
    assert not any("workaround" in name or x.op == "Conv3D" for name, x in nodes_of(model).items())
    Image.new("RGB", (20, 20)).save(photo := tmp_path / "photo.png")
    assert not reference_kernels(python("harness.predict", f"--model={model}", photo, env=env))


@pytest.mark.parametrize(("batch", "state"), [(1, "off"), (4, "on")])
def test_a_tiny_step_goes_without_onednn(convnet, monkeypatch, batch, state):
    monkeypatch.delenv("TF_ENABLE_ONEDNN_OPTS")
    flags = convnet.flags(f"--batch-size={batch}", "--num_train_steps=2")
    python("harness.convnet", *flags).ok().says(f"oneDNN {state}")


@pytest.mark.parametrize("seed", range(30))
def test_a_workaround_gives_the_same_values(monkeypatch, seed):
    monkeypatch.setattr(hardware, "has_avx512", lambda: False)
    rng, choose = np.random.default_rng(seed), random.Random(seed).choice
    size, stride, layout = choose([1, 2, 3, 5]), choose([1, 2]), choose(["NHWC", "NCHW"])
    sides = dict(
        zip("NHWC", (choose([1, 2]), choose([1, 2, 6]), choose([1, 3, 7]), 3), strict=True)
    )
    padding = choose(["SAME", "VALID"]) if min(sides["H"], sides["W"]) >= size else "SAME"
    values = [rng.standard_normal(x) for x in ([sides[x] for x in layout], (size, size, 3, 4))]
    results = []
    for has_workarounds in (False, True):
        with tf.Graph().as_default() as graph, tf.Session() as session:
            image = tf.placeholder(tf.float32, [None, *values[0].shape[1:]])
            kernel = tf.placeholder(tf.float32, values[1].shape)
            y = tf.nn.conv2d(image, kernel, stride, padding, data_format=layout)
            wanted = list(map(tf.identity, [y, *tf.gradients(tf.square(y), [image, kernel])]))
            built = graph.as_graph_def()
            if has_workarounds:
                rules.work_around_onednn(graph)
                assert wanted[0].op.inputs[0] is not y
                assert onednn.remove_workarounds(graph.as_graph_def()) == built
            results.append(session.run(wanted, dict(zip((image, kernel), values, strict=True))))
    for plain, replaced in zip(*results, strict=True):
        np.testing.assert_allclose(replaced, plain, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("cap", "has"), [("AVX2", False), ("avx2_vnni_2", False), ("ALL", True)])
def test_onednns_cap_counts_as_the_processors_limit(monkeypatch, cap, has):
    monkeypatch.setattr(hardware, "_has_any", lambda *features: True)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", cap)
    assert (hardware.has_avx512(), hardware.has_bfloat16()) == (has, has)


@pytest.mark.parametrize(("width", "replaced"), [(32, True), (3, False)])
def test_both_gradients_of_a_text_models_convolution_are_replaced(width, replaced):
    with tf.Graph().as_default():
        words, kernel = tf.placeholder(tf.float32, [None, 20, 32, 1]), tf.ones([3, width, 1, 8])
        gradients = tf.gradients(tf.nn.conv2d(words, kernel, 1, "VALID"), [words, kernel])
    selected = list(onednn.OneDnnWorkarounds().select(words.graph))
    assert [x.op in selected for x in gradients] == [replaced] * 2
