"""The step that TensorFlow prepares for a GPU, and the HLO that it makes of it."""

import re
import sys

import numpy as np
import pytest

from benchmarks.gpu import dump
from tests.support.detection_jobs import MaskRcnnJob, SsdJob
from tests.support.image_jobs import ConvnetJob, ResNetJob
from tests.support.jobs import NO_DROPOUT, Job, make_examples, only_weights, write_examples
from tests.support.own_jobs import ModelJob, PlainJob
from tests.support.processes import Command
from tests.support.text_jobs import ClassifierJob, SquadJob

# The time spent waiting for the batch, and the step's results.
ON_CPU = {"PyFunc", "Sub", "_Retval"}
# BERT's list of the rows that are not padding.
PACKING = {
    *("AddV2", "Any", "Cast", "Const", "Cumsum", "Equal", "ExpandDims", "FloorDiv", "Greater"),
    *("InvertPermutation", "Less", "LogicalNot", "LogicalOr", "Maximum", "Minimum", "Mul"),
    *("NotEqual", "Pad", "Reshape", "SelectV2", "Shape", "Size", "StridedSlice", "Sum"),
}
STEPS = {
    "bert": (Job, PACKING),
    "bert_accumulating": (Job, PACKING, "--num_accumulation_steps=2"),
    "classifier": (ClassifierJob, PACKING),
    "squad": (SquadJob, PACKING),
    "resnet": (ResNetJob, set()),
    "resnet_quantized": (ResNetJob, set(), "--quantize"),
    "resnet_qdq": (ResNetJob, set(), "--quantize", "--symmetric", "--use_qdq"),
    "convnet": (ConvnetJob, set()),
    "ssd": (SsdJob, set()),
    "ssd_frozen_norms": (SsdJob, set(), "+model.ssd freeze_batchnorm: true"),
    "mask_rcnn": (MaskRcnnJob, set()),
    "own_model": (ModelJob, set()),
}
TYPES = {"float16": "DT_HALF", "bfloat16": "DT_BFLOAT16"}
# tests/extended has the other combinations.
QUICK = [("bert", "bfloat16"), ("resnet_quantized", "float16"), ("mask_rcnn", "float16")]
QUICK += [("ssd_frozen_norms", "bfloat16"), ("convnet", "float16"), ("own_model", "float16")]


@pytest.mark.parametrize(("name", "precision"), QUICK)
def test_a_gpu_step_is_narrow_compiled_fed_and_deterministic(null_gpus, tmp_path, name, precision):
    from tools.null_gpu.step_graph import StepGraph

    kind, listed, *flags = STEPS[name]
    flags += ["--amp", f"--amp_dtype={precision}", "--use_xla", "--deterministic"]
    null_gpus.run_job(kind(tmp_path), *flags, options=["--dump"]).ok()
    step = StepGraph(null_gpus.directory)
    assert step.matmul_types() == {TYPES[precision]}
    assert step.matmuls_outside_xla() == []
    assert step.ops_on_cpu() <= ON_CPU | listed
    assert ["GPU" in x.device for x in step.graph.node if x.op == "IteratorGetNext"] == [True]
    assert step.values_in_cache_keys() == set()


@pytest.mark.parametrize("name", ["bert", "resnet_quantized"])
def test_without_xla_every_kernel_allows_determinism(null_gpus, tmp_path, name):
    kind, _, *flags = STEPS[name]
    null_gpus.run_job(kind(tmp_path), *flags, "--nouse_xla", "--deterministic").ok()
    null_gpus.assert_opened([0])


def test_a_users_model_says_that_it_stays_in_float32(null_gpus, tmp_path):
    result = null_gpus.run_job(ModelJob(tmp_path), "--amp", "--amp_dtype=bfloat16").ok()
    result.says("on GPU in float32 (--amp has no bfloat16")


def test_a_plain_model_fn_with_dropout_gets_float16_products(null_gpus, tmp_path):
    from tools.null_gpu.step_graph import StepGraph

    code = "tests.support.plain_code"
    flags = (f"--model={code}:with_dropout", f"--input_fn={code}:shuffled", "--amp")
    null_gpus.run_job(PlainJob(tmp_path), *flags, "--amp_dtype=float16", options=["--dump"]).ok()
    assert StepGraph(null_gpus.directory).matmul_types() == {TYPES["float16"]}


def test_a_batchs_value_in_a_cache_key_is_noticed(null_gpus, tmp_path):
    from tools.null_gpu.step_graph import StepGraph

    (script := tmp_path / "sliced.py").write_text(
        "import tensorflow.compat.v1 as tf\n"
        "tf.disable_eager_execution()\n"
        "x = tf.data.make_one_shot_iterator(tf.data.Dataset.from_tensors([[1.0]])).get_next()\n"
        "y = tf.tanh(x[: tf.cast(tf.reduce_sum(x), tf.int32)] + 1)\n"
        "config = tf.ConfigProto(graph_options={'optimizer_options': {'global_jit_level': 1}})\n"
        "tf.Session(config=config).run(tf.tanh(y @ x))\n"
    )
    null_gpus.run(script, gpus=1, options=["--dump"]).ok()
    assert StepGraph(null_gpus.directory).values_in_cache_keys() == {"IteratorGetNext"}


def test_bert_compiles_few_shapes_and_does_not_grow(null_gpus, job):
    job.configure(num_hidden_layers=1)
    write_examples(job.data / "part-0", make_examples(1200))
    logs = {
        "TF_CPP_MIN_LOG_LEVEL": "0",
        "TF_CPP_VMODULE": "device_compilation_profiler=1,xla_ops=3",
        "XLA_FLAGS": null_gpus.QUICK_COMPILING,
    }
    flags = ("--amp", "--num_train_steps=1000")
    result = null_gpus.run_job(job, *flags, options=["--runs=800"], env=logs).ok()
    runs = re.split(r"^run \d+$", result.output, flags=re.MULTILINE)[1:]
    shapes = [int(n) for n in re.findall(r"Compiled cluster_\d+ (\d+) times", result.output)]
    assert len(runs) == 800 and 1 < max(shapes) <= 8
    assert all(0 < x.count("XlaCompileOp cluster") == x.count("XlaRunOp cluster") for x in runs)

    # The reader's buffer rises and falls over 64 batches, and XLA's caches of CUDA graphs fill up.
    steady = ["Compiled cluster_" not in run for run in runs[1:]]
    heap = np.cumsum(np.diff(null_gpus.report()["heap_bytes"])[steady])[-260:]
    assert (heap[-70:].min() - heap[10:80].min()) / (len(heap) - 80) < 1000


@pytest.mark.parametrize(("kind", "precision", "tolerance"), [(Job, "float32", 1e-4)])
def test_the_stored_hlo_gives_tensorflows_outputs(null_gpus, tmp_path, kind, precision, tolerance):
    job, flags = kind(tmp_path), ["--run_steps=1"]
    if kind is Job:
        job.configure(**NO_DROPOUT)
        flags += ["--num_warmup_steps=0", "--display_loss_steps=1"]
    else:
        flags += ["--mixup=0", "--crop_padding=0", "--lr_warmup_epochs=0", "--noaugment"]
    narrow = ["--amp", "--init_loss_scale=128"] * (precision == "float16")
    command = [f"harness.{job.program}", *job.flags(*flags, *narrow, out="null")]
    dump.store_step(command, tmp_path / "hlo", null_gpus.built)
    code = (
        "import sys, pathlib, numpy; from benchmarks.peers.jax_step import JaxStep\n"
        "step = JaxStep(root := pathlib.Path(sys.argv[1])); step.start()\n"
        "before = step.variables(); step()\n"
        "moves = {name: x - before[name] for name, x in step.variables().items()}\n"
        "numpy.savez(root / 'moves', **moves); numpy.savez(root / 'before', **before)\n"
        "numpy.savez(root / 'results', **step.results())"
    )
    Command(sys.executable, "-c", code, tmp_path / "hlo").result().ok()
    moves, before, results = (
        np.load(tmp_path / f"hlo/{x}.npz") for x in ("moves", "before", "results")
    )

    job.run(*flags, "--cpu")
    assert results["applied"] and moves["global_step"] == 1
    assert results["loss"] == pytest.approx(job.out.column("total_loss")[0], rel=tolerance)
    # The first moment is the gradient, scaled. A weight's own move may be only its sign.
    slots = {k: x for k, x in job.out.tensors().items() if k.endswith(("/adam_m", "/Momentum"))}
    weights = only_weights(job.out.tensors())
    for expected, found in ((slots, moves), (weights, {k: before[k] + moves[k] for k in weights})):
        wanted, got = (
            np.concatenate([side[k].ravel() for k in expected]) for side in (expected, found)
        )
        assert np.linalg.norm(got - wanted) < tolerance * np.linalg.norm(wanted)
