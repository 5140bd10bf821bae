"""The ResNet program: modes, old checkpoints, fine-tuning, export and freezing."""

import re

import numpy as np
import pytest

from harness.compat import tf
from harness.models.resnet.config import ResNetConfig
from tests.support import formula, reference_resnet
from tests.support.exports import run_export
from tests.support.image_jobs import make_images, write_idx, write_npy
from tests.support.jobs import write_checkpoint
from tests.support.processes import Forked

HEAD = "resnet20/output/dense"


def run_saved_model(directory, images):
    signatures = tf.saved_model.load_v2(str(directory)).signatures
    assert set(signatures) == {"predict", "serving_default"}
    return {key: x.numpy() for key, x in signatures["predict"](input=tf.constant(images)).items()}


def normalised(images):
    return (images - [123.68, 116.28, 103.53]) / [58.395, 57.120, 57.385]


def test_train_and_evaluate_logs_nvidias_records(trained_resnet):
    out = trained_resnet.out
    records = [record for record in out.log() if isinstance(record.get("step"), list)]
    steps = [[0, n] for n in range(1, 11)] + [[0], [1, 11], [1, 12], []]
    assert [r["step"] for r in records] == [*steps, *([0, n] for n in range(1, 6)), []]
    losses = ["cross_entropy", "l2_loss", "total_loss", "learning_rate"]
    assert list(records[0]["data"])[:5] == ["imgs_per_sec", *losses]
    assert {key: records[9]["data"][key] for key in losses}.items() <= records[10]["data"].items()
    assert out.column("learning_rate")[:4] == pytest.approx([0, 0.0025, 0.005, 0.005])
    summary = out.summary()
    latencies = [1000 * 4 / r["data"]["total_ips"] for r in records[-6:-2]]
    latencies.append(1000 / records[-2]["data"]["total_ips"])
    assert summary["eval_latency_avg"] == pytest.approx(np.mean(latencies))
    assert summary["eval_latency_p90"] == pytest.approx(np.percentile(latencies, 90))
    assert summary["eval_throughput"] == pytest.approx(17_000 / sum(latencies))
    assert out.results()["images"] == 21


def test_it_learns_from_idx_files_of_grey_images(resnet):
    images, labels = make_images(230, shape=(8, 8, 1), classes=3)
    write_idx(resnet.root / "idx", "train", images[:200, ..., 0], labels[:200])
    write_idx(resnet.root / "idx", "t10k", images[200:, ..., 0], labels[200:])
    resnet.run(
        *(f"--data_dir={resnet.root / 'idx'}", "--mode=train_and_evaluate", "--num_classes=3"),
        *("--iter_unit=epoch", "--num_iter=8", "--batch_size=20", "--mixup=0", "--cosine_lr"),
    )
    assert resnet.out.results()["global_step"] == 80
    assert resnet.out.results()["top1_accuracy"] > 0.9


def test_run_iter_caps_a_start_and_leaves_the_schedule_alone(resnet):
    flags = ("--iter_unit=epoch", "--num_iter=2", "--cosine")
    resnet.run(*flags, "--run_iter=1")
    assert resnet.out.steps() == [10]
    resnet.run(*flags, "--run_iter=5")
    cosine = 0.0025 * (1 + np.cos(np.pi * np.arange(2, 20) / 20))
    assert resnet.out.column("learning_rate")[2:] == pytest.approx(cosine, abs=1e-8)
    assert "throughput" not in resnet.run(*flags).says("Training is complete").output


def test_benchmarks_leave_a_run_alone(trained_resnet):
    job, elsewhere = trained_resnet, trained_resnet.output("timing")
    before = job.out.snapshot()
    flags = (f"--model_dir={job.out}", "--num_iter=3")
    job.run("--mode=training_benchmark", *flags, out="timing").says("Training from random weights")
    job.run("--mode=inference_benchmark", *flags, out="timing").says("model.ckpt-12")
    assert job.out.snapshot() == before
    assert {"train_throughput", "eval_throughput"} <= elsewhere.summary().keys()


def test_export_predict_and_freeze_agree_with_numpy(trained_resnet):
    job, exports = trained_resnet, trained_resnet.root / "my exports"
    flags = ("--mode=train_and_evaluate", f"--export_dir={exports}")
    job.run(*flags)
    (saved,) = exports.iterdir()
    job.run(*flags).says(f"Its SavedModel is in {saved}")
    images = np.float32(make_images(3, shape=(8, 8, 3))[0])
    expected = reference_resnet.logits(job.out.tensors(), "resnet20", normalised(images))
    expected = reference_resnet.softmax(expected)
    found = run_saved_model(saved, images)
    np.testing.assert_allclose(found["probabilities"], expected, atol=1e-4)
    assert found["classes"].dtype == np.int32
    assert found["classes"].tolist() == expected.argmax(1).tolist()

    frozen, output = job.root / "model.pb", "resnet20/output/softmax"
    Forked("harness.freeze", f"--checkpoint={job.out}", f"--output_file={frozen}").result().ok()
    batch = {"input": normalised(images).transpose(0, 3, 1, 2)}
    found = run_export(frozen, batch)
    np.testing.assert_allclose(found[output], expected, atol=1e-4)

    photos = job.root / "photos"
    photos.mkdir()
    for number, image in enumerate(images):
        (photos / f"{number}.png").write_bytes(tf.io.encode_png(np.uint8(image)).numpy())

    def predict(path):
        flags = ("--mode=predict", f"--model_dir={job.out}", f"--to_predict={path}")
        return Forked("harness.resnet", *flags).result()

    lines = [line.split(" ", 2) for line in predict(photos).ok().output.splitlines()]
    assert [int(line[0]) for line in lines] == expected.argmax(1).tolist()
    assert [float(line[1]) for line in lines] == pytest.approx(expected.max(1), abs=1e-4)
    assert predict(photos / "1.png").ok().output.split() == lines[1][:2]
    (photos / "1.png").write_bytes(b"<html>")
    predict(photos).fails("1.png", "not an image")


@pytest.mark.parametrize(
    ("scope", "flags", "mean", "std"),
    [
        ("resnet50", [], [123.68, 116.28, 103.53], [58.395, 57.12, 57.385]),
        ("resnet50_v1.5", [], [123.68, 116.78, 103.94], 255),
        ("resnet50_v1.5", ["--use_dali"], [121, 115, 100], [70, 68, 71]),
    ],
)
def test_a_checkpoint_of_each_generation_computes_what_it_did(resnet, scope, flags, mean, std):
    is_first = scope != "resnet50"
    weights = formula.random_weights(ResNetConfig("resnet50", 1001, "resnet50"))
    if is_first:

        def renumber(block):
            return f"block_{int(block[1]) + 1}_{int(block[2]) + 1}"

        weights = {
            re.sub(r"block_(\d)_(\d)", renumber, name).replace("resnet50", scope): value
            for name, value in weights.items()
        }
    resnet.out.path.mkdir()
    write_checkpoint(resnet.out / "model.ckpt-9", {**weights, "global_step": np.int64(9)})
    images = np.random.default_rng(0).integers(0, 256, (2, 64, 64, 3), np.uint8)
    write_npy(resnet.root / "arrays", "validation", images, [3, 999])
    data = (f"--data_dir={resnet.root / 'arrays'}", "--image_size=64", "--data_format=NCHW")
    resnet.run("--mode=evaluate", "--arch=resnet50", *data, *flags)

    old = {"symmetric_convs": is_first, "first_index": int(is_first)}
    logits = reference_resnet.logits(weights, scope, (images - np.array(mean)) / std, **old)
    expected = -np.log(reference_resnet.softmax(logits)[[0, 1], [3, 999]]).mean()
    assert resnet.out.results()["loss"] == pytest.approx(expected, abs=1e-4)


def test_fine_tuning_keeps_all_but_the_head(trained_resnet):
    job = trained_resnet
    flags = (f"--finetune_checkpoint={job.out}", "--num_classes=12", "--num_iter=1")
    job.run(*flags, out="tuned").says("--finetune_checkpoint", "105 loaded, 2 new")
    before, after = job.out.tensors(), job.output("tuned").tensors()
    assert after[f"{HEAD}/kernel"].shape == (64, 12) and after["global_step"] == 1
    # The first update has a rate of 0, and moves the statistics a tenth of the way.
    stem = "resnet20/conv2d/"
    assert np.array_equal(after[f"{stem}conv2d/kernel"], before[f"{stem}conv2d/kernel"])
    variance = f"{stem}BatchNorm/moving_variance"
    assert (0.9 * before[variance] <= after[variance]).all() and after[variance].min() < 0.8
    assert job.output("tuned").summary()["Restoring variables from checkpoint"] == str(job.out)
    job.attempt(*flags, "--mode=evaluate", out="other").fails(f"{HEAD}/kernel has shape [64, 10]")
    job.attempt(*flags, "--arch=resnet18", out="other").fails("--arch=resnet18", "holds resnet20")
    job.attempt("--num_classes=12", "--num_iter=20").fails("num_classes 10 -> 12")


def test_either_head_continues_from_the_other(trained_resnet):
    job, plain = trained_resnet, trained_resnet.copy_to(trained_resnet.root.with_suffix(".copy"))
    job.run("--use_final_conv", "--num_iter=13")
    plain.run("--num_iter=13")
    kernel = job.out.tensors()[f"{HEAD}/kernel"]
    assert kernel.shape == (1, 1, 64, 10)
    np.testing.assert_allclose(kernel[0, 0], plain.out.tensors()[f"{HEAD}/kernel"], atol=1e-6)
    flags = (f"--checkpoint={job.out}", f"--output_file={job.root / 'model.pb'}")
    Forked("harness.freeze", *flags).result().ok().says("output/softmax_1", "[None, 10, 1, 1]")
    job.run("--nouse_final_conv", "--num_iter=14")
    assert job.out.tensors()[f"{HEAD}/kernel/Momentum"].shape == (64, 10)


def test_the_l2_loss_leaves_out_batch_norm_in_either_form(trained_resnet):
    weights = trained_resnet.out.tensors()
    decayed = [x for name, x in weights.items() if name.endswith(("/kernel", "/bias"))]
    expected = 0.01 * sum(np.sum(np.float64(x) ** 2) for x in decayed) / 2
    flags = (f"--finetune_checkpoint={trained_resnet.out}", "--weight_decay=0.01", "--num_iter=1")
    for name, extra, wanted in (
        ("many", "--nosingle_l2_loss_op", expected),
        ("one", "--single_l2_loss_op", expected),
        ("lars", "--optimizer=lars", 0),
    ):
        trained_resnet.run(*flags, extra, out=name)
        assert trained_resnet.output(name).column("l2_loss") == pytest.approx([wanted], rel=1e-5)
    assert f"{HEAD}/kernel/LARSOptimizer" in trained_resnet.output("lars").tensors()


def test_static_and_dynamic_loss_scaling(resnet):
    half = ("--use_tf_amp", "--amp_dtype=float16", "--num_iter=2")
    resnet.run("--num_iter=2")
    resnet.run(*half, "--loss_scale", "128", out="static")
    resnet.run(*half, "--init_loss_scale=64", out="dynamic")
    static, dynamic = resnet.output("static"), resnet.output("dynamic")
    assert static.column("loss_scaler") == [128, 128] and "good_steps" not in static.tensors()
    assert (dynamic.tensors()["current_loss_scale"], dynamic.tensors()["good_steps"]) == (64, 2)
    for run in (static, dynamic):
        found, expected = (out.tensors()[f"{HEAD}/kernel/Momentum"] for out in (run, resnet.out))
        assert np.linalg.norm(found - expected) < 0.05 * np.linalg.norm(expected)
    resnet.attempt(*half, "--static_loss_scale=1e12", out="x").fails("--static_loss_scale")


@pytest.mark.ranks
def test_evaluation_on_two_ranks_uses_the_chiefs_statistics(resnet):
    flags = ("--mode=train_and_evaluate", "--eval_every_steps=6")
    ((chief, other),) = resnet.observe({"flags": resnet.flags(*flags)}, ranks=2)
    assert chief["weights"] == other["weights"] and chief["results"]["images"] == 21
    resnet.run("--mode=evaluate", "--iter_unit=epoch")
    alone = resnet.out.results()["loss"]
    assert chief["results"]["loss"] == pytest.approx(alone, rel=1e-5)
    assert resnet.out.column("eval_loss")[-1] == pytest.approx(alone, rel=1e-5)


def test_imagenet_augmentation_resumes_exactly(resnet):
    flags = ("--arch=resnet18", "--image_size=16", "--num_iter=4", "--keep_checkpoint_max=1")
    resnet.run(*flags, out="straight")
    resnet.run(*flags, "--run_iter=2")
    resnet.run(*flags)
    assert resnet.out.bits() == resnet.output("straight").bits()
    frozen = (f"--checkpoint={resnet.out}", f"--output_file={resnet.root / 'model.pb'}")
    Forked("harness.freeze", *frozen).result().ok().says("[None, 3, 16, 16]", "[None, 1001]")


def test_another_batch_size_keeps_the_place_in_epochs(resnet):
    flags = ("--iter_unit=epoch", "--num_iter=4", "--cosine", "--lr_warmup_epochs=0")
    resnet.attempt(*flags, "--run_iter=0", "--mode=train_and_evaluate").fails("nothing to evaluate")
    resnet.run(*flags, "--run_iter=2")
    resnet.run(*flags, "--batch_size=8").says("has 5 steps", "had 10", "epoch 2.00")
    assert resnet.out.steps() == [20, 30]
    cosine = 0.005 * (1 + np.cos(np.pi * np.arange(10, 20) / 20))
    assert resnet.out.column("learning_rate")[20:] == pytest.approx(cosine, abs=1e-8)
    ends = [r["step"] for r in resnet.out.log() if len(r.get("step", "")) == 1]
    assert ends == [[0], [1], [2], [3]]
    resnet.run(*flags, "--batch_size=1").says("Training is complete")


def test_a_checkpoint_of_another_name_is_evaluated_and_never_passed_over(trained_resnet):
    job, out = trained_resnet, trained_resnet.output("new")
    out.path.mkdir()
    write_checkpoint(out / "new.ckpt", job.out.tensors())
    (out / "checkpoint").write_text('model_checkpoint_path: "new.ckpt"')
    for path in job.data.iterdir():
        path.rename(path.with_name(f"{path.name.partition('-of-')[0]}.tfrecord"))
    job.run("--mode=evaluate", out="new")
    assert out.results()["loss"] == job.out.results()["loss"]
    job.attempt(out="new").fails("new.ckpt is not named", "--finetune_checkpoint")


def test_a_benchmark_times_weights_that_overflow(trained_resnet):
    job = trained_resnet
    huge = {k: x * 1e4 if k.endswith("kernel") else x for k, x in job.out.tensors().items()}
    write_checkpoint(job.root / "huge", huge)
    flags = (f"--finetune_checkpoint={job.root / 'huge'}", "--precision=fp16")
    job.attempt("--mode=evaluate", *flags, out="new").fails("Evaluate in float32")
    job.run("--mode=inference_benchmark", *flags, out="new").says("eval_throughput")
