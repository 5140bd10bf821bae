"""`python -m harness.ssd`."""

import re
import shutil

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_masks

from harness.compat import tf
from harness.models.resnet.config import ResNetConfig
from tests.support import formula
from tests.support.detection_jobs import RATE, SsdJob, nested, picture, png
from tests.support.exports import freeze, json_lines, predict_with, run_export
from tests.support.jobs import write_checkpoint
from tests.support.processes import ROOT, Forked

MAP = "DetectionBoxes_Precision/mAP@.50IOU"
SHORT = f"+{RATE}.cosine_decay_learning_rate total_steps: 60 warmup_steps: 5"


@pytest.fixture(scope="module")
def _learnt(tmp_path_factory):
    job = SsdJob(tmp_path_factory.mktemp("ssd"))
    job.run(
        SHORT, "--batch_size=5", "--num_train_steps=60", "--notrain_only", "--eval_count=2"
    ).says("global_step/sec: ", "Average Precision  (AP)")
    return job


@pytest.fixture
def learnt(_learnt, tmp_path):
    return _learnt.copy_to(tmp_path)


def scores(out):
    return [r["data"] for r in out.log() if "Precision/mAP" in r.get("data", {})]


def events(directory):
    return [
        x
        for path in directory.glob("events*")
        for event in tf.train.summary_iterator(str(path))
        for x in event.summary.value
    ]


def test_it_learns_in_rounds(learnt):
    out = learnt.out
    assert out.steps() == [30, 60] == [record["global_step"] for record in scores(out)]
    assert sum("train_throughput" in record.get("data", {}) for record in out.log()) == 2
    assert (
        out.results()[MAP] > 0.8
        and "DetectionBoxes_PerformanceByCategory/mAP/blue" in out.results()
    )
    assert sum(value.HasField("image") for value in events(out / "eval")) == 2 * 7


@pytest.mark.parametrize(
    "line",
    [
        "--runtime=litert",
        "--runtime=litert --quantize --calibration_files={data}/test-0",
        "--format=graphdef",
        "--format=onnx",
        "--format=graphdef --quantize --calibration_files={data}",
    ],
)
def test_an_export_scores_the_same_and_draws(learnt, line):
    path, drawn = learnt.root / "model", learnt.root / "drawn"
    freeze(learnt.out, path, *(word.format(data=learnt.data) for word in line.split())).ok()
    pixels, ((name, top, left, bottom, right), _) = picture(0)
    (learnt.root / "a.png").write_bytes(png(pixels))
    operands = (
        learnt.root / "a.png",
        learnt.data / "test-0",
        f"--output_dir={drawn}",
        "--min_score=0.2",
    )
    result = Forked("harness.predict", f"--model={path}", *operands).result().ok()
    found = float(re.search(r"IoU=0.50 .*= (\S+)", result.output)[1])
    assert found == pytest.approx(
        learnt.out.results()[MAP], abs=0.03 if "quantize" in line else 6e-4
    )
    boxes = np.array(re.findall(rf"{name} \S+ at (\d+),(\d+) (\d+)x(\d+)", result.output), float)
    assert coco_masks.iou(boxes, [[left, top, right - left, bottom - top]], [0]).max() > 0.5
    assert (np.array(Image.open(drawn / "a.detections.png")) != pixels).any(2).mean() > 0.02
    if line == "--runtime=litert":
        predict_with(
            path, *operands[:2], "--min_score=0.2", "--output_file", drawn / "x.jsonl"
        ).ok()
        first, second, *_ = json_lines((drawn / "x.jsonl").read_text())
        assert name in first["classes"] and second["record"] == 1
        assert np.abs(np.array(first["boxes"]) - boxes[0]).max(1).min() <= 0.5
    batch = run_export(path, {"image_tensor": np.stack([pixels, pixels[::-1]])})
    assert batch["detection_boxes"].shape == (2, 100, 4)
    if "graphdef" in line:  # TensorFlow 1.15 knows no other attribute of this op.
        nodes = tf.GraphDef.FromString(path.read_bytes()).node
        assert {x for node in nodes if node.op == "TopKV2" for x in node.attr} == {"T", "sorted"}


def test_evaluation_alone(learnt):
    watched, before = f"--checkpoint_dir={learnt.out}", learnt.out.snapshot()
    learnt.run(watched, "--run_once", out="once")
    assert learnt.output("once").results()[MAP] == learnt.out.results()[MAP]
    sampled = (
        "--eval_training_data",
        "--sample_1_of_n_eval_on_train_examples=3",
        "--num_train_steps=60",
    )
    learnt.run(watched, *sampled, out="train")
    assert (
        sum(value.HasField("image") for value in events(learnt.root / "train/eval_training_data"))
        == 4
    )
    assert learnt.out.snapshot() == before
    for path in learnt.out.path.glob("model.ckpt-*.data-*"):
        path.write_bytes(b"cut")
    result = learnt.attempt(watched, "--eval_timeout_secs=3", out="never")
    assert result.fails("no intact checkpoint", status=1).output.count("step 60 is skipped") == 1


def test_an_export_cannot_be_given_other_anchors(learnt):
    other = nested("model.ssd.anchor_generator.multiscale_anchor_generator anchor_scale: 9")
    freeze(learnt.out, learnt.root / "model", f"--config_override={other}").fails(
        "trained with anchors [2.5, ", "[9.0, "
    )


def test_continuous_evaluation_follows_a_job_to_its_last_step(learnt):
    live = learnt.root / "live"
    flags = (f"--checkpoint_dir={live}", "--min_eval_interval_secs=0", "--num_train_steps=60")
    with learnt.start(*flags, out="live") as running:
        for count, step in enumerate((30, 60), 1):
            running.wait_for("Waiting for a new checkpoint", count)
            # The index comes first, as from a job that is still writing.
            for path in sorted(
                learnt.out.path.glob(f"model.ckpt-{step}.*"), key=lambda x: x.suffix != ".index"
            ):
                shutil.copy(path, live / "part")
                (live / "part").rename(live / path.name)
        running.result().ok()
    assert scores(learnt.output("live")) == [pytest.approx(x, abs=1e-6) for x in scores(learnt.out)]
    assert not list(live.glob(".evaluating*"))


@pytest.mark.ranks
def test_ranks_split_the_scoring(learnt):
    learnt.attempt_ranks(2, f"--checkpoint_dir={learnt.out}", "--run_once", out="split").ok()
    assert scores(learnt.output("split")) == [pytest.approx(scores(learnt.out)[-1], abs=1e-6)]


def test_the_inference_benchmark(ssd):
    flags = (
        f"--pipeline_config_path={ROOT / 'flags/ssd_bccd.config'}",
        "--raport_file=out/dllog.json",
    )
    flags += ("--warmup_iters=1", "--benchmark_iters=3", "--percentiles=50,99.5")
    Forked("harness.ssd", *flags, cwd=ssd.root).result().ok()
    found = ssd.out.summary()
    assert list(found) == [
        "infer_throughput",
        "eval_avg_latency",
        "eval_50%_latency",
        "eval_99.5%_latency",
    ]
    assert found["infer_throughput"] == pytest.approx(1000 / found["eval_avg_latency"])


def test_only_the_originals_log_goes_into_the_working_directory(ssd):
    (cwd := ssd.root / "empty").mkdir()
    flags = [flag for flag in ssd.flags("--num_train_steps=1") if "--dllog_path" not in flag]
    timing = [*flags[:2], "--warmup_iters=0", "--benchmark_iters=1"]
    for line in (flags, timing):
        Forked("harness.ssd", *line, cwd=cwd).result().ok()
        assert [path.name for path in cwd.iterdir()] == ["summary.json"]
        (cwd / "summary.json").unlink()
    Forked("harness.ssd", *timing, "--raport_file=../out/log.json", cwd=cwd).result().ok()
    assert not list(cwd.iterdir())


def test_it_starts_from_a_detector_with_other_classes(learnt):
    start = f'+train_config fine_tune_checkpoint: "{learnt.out}"'
    flags = (
        start,
        '+train_config freeze_variables: "FeatureExtractor|/Box"',
        "+model.ssd num_classes: 5",
        "--num_train_steps=1",
    )
    learnt.run(*flags, "+train_config load_all_detection_checkpoint_vars: true", out="all").says(
        " 2 new", "ClassPredictor/biases"
    )
    before, after = learnt.out.tensors(), learnt.output("all").tensors()
    kernels = [name for name in before if name.endswith(("/weights", "/kernel"))]
    moved = {
        name.split("/")[1] for name in kernels if not np.array_equal(before[name], after[name])
    }
    assert moved == {"ClassPredictionTower", "ClassPredictor"}


def test_it_starts_from_a_classifier_in_one_old_file(ssd):
    weights = formula.random_weights(ResNetConfig("resnet18", 10, "resnet18"))
    tensors = list(map(tf.constant, weights.values()))
    tf.raw_ops.Save(filename=str(ssd.root / "model.ckpt"), tensor_names=list(weights), data=tensors)
    start = f'+train_config fine_tune_checkpoint: "{ssd.root}/model.ckpt"'
    ssd.run(start, "--num_train_steps=1", "--freeze_backbone_norms").says("100 loaded", "2 unused")
    found = ssd.out.tensors()
    norms = [name for name in weights if "BatchNorm" in name]
    assert all(np.array_equal(found[f"FeatureExtractor/{name}"], weights[name]) for name in norms)
    ssd.attempt(start, '+model.ssd.feature_extractor type: "ssd_resnet50_v1_fpn"', out="b").fails(
        "feature_extractor.type", "holds a resnet18"
    )
    write_checkpoint(ssd.root / "other", {"kernel": np.ones(2, "f")})
    ssd.attempt(f"--init_checkpoint={ssd.root / 'other'}", out="c").fails("no variable")
