"""`python -m harness.mask_rcnn`."""

import json
import re

import numpy as np
import pytest

from harness import InputError, app
from harness.compat import tf
from harness.models.mask_rcnn import targets
from harness.models.mask_rcnn.config import Params
from harness.models.mask_rcnn.flags import define_flags
from harness.models.mask_rcnn.spec import MODEL
from tests.support.detection_jobs import COLOURS, MaskRcnnJob, picture
from tests.support.exports import freeze
from tests.support.processes import ROOT, Forked


@pytest.fixture(scope="module")
def _learnt(tmp_path_factory):
    job = MaskRcnnJob(tmp_path_factory.mktemp("mask_rcnn"))
    flags = (
        "--mode=train_and_eval",
        "--total_steps=150",
        "--num_steps_per_eval=100",
        # A head of 16 units often loses most of them at this rate.
        "--fast_rcnn_mlp_head_dim=64",
    )
    job.run(*flags, "--init_learning_rate=0.02", "--train_batch_size=3")
    return job


@pytest.fixture
def learnt(_learnt, tmp_path):
    return _learnt.copy_to(tmp_path)


def evaluate(job, *extra):
    """With none of the model's flags, which the run remembers."""
    flags = (
        "--mode=eval",
        "--model_dir=out",
        f"--validation_file_pattern={job.data}/test-*",
        *extra,
    )
    return Forked("harness.mask_rcnn", *flags, cwd=job.root).result()


def test_it_learns_boxes_and_masks(learnt):
    out = learnt.out
    assert (
        out.steps() == [100, 150] and min(out.results()[key] for key in ("AP50", "mask_AP50")) > 0.6
    )
    assert [r["data"]["global_step"] for r in out.log() if "mask_AP" in r.get("data", {})] == [
        100,
        150,
    ]
    summary = out.summary()
    parts = (summary[f"{name} loss"] for name in ("L2", "Mask", "RPN total", "FastRCNN total"))
    assert (
        summary["Total loss"] == pytest.approx(sum(parts))
        and summary["Total processed steps"] == 150
    )


def test_an_instances_file_gives_the_records_scores(learnt):
    categories = [{"id": number, "name": name} for number, name in enumerate(COLOURS, 1)]
    content, before = (
        {"images": [], "annotations": [], "categories": categories},
        learnt.out.results(),
    )
    for number in range(9):
        pixels, found = picture(number)
        content["images"].append(
            {"id": number, "file_name": "", "height": len(pixels), "width": pixels.shape[1]}
        )
        for place, (name, top, left, bottom, right) in enumerate(found):
            content["annotations"].append(
                {
                    "image_id": number,
                    "category_id": 1 + list(COLOURS).index(name),
                    "bbox": [left, top, right - left, bottom - top],
                    "segmentation": [[left, top, right, top, right, bottom, left, bottom]],
                    "iscrowd": int((number, place) == (3, 0)),
                }
            )
    (learnt.root / "a.json").write_text(json.dumps(content))
    evaluate(learnt, "--val_json_file=a.json").ok()
    # The original's log is the one file that goes into the working directory.
    assert {x.name for x in learnt.root.iterdir()} == {"a.json", "my records", "out", "mrcnn.json"}
    assert learnt.out.results() == pytest.approx(before, abs=1e-6)
    evaluate(learnt, "--eval_samples=1").ok()
    first_image = learnt.out.results()
    for annotation in content["annotations"][2:]:
        annotation["category_id"] = 3 - annotation["category_id"]
    (learnt.root / "a.json").write_text(json.dumps(content))
    evaluate(learnt, "--val_json_file=a.json", "--use_batched_nms").ok()
    assert learnt.out.results()["AP50"] < 0.4 < first_image["AP50"]
    evaluate(learnt, "--val_json_file=a.json", "--eval_samples=1").ok()
    assert learnt.out.results() == pytest.approx(first_image, abs=1e-6)
    for annotation in content["annotations"]:
        del annotation["segmentation"]
    (learnt.root / "a.json").write_text(json.dumps(content))
    evaluate(learnt, "--val_json_file=a.json").fails(
        "--val_json_file", "a.json", "no segmentations"
    )


def test_a_run_keeps_its_mask_head_and_anchors(learnt):
    with pytest.raises(InputError, match=r"mask head.*--noinclude_mask"):
        plan(learnt, "--noinclude_mask")
    changed = "--mask_rcnn_flags=--aspect_ratios='[(1., 1.), (2., .5), (.5, 2.)]'"
    freeze(learnt.out, learnt.root / "model", changed).fails(
        "trained with aspect_ratios", "--mask_rcnn_flags"
    )


@pytest.mark.parametrize("kind", ["saved_model", "onnx", "tflite"])
def test_an_export_scores_the_same(learnt, kind):
    path = learnt.root / "model"
    freeze(learnt.out, path, f"--format={kind}").ok().says("detection_masks")
    operands = (learnt.data / "test-0", f"--output_dir={learnt.root / 'drawn'}")
    result = Forked("harness.predict", f"--model={path}", *operands).result().ok()
    found = list(
        map(
            float,
            re.findall(r"IoU=0.50:0.95 \| area=   all \| maxDets=100 \] = (\S+)", result.output),
        )
    )
    assert found == pytest.approx(
        [learnt.out.results()[x] for x in ("AP", "ARmax100", "mask_AP", "mask_ARmax100")], abs=6e-4
    )
    assert len(list(learnt.root.glob("drawn/*.png"))) == 7


def test_bias_gradients_are_doubled_and_fake_data_repeats(mask_rcnn):
    flags = (
        "--total_steps=2",
        "--use_fake_data",
        "--noinclude_mask",
        "--nouse_category",
        "--init_learning_rate=0",
    )
    flags += (
        "--global_gradient_clip_ratio=-1",
        "--momentum=0",
        "--fast_rcnn_box_loss_weight=0",
        "--batch_size_per_im=120",
    )
    ((report,),) = mask_rcnn.observe({"flags": mask_rcnn.flags(*flags)})
    assert report["batches"][0] == report["batches"][1]
    tensors = mask_rcnn.out.tensors()
    assert not any(name.startswith("mask_head") for name in tensors)
    # No region is of class 2, so its gradient is its probability, which starts near a third.
    assert tensors["box_head/class-predict/bias/Momentum"][2] == pytest.approx(2 / 3, abs=0.1)


def test_sampled_regions():
    boxes = np.full((1, 100, 4), -1, np.float32)
    boxes[0, :2] = [[0, 0, 10, 10], [20, 20, 30, 30]]
    classes = np.int32([[4, 7] + [-1] * 98])
    # The overlaps are 0.9, exactly 0.5, 0.1 and 0.
    proposals = np.float32([[[20, 20, 30, 29], [0, 0, 10, 5], [0, 0, 10, 1], [50, 50, 60, 60]]])
    params = Params(batch_size_per_im=8, fg_fraction=0.5)
    found = targets.sample_regions(*map(tf.constant, (proposals, boxes, classes)), params, [0, 0])
    assert found.classes.numpy().tolist() == [[7, 4, 7, 0, 0, 0, 0, 0]]
    np.testing.assert_array_equal(
        found.boxes[0], [proposals[0, 0], *boxes[0, :2], *proposals[0, 2:], *np.zeros((3, 4))]
    )


def plan(job, *extra):
    return MODEL.plan(app.parse(define_flags, job.flags(*extra)), 1)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--image_size=64", "--image_size .*height"),
        ("--aspect_ratios=[(1.0,x)]", "--aspect_ratios.*positive numbers"),
        ("--learning_rate_steps=5", "--learning_rate_steps.*as many entries"),
        ("--mrcnn_resolution=7", "--mrcnn_resolution .*even"),
        ("--use_tf_distributed", "--use_tf_distributed.*horovodrun"),
        ("--training_file_pattern=", "--training_file_pattern is required"),
    ],
)
def test_bad_flags(mask_rcnn, flag, message):
    with pytest.raises(InputError, match=message):
        plan(mask_rcnn, flag)


@pytest.mark.parametrize("flag", ["--finetune_bn", "--nofinetune_bn"])
def test_a_frozen_backbone_trains_only_its_later_stages(mask_rcnn, flag):
    mask_rcnn.run("--total_steps=1", "--notrain_whole_backbone", flag)
    trained = [x for x in mask_rcnn.out.tensors() if re.fullmatch("resnet18/.*/Momentum", x)]
    assert {re.search(r"block_(\d)", name)[1] for name in trained} == {"1", "2", "3"}
    assert any("gamma" in name for name in trained) == (flag == "--finetune_bn")


def test_the_published_recipe(mask_rcnn):
    data = (f"--{role}_file_pattern={mask_rcnn.data}" for role in ("training", "validation"))
    flags = app.parse(
        define_flags, [f"--flagfile={ROOT / 'flags/mask_rcnn_coco.flags'}", "--model_dir=x", *data]
    )
    assert MODEL.plan(flags, 8).logged_settings["padded_size"] == [832, 1344]
    assert (flags.num_train_steps, flags.eval_every_steps, flags.max_eval_steps) == (
        45000,
        3696,
        625,
    )
    assert sum(map(len, Params().anchors.values())) == 279279
