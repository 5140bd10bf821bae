"""Defaults of the originals that spoil a short run or a small job."""

import math
import re

import numpy as np
import pytest

from tests.support.processes import Forked
from tests.support.text_jobs import ClassifierJob


def test_a_short_run_warms_up_for_a_tenth_of_its_steps_and_keeps_that_when_it_is_extended(job):
    flags = [x for x in job.flags("--num_train_steps=40") if "num_warmup_steps" not in x]
    Forked("harness.bert_pretrain", *flags, "--run_steps=2").result().ok().says("a tenth")
    Forked("harness.bert_pretrain", *flags, "--num_train_steps=80", "--run_steps=2").result().ok()
    assert job.out.column("learning_rate") == pytest.approx([0, 0.0025, 0.005, 0.0075])


def test_a_long_warm_up_that_was_asked_for_or_recorded_is_kept(job):
    job.run("--num_warmup_steps=10000", "--run_steps=6").says("warm-up", "10000 steps", "run only")
    flags = [x for x in job.flags() if "num_warmup_steps" not in x]
    Forked("harness.bert_pretrain", *flags).result().ok().says("highest learning rate 1.1e-05")
    assert job.out.column("learning_rate")[-1] == pytest.approx(1.1e-5)


def test_a_short_resnet_run_reaches_its_rate(resnet):
    flags = [x for x in resnet.flags("--display_every=1") if "lr_warmup_epochs" not in x]
    Forked("harness.resnet", *flags).result().ok()
    assert max(resnet.out.column("learning_rate")) == pytest.approx(0.32 * 4 / 256)


def test_mask_rcnn_without_a_checkpoint_trains_every_layer_at_its_rate(mask_rcnn):
    job = mask_rcnn
    flags = [x for x in job.flags("--total_steps=10") if "warmup_steps" not in x]
    tensors = []
    for _ in range(2):
        Forked("harness.mask_rcnn", *flags, "--run_steps=2").result().ok()
        tensors.append(job.out.tensors())
    backbone = [name for name in tensors[0] if name.startswith("resnet18/")]
    assert any("moving_mean" in name for name in backbone)
    assert [name for name in backbone if np.array_equal(*(x[name] for x in tensors))] == []
    assert job.out.column("learning_rate")[-1] == pytest.approx(0.0025)


def test_a_new_head_of_few_classes_and_a_frozen_backbone(trained_resnet):
    job, classes = trained_resnet, 12
    flags = (f"--finetune_checkpoint={job.out}", f"--num_classes={classes}", "--display_every=1")
    job.run(*flags, "--head_stddev=0.41", out="wide")
    job.run(*flags, out="narrow")
    wide, narrow = (job.output(x).column("cross_entropy")[0] for x in ("wide", "narrow"))
    assert narrow == pytest.approx(math.log(classes), abs=0.3) and wide > narrow + 0.5
    job.run(*flags, "--freeze_backbone", out="frozen")
    before, after = job.out.tensors(), job.output("frozen").tensors()
    kept = [name for name in after if "/" in name and "/output/" not in name]
    assert any("moving_mean" in name for name in kept)
    assert all(np.array_equal(before[name], after[name]) for name in kept)
    assert after["resnet20/output/dense/bias"].any()
    job.attempt("--freeze_backbone", out="new").fails("--freeze_backbone", "--finetune_checkpoint")


def test_only_a_change_to_the_updates_sends_a_diverged_run_back(job):
    slip = ("--num_train_steps=100", "--num_warmup_steps=0", "--learning_rate=3", "--run_steps=4")
    job.run(*slip, "--optimizer_type=adam").says("seems to have diverged")
    others = ("--dump_graph", "--max_corrupt_records=3", "--verbose_logging", "--cpu")
    job.run(*slip, "--optimizer_type=adam", *others).says("(step 4)")
    assert job.out.steps()[-1] == 8


def test_a_head_that_was_never_trained_is_not_evaluated(trained):
    (root := trained.root / "classifier").mkdir()
    flags = (f"--init_checkpoint={trained.out}", f"--bert_config_file={trained.config}")
    result = ClassifierJob(root).attempt(
        *flags, "--labels=praise,blame", "--nodo_train", "--do_eval"
    )
    result.fails("has no values for", "output_weights", "random weights")


def test_weights_are_not_split_into_another_number_of_heads(trained):
    trained.configure(num_attention_heads=1)
    start = f"--init_checkpoint={trained.out}"
    trained.attempt(start, out="other").fails("num_attention_heads is 1", "trained with 2")
    flags = (f"--checkpoint={trained.out}", f"--output_file={trained.root / 'model.pb'}")
    freezing = Forked("harness.freeze", *flags, f"--bert_config_file={trained.config}")
    freezing.result().fails("num_attention_heads is 1")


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
