"""Mask R-CNN against the outputs of the original."""

import numpy as np
import pytest

from harness.compat import tf
from harness.models.detection import results
from harness.models.detection.backbones import Backbone
from harness.models.detection.records import Layout
from harness.models.mask_rcnn import inputs as rcnn_inputs
from harness.models.mask_rcnn import losses, roi_align, targets
from harness.models.mask_rcnn import model_fn as rcnn_model
from harness.models.mask_rcnn.config import Params, Training
from harness.models.mask_rcnn.forward import ForwardPass
from harness.models.mask_rcnn.network import MaskRcnn
from harness.nn.compute import Compute
from tests.support.detection_golden import Case, assert_paired, table
from tests.support.jobs import Output, write_checkpoint
from tests.support.processes import Forked

LEVELS = range(2, 7)


@pytest.fixture(scope="module")
def rcnn(shared):
    case = Case(shared / "golden/detection/mask_rcnn")
    case.params = Params(image_size=(256, 384), augment_input_data=False)
    case.cases = np.load(case.folder / "cases.npz")
    layout = Layout(90, needs_masks=True)
    case.batch = case.decoded(
        layout, lambda x, key: rcnn_inputs.for_training(x, key, case.params, layout)
    )
    return case


def joined(arrays, name, width=None, rows=slice(None)):
    """The levels' [batch, height, width, anchors] as one row an image."""
    levels = [arrays[f"{name}_{level}"][rows] for level in LEVELS]
    return np.concatenate([x.reshape(len(x), -1, *[width] * bool(width)) for x in levels], 1)


def test_mask_rcnn_inputs_and_anchor_targets(rcnn):
    batch, arrays, cases = rcnn.batch, rcnn.arrays, rcnn.cases
    np.testing.assert_allclose(
        np.concatenate(list(rcnn.params.anchors.values())), arrays["anchors"], 0, 1e-4
    )
    np.testing.assert_allclose(batch["image_info"], arrays["image_info"], 1e-6)
    np.testing.assert_allclose(batch["gt_boxes"], arrays["gt_boxes"], 0, 1e-4)
    np.testing.assert_array_equal(batch["gt_classes"], arrays["gt_classes"][..., 0])
    np.testing.assert_allclose(batch["gt_masks"], arrays["cropped_gt_masks"], 0, 1e-3)
    labels, codes = (
        joined(cases, "anchor_labels/score_targets"),
        joined(cases, "anchor_labels/box_targets", 4),
    )
    for row in range(3):
        found = rcnn_inputs.anchor_targets(
            tf.constant(cases[f"anchor_labels/gt_boxes_{row}"]), rcnn.params
        )
        np.testing.assert_array_equal(found[0], labels[row])
        np.testing.assert_allclose(found[1], codes[row], 0, 1e-4)
    drawn = batch["score_targets"]
    assert ((drawn == labels[:2]) | (drawn == -1)).all() and list((drawn >= 0).sum(1)) == [256] * 2
    np.testing.assert_array_equal((drawn == 1).sum(1), np.minimum((labels[:2] == 1).sum(1), 128))


@pytest.mark.parametrize("path", ["default", "batched"])
def test_mask_rcnn_inference(rcnn, path):
    params = Params(image_size=(256, 384), use_batched_nms=path == "batched")
    images, info = rcnn.batch["image"], rcnn.batch["image_info"]

    def build():
        network, compute = MaskRcnn(params, Backbone.usual("tpu", "resnet50"), Compute()), Compute()
        done = ForwardPass(network, params, compute, tf.constant(images), tf.constant(info))
        parts = {"p": done.levels, "rpn_logits_": done.logits, "rpn_deltas_": done.codes}
        tensors = {
            f"{name}{level}": x for name, levels in parts.items() for level, x in levels.items()
        }
        tensors["images"] = network.normalised(tf.constant(images), tf.constant(info))
        drawn = joined(rcnn.arrays, "drawn_score_targets").astype(np.int32)
        codes = joined(rcnn.cases, "anchor_labels/box_targets", 4, slice(2))
        anchor_losses = losses.of_proposals(done.logits, done.codes, drawn, codes, 256)
        return (
            tensors,
            done.proposals,
            done.outputs(path == "default"),
            [*anchor_losses, rcnn_model.l2_loss(1e-4)],
        )

    tensors, proposals, found, parts = rcnn.run(build)
    rcnn.assert_sampled(tensors)
    assert parts == pytest.approx(
        [rcnn.json[f"{x}_loss"] for x in ("rpn_score", "rpn_box", "l2")], rel=1e-4
    )
    stated = {
        key.partition("/")[2]: rcnn.arrays[key] for key in rcnn.arrays if key.startswith(path)
    }
    assert_paired(
        table(*proposals[:2]),
        table(stated["proposals"], stated["proposal_scores"]),
        [0.02] * 4 + [1e-3],
    )
    np.testing.assert_array_equal(found["num_detections"], stated["num_detections"])
    pixels = found["detection_boxes"] * np.tile(info[:, None, 3:], 2) / info[:, None, 2:3]
    ours = table(
        pixels,
        found["detection_scores"],
        found["detection_classes"],
        found["detection_masks"].mean((2, 3)),
    )
    theirs = table(
        *(stated[f"detection_{x}"] for x in ("boxes", "scores", "classes", "mask_means"))
    )
    counts = found["num_detections"].astype(int)
    assert_paired(
        *([x[:n] for x, n in zip(side, counts, strict=True)] for side in (ours, theirs)),
        [0.02] * 4 + [1e-3] * 3,
    )
    assert_paired(
        *(
            x.reshape(2, -1, 784)[:, :10]
            for x in (found["detection_masks"], stated["detection_masks_first_10"])
        ),
        1e-3,
    )


def test_mask_rcnn_parts(rcnn):
    def case(name):
        keys = (key for key in rcnn.cases if key.startswith(f"{name}/"))
        return {key.partition("/")[2]: rcnn.cases[key] for key in keys}

    given = case("roi_align")
    pyramid = roi_align.Pyramid(
        {n: tf.cast(given[f"features_{n}"], tf.float32) for n in LEVELS}, False
    )
    for size in (7, 14):
        boxes = tf.constant(given["boxes"])
        found = pyramid.crop(tf.reshape(boxes, [-1, 4]), roi_align.image_numbers(boxes), size)
        np.testing.assert_allclose(found, np.concatenate(given[f"output_{size}"]), 0, 1e-3)

    given = case("roi_targets")
    regions = targets.Regions(
        *(tf.constant(given[x]) for x in ("rois", "class_targets", "gt_boxes", "gt_index"))
    )
    np.testing.assert_allclose(
        targets.box_targets(regions, rcnn.params), given["box_targets"], 0, 1e-4
    )
    flat = targets.Regions(*(tf.concat(tf.unstack(x), 0) for x in regions))
    masks = tf.constant(rcnn.arrays["cropped_gt_masks"], tf.float32)
    found = targets.mask_targets(flat, tf.range(12) // 6, masks, rcnn.params).numpy()
    is_object = flat.classes.numpy() > 0
    np.testing.assert_array_equal(
        found[is_object], np.concatenate(given["mask_targets"])[is_object]
    )

    given = case("rpn_loss")
    logits = {n: tf.reshape(given[f"logits_{n}"], [2, -1]) for n in LEVELS}
    codes = {n: tf.reshape(given[f"deltas_{n}"], [2, -1, 4]) for n in LEVELS}
    found = losses.of_proposals(
        logits, codes, joined(given, "score_targets"), joined(given, "box_targets", 4), 256
    )
    np.testing.assert_allclose(found, [given["score_loss"], given["box_loss"]], 1e-4)

    given = case("box_head_loss")
    logits, codes, classes, wanted = (
        np.concatenate(given[x]) for x in ("logits", "deltas", "class_targets", "box_targets")
    )
    found = losses.of_boxes(logits, codes.reshape(-1, 91, 4), classes, wanted)
    np.testing.assert_allclose(found, [given["class_loss"], given["box_loss"]], 1e-4)

    given = case("mask_loss")
    found = losses.of_masks(
        *(np.concatenate(given[x]) for x in ("logits", "class_targets", "mask_targets"))
    )
    np.testing.assert_allclose(found, given["loss"], 1e-4)

    given = case("paste")
    pasted = [
        results.paste(*pair, (75, 100))
        for pair in zip(given["masks"], given["boxes_xywh"], strict=True)
    ]
    np.testing.assert_array_equal(pasted, given["output"])

    stated = rcnn.json["learning_rate"]
    decay = (
        stated["learning_rate_steps"],
        [0.04 * x for x in stated["learning_rate_decay_levels"]],
    )
    schedule = rcnn_model.recipe(
        Training(0.04, 0.0, 1000, 0.9, 1e-4, -1, False), decay
    ).learning_rate
    np.testing.assert_allclose(
        schedule(np.array(list(stated["values"]), np.int64)),
        list(stated["values"].values()),
        0,
        1e-8,
    )


def test_mask_rcnn_trains_the_originals_variables_from_a_tpu_backbone(rcnn, tmp_path):
    backbone = {
        k.removeprefix("resnet50/"): x for k, x in rcnn.weights.items() if k.startswith("resnet50/")
    }
    write_checkpoint(tmp_path / "backbone", backbone)
    flags = (
        f"--training_file_pattern={rcnn.records}",
        "--checkpoint=backbone",
        "--model_dir=out",
        "--mode=train",
    )
    flags += (
        "--total_steps=1",
        "--image_size=128,128",
        "--batch_size_per_im=16",
        "--warmup_steps=0",
    )
    Forked("harness.mask_rcnn", *flags, cwd=tmp_path).result().ok().says(
        "265 loaded, 42 new, 0 unused"
    )
    tensors = Output(tmp_path / "out").tensors()
    assert {name: list(x.shape) for name, x in tensors.items()} == rcnn.shapes
    moved = {
        name for name, x in backbone.items() if not np.array_equal(x, tensors[f"resnet50/{name}"])
    }
    assert moved == {f"conv2d_{n}/kernel" for n in range(11, 53)}
