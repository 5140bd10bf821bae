"""Defaults of the originals that spoil a short run or a small job, and what warns of each."""

import math
import re

import numpy as np
import pytest

from tests.support.processes import Forked


def test_a_warm_up_that_outlasts_the_run(job):
    flags = [x for x in job.flags() if "num_warmup_steps" not in x]
    result = Forked("harness.bert_pretrain", *flags).result().ok()
    result.says("takes 10000 steps and the run only 12", "reaches 1.1e-05", "--warmup_proportion")
    result.says("highest learning rate 1.1e-05")
    assert job.out.column("learning_rate")[-1] == pytest.approx(1.1e-5)
    better = (f"--output_dir={job.root / 'better'}", "--warmup_proportion=0.25")
    assert (
        "warm-up takes" not in Forked("harness.bert_pretrain", *flags, *better).result().ok().output
    )
    assert job.output("better").column("learning_rate")[1] == pytest.approx(0.01 / 3)


def test_a_new_head_of_few_classes_and_a_frozen_backbone(trained_resnet):
    job, classes = trained_resnet, 12
    flags = (f"--finetune_checkpoint={job.out}", f"--num_classes={classes}", "--display_every=1")
    job.run(*flags, out="wide").says("deviation of 0.41", "--head_stddev=0.01")
    result = job.run(*flags, "--head_stddev=0.01", out="narrow")
    assert "deviation" not in result.output
    wide, narrow = (job.output(x).column("cross_entropy")[0] for x in ("wide", "narrow"))
    assert narrow == pytest.approx(math.log(classes), abs=0.3) and wide > narrow + 0.5
    job.run(*flags, "--head_stddev=0.01", "--freeze_backbone", out="frozen")
    before, after = job.out.tensors(), job.output("frozen").tensors()
    kept = [name for name in after if "/" in name and "/output/" not in name]
    assert any("moving_mean" in name for name in kept)
    assert all(np.array_equal(before[name], after[name]) for name in kept)
    assert after["resnet20/output/dense/bias"].any()
    job.attempt("--freeze_backbone", out="new").fails("Give --finetune_checkpoint")


def test_nvidias_inference_benchmark_finds_each_figure_once(squad):
    flags = ("--num_train_steps=1", "--predict_batch_size=2", "--num_eval_iterations=1024")
    output = squad.run(*flags, "--noamp", "--use_xla").output
    levels = (f"Latency Confidence Level {level} (ms)" for level in (50, 90, 95, 99, 100))
    for label in ("Throughput Average (sentences/sec) =", "Latency Average (ms)", *levels):
        (line,) = (x for x in output.splitlines() if f"INFO:tensorflow:{label}" in x)
        assert re.fullmatch(r"\d+\.\d\d", line.split("= ")[1])


def test_ssd_trains_with_colours_that_change_its_input(ssd):
    def first_loss(out, *options):
        steps = " ".join(f"data_augmentation_options {{ {x} }}" for x in options)
        ssd.run(f"--config_override=train_config {{ {steps} }}", "--num_train_steps=1", out=out)
        return ssd.output(out).column("total_loss")[0]

    others = ("random_horizontal_flip {}", "random_crop_image { random_coef: 0.5 }")
    unchanged = first_loss("plain", "random_adjust_brightness { max_delta: 0 }", *others)
    assert first_loss("changed", "random_distort_color {}", *others) != pytest.approx(unchanged)
