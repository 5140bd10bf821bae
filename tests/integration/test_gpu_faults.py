"""GPUs that cannot train, and the precision of those that can. See tools/null_gpu."""

import json
import sys

import pytest

from tests.support.detection_jobs import MaskRcnnJob, SsdJob
from tests.support.image_jobs import ConvnetJob, ResNetJob
from tests.support.jobs import Job
from tests.support.old_code import legacy, write
from tests.support.own_jobs import PlainJob
from tests.support.processes import Command, python

GRAPH = """
    import tensorflow as tf
    x = tf.ones([64, 64])
    loss = tf.reduce_sum(tf.tanh(x @ tf.get_variable("kernel", [64, 64])))
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        print("predicted", session.run(loss))
        session.run(tf.train.GradientDescentOptimizer(0.1).minimize(loss))
        print("trained; TF32", tf.config.experimental.tensor_float_32_execution_enabled())
"""
EAGER = """
    import tensorflow as tf
    with tf.GradientTape():
        print("trained")
"""
V100 = {"NULL_COMPUTE_CAPABILITY": "70", "NULL_CUDNN_VERSION": "91100"}


@pytest.fixture
def without_libraries(null_gpus, tmp_path):
    """A machine that has NVIDIA's driver, and nothing else of CUDA."""
    (tmp_path / "libcuda.so.1").symlink_to(null_gpus.built / "libnull.so")
    if Command(sys.executable, "-c", "import nvidia.cublas").result().status == 0:
        pytest.skip("CUDA's libraries are installed")
    return {"LD_LIBRARY_PATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": "0"}


def test_a_gpu_that_tensorflow_cannot_use_is_refused(without_libraries, job):
    def attempt(*flags, **env):
        return python("harness.bert_pretrain", *job.flags(*flags), env=without_libraries | env)

    attempt().fails("has a GPU", "cannot load CUDA", "[gpu]", "--cpu")
    assert job.out.steps() == []
    attempt("--cpu", "--run_steps=1").ok()
    attempt("--run_steps=1", CUDA_VISIBLE_DEVICES="-1").ok()
    assert job.out.steps() == [1, 2]


def test_an_old_script_may_predict_beside_it_but_not_train(without_libraries, tmp_path):
    script, options = write(tmp_path / "old.py", GRAPH), {"cwd": tmp_path, "env": without_libraries}
    assert "trained" not in legacy(script, **options).fails("predicted", "[gpu]", "--cpu").output
    legacy("--cpu", script, **options).ok().says("trained; TF32 False")
    result = legacy("--tf2", write(tmp_path / "eager.py", EAGER), **options).fails("[gpu]")
    assert "trained" not in result.output


def test_a_cudnn_that_has_dropped_the_v100_is_named(null_gpus, job):
    phrases = ("cuDNN 9.11", "capability is 7.0", "nvidia-cudnn-cu12<9.11")
    null_gpus.run_job(job, env=V100).fails(*phrases)
    python("harness.doctor", env=null_gpus.environment(1) | V100).fails(*phrases, status=1)
    older = {**V100, "NULL_CUDNN_VERSION": "91002"}
    null_gpus.run_job(job, "--nouse_xla", env=older).ok().says("TF32 off")


@pytest.mark.parametrize(
    ("kind", "flags", "is_on"),
    [
        (Job, ["--dialect=nvidia"], True),
        (Job, ["--dialect=nvidia", "--notf32"], False),
        (Job, ["--dialect=google"], False),
        (PlainJob, [], False),
    ],
)
def test_tf32_is_logged_and_reaches_xla(null_gpus, tmp_path, kind, flags, is_on):
    job, quick = kind(tmp_path), {"XLA_FLAGS": null_gpus.QUICK_COMPILING}
    if kind is Job:
        job.configure(num_hidden_layers=1)
    result = null_gpus.run_job(job, *flags, options=["--runs=1", "--hlo"], env=quick).ok()
    result.says(f"in float32; TF32 {'on' if is_on else 'off'}")
    assert job.out.json()["settings"]["uses_tf32"] is is_on
    given = "".join(null_gpus.compiled(0, "before_optimizations"))
    matmuls = [line for line in given.splitlines() if " dot(" in line]
    assert matmuls and {"operand_precision={highest,highest}" in x for x in matmuls} == {not is_on}


@pytest.mark.parametrize(
    ("kind", "used"), [(ResNetJob, True), (SsdJob, True), (MaskRcnnJob, True), (ConvnetJob, False)]
)
def test_each_program_knows_whether_its_original_used_tf32(tmp_path, kind, used):
    from harness import app, registry

    job = kind(tmp_path)
    model = registry.load(job.program)
    assert (
        model.plan(app.parse(model.define_flags, job.flags()), 1).graph.original_used_tf32 is used
    )


def test_features_are_computed_without_tf32(trained):
    (trained.root / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\n")
    (trained.root / "lines.txt").write_text("a a\n")
    flags = [f"--init_checkpoint={trained.out}", "--vocab_file=vocab.txt", "--layers=-1"]
    flags += ["--input_file=lines.txt", "--output_file=out.jsonl", "--max_seq_length=8"]
    code = (
        "import atexit, runpy, tensorflow as tf\n"
        "atexit.register(lambda: print('TF32', tf.config.experimental."
        "tensor_float_32_execution_enabled()))\n"
        "runpy.run_module('harness.bert_features', run_name='__main__', alter_sys=True)"
    )
    Command(sys.executable, "-c", code, *flags, cwd=trained.root).result().ok().says("TF32 False")
    assert json.loads((trained.root / "out.jsonl").read_text())["features"]
