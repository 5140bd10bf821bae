"""The choice of precision, XLA and threads, the RunConfig, and loss scaling."""

import pytest

from harness import app
from harness.compat import estimator, tf
from harness.host import hardware
from harness.host.launchers import Launch
from harness.models.bert.pretrain.flags import define_flags
from harness.optim.loss_scale import LossScale
from harness.spec import GraphTraits
from harness.training import compute_options, options, run_config

PLAIN_CPU = compute_options.Hardware(gpus=0, bfloat16=False, onednn=True, threads=3)
BFLOAT16_CPU = compute_options.Hardware(gpus=0, bfloat16=True, onednn=True, threads=3)
GPUS = compute_options.Hardware(gpus=8, bfloat16=True, onednn=True, threads=3)


def choose(line, hardware, flops=1e12):
    flags = app.parse(define_flags, ["--do_train", "--output_dir=x", *line.split()])
    return compute_options.choose(options.read(flags), hardware, GraphTraits(flops), 1)


@pytest.mark.parametrize(
    ("line", "hardware", "precision", "scaling"),
    [
        ("", GPUS, "float32", None),
        ("", BFLOAT16_CPU, "float32", None),
        ("--amp", PLAIN_CPU, "float32", None),
        ("--amp", BFLOAT16_CPU, "bfloat16", None),
        ("--amp", GPUS, "float16", "amp"),
        ("--manual_fp16", PLAIN_CPU, "float16", "manual"),
    ],
)
def test_precision_is_reduced_only_when_asked_and_useful(line, hardware, precision, scaling):
    chosen = choose(line, hardware)
    assert (chosen.precision, chosen.loss_scaling) == (precision, scaling)


def test_xla_is_the_default_where_it_repays_compiling():
    assert choose("", PLAIN_CPU).xla
    assert not choose("--nouse_xla", PLAIN_CPU).xla
    assert not choose("--use_xla --num_train_steps=100", PLAIN_CPU, flops=1e9).xla


def test_the_run_config_of_a_gpu_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("TF_CONFIG", '{"cluster": {"worker": ["a:1", "b:1"]}}')
    chosen = choose("--amp --use_xla", GPUS)
    session = run_config.session_config(chosen, gpu=5)
    config = run_config.run_config(session, seed=100, rank=13, scratch_dir=tmp_path)
    assert type(config) is estimator.RunConfig
    assert type(config).__module__.startswith("tensorflow_estimator.")
    assert config.tf_random_seed == 113
    gpu, graph = config.session_config.gpu_options, config.session_config.graph_options
    assert (gpu.visible_device_list, gpu.allow_growth) == ("5", True)
    assert graph.optimizer_options.global_jit_level == tf.OptimizerOptions.ON_1
    assert graph.rewrite_options.auto_mixed_precision == graph.rewrite_options.ON
    assert run_config.make_compute(chosen, training=True).dtype == tf.float32

    plain = run_config.session_config(choose("--nouse_xla", GPUS), gpu=0)
    assert plain.gpu_options.visible_device_list == "0"
    assert not plain.graph_options.optimizer_options.global_jit_level
    assert not plain.graph_options.rewrite_options.auto_mixed_precision


def test_threads_are_shared_between_local_ranks(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 16)
    monkeypatch.setattr(hardware, "usable_cores", lambda: 16)
    shares = [hardware.threads_per_rank(Launch("horovodrun", 0, 64, 0, n)) for n in (1, 4, 32)]
    assert shares == [16, 4, 1]
    monkeypatch.setattr(hardware, "usable_cores", lambda: 4)
    assert hardware.threads_per_rank(Launch("Open MPI", 0, 4, 0, 4)) == 4


@pytest.mark.parametrize(
    ("kind", "finite", "expected"),
    [
        ("amp", [False, True, False], 2),
        ("amp", [False] * 9, 1),
        ("amp", [True] * 1000, 16),
        ("amp", [True] * 999 + [False] + [True] * 999, 4),
        ("manual", [False, True], 8),
        ("manual", [False, True, False, False], 4),
        ("manual", [False] + [True] * 1000 + [False], 16),
    ],
)
def test_loss_scale(kind, finite, expected):
    with tf.Graph().as_default(), tf.Session() as session:
        scale, flag = LossScale(kind, 8, window=1000), tf.placeholder(tf.bool, [])
        update = scale.update(flag)
        session.run(tf.global_variables_initializer())
        for value in finite:
            session.run(update, {flag: value})
        assert session.run(scale.value) == expected
