"""Both detectors, against NVIDIA's programs on TensorFlow 1.15."""

import json
import re
import zlib

import numpy as np
import pytest

from harness.bundle import Input
from harness.compat import tf
from harness.data.discovery import FilePatterns
from harness.export import examples
from harness.models.detection import results
from harness.models.detection.backbones import Backbone
from harness.models.detection.label_map import LabelMap
from harness.models.detection.records import Layout
from harness.models.mask_rcnn import inputs as rcnn_inputs
from harness.models.mask_rcnn import losses, roi_align, targets
from harness.models.mask_rcnn import model as rcnn_model
from harness.models.mask_rcnn.detector import Training
from harness.models.mask_rcnn.network import MaskRcnn
from harness.models.mask_rcnn.params import Params
from harness.models.ssd import inputs as ssd_inputs
from harness.models.ssd import model as ssd_model
from harness.models.ssd.config import SsdConfig
from harness.models.ssd.network import Ssd, detect
from harness.models.ssd.pipeline import Pipeline
from harness.nn.compute import Compute
from tests.support import formula
from tests.support.exports import freeze, manifest_of, run_export
from tests.support.jobs import Output, write_checkpoint
from tests.support.processes import Forked

pytestmark = pytest.mark.golden

LEVELS = range(2, 7)
# The factor on a kernel's spread, by the first pattern that its name holds.
GAINS = {
    "50/conv1/weights": 0.01,
    "resnet50/conv2d/": 0.4,
    "projection": 0.8,
    "fpn/l|post_hoc": 0.7,
    "/BoxPredictor": 1.0,
    "/ClassPredictor": 0.3,
    "rpn-box": 0.2,
    "class-predict": 2.5,
    "_head/": 1.5,
    "": 0.32,
}
LAST_NORMS = (4, 7, 10, 14, 17, 20, 23, 27, 30, 33, 36, 39, 42, 46, 49, 52)


def value(name, shape):
    """The formula that the golden outputs' weights follow."""
    noise, leaf = (
        np.random.RandomState(zlib.crc32(name.encode()) ^ 1).uniform(-1, 1, shape),
        name.split("/")[-1],
    )
    if len(shape) > 1:
        if "/ClassPredictor" in name:
            noise = noise + 3 * np.tile(noise[..., :91], 6)
        gain = next(gain for pattern, gain in GAINS.items() if re.search(pattern, name))
        return (
            (noise - noise.reshape(-1, shape[-1]).mean(0)) * gain * (3 / np.prod(shape[:-1])) ** 0.5
        )
    if leaf == "gamma":
        is_last = "conv3/" in name or any(f"normalization_{n}/" in name for n in LAST_NORMS)
        factors = [x for n, x in ((2, 1.15), (3, 1.25), (4, 1.5)) if f"feature_{n}" in name]
        return (1 + 0.2 * noise) * (0.35 if is_last else (*factors, 1)[0])
    if leaf.startswith("moving_"):
        return 0.02 * noise if leaf == "moving_mean" else 0.04 + 0.01 * noise
    return 0.1 * noise - 4.6 * ("/ClassPredictor" in name)


class Case:
    def __init__(self, folder):
        self.folder, self.records = folder, folder / "coco_two_images.tfrecord"
        self.json, self.arrays = (
            json.loads((folder / "expected.json").read_text()),
            np.load(folder / "expected.npz"),
        )
        self.shapes = {name: list(shape) for name, shape in formula.shapes(folder).items()}
        names = [
            name for name in self.shapes if name != "global_step" and not name.endswith("/Momentum")
        ]
        self.weights = {name: np.float32(value(name, self.shapes[name])) for name in names}

    def decoded(self, layout, decode):
        wanted = Input(FilePatterns("", str(self.records)), layout.schema(), 1, decode)
        rows = list(examples.each_record(wanted, dict))
        return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}

    def run(self, build):
        with tf.Graph().as_default(), tf.Session() as session:
            with tf.variable_scope("", reuse=tf.AUTO_REUSE, use_resource=True):
                fetches = build()
            starts = {
                x.initializer.inputs[1]: self.weights[x.op.name] for x in tf.global_variables()
            }
            session.run(tf.global_variables_initializer(), starts)
            return session.run(fetches)

    def assert_sampled(self, found, bound=5e-4):
        for name, tensor in found.items():
            stated = self.json["tensors"][name]
            flat = np.reshape(tensor, stated["shape"]).ravel()
            np.testing.assert_allclose(
                flat[:: stated["stride"]], self.arrays[name], 0, bound, err_msg=name
            )
            assert flat.sum(dtype=float) == pytest.approx(
                stated["sum"], abs=1e-5 * stated["abs_sum"]
            )

    def start(self, directory):
        directory.mkdir()
        write_checkpoint(directory / "model.ckpt-0", {**self.weights, "global_step": np.int64(0)})
        return Output(directory)


def assert_paired(ours, theirs, bounds):
    """Rows of each image, whose columns may differ by `bounds`. One in 100 may have no partner."""
    for own, other in zip(ours, theirs, strict=True):
        is_near = (np.abs(own[:, None] - other) <= bounds).all(-1)
        assert min(is_near.any(0).mean(), is_near.any(1).mean()) >= 0.99


def table(boxes, *columns):
    return np.concatenate([boxes, np.stack(columns, -1)], -1)


@pytest.fixture(scope="module")
def ssd(shared):
    case = Case(shared / "golden/detection/ssd")
    case.pipeline = Pipeline.read(str(case.folder / "ssd320_full_1gpus.config"), None)
    case.config = SsdConfig.choose(case.pipeline, None)
    layout = Layout(90, LabelMap.read(case.folder / "mscoco_label_map.pbtxt", ""))
    case.batch = case.decoded(
        layout, lambda x, key: ssd_inputs.for_evaluation(x, case.config, layout)
    )
    return case


def ssd_detections(source):
    return table(*(source[name] for name in results.OUTPUTS[:3]))


def test_ssd_inputs_anchors_and_matches(ssd):
    ssd.assert_sampled({"images": ssd.batch["image"] - np.float32(ssd.config.backbone.resnet.mean)})
    np.testing.assert_array_equal(ssd.config.anchors, ssd.arrays["anchors"])
    np.testing.assert_array_equal(ssd.batch["matches"], ssd.arrays["matches"])
    np.testing.assert_allclose(ssd.batch["box_targets"], ssd.arrays["box_targets"], 0, 1e-4)
    steps, rates = zip(*ssd.json["learning_rate"].items(), strict=True)
    found = ssd_model.learning_rate(ssd.pipeline.message.train_config)(np.array(steps, np.int64))
    np.testing.assert_allclose(found, rates, 0, 1e-8)


def test_ssd_inference(ssd):
    def build():
        network = Ssd(ssd.config, Compute())
        levels = network.pyramid(tf.constant(ssd.batch["image"]))
        codes, logits = network.heads(levels)
        tensors = {
            "box_encodings": codes,
            "class_logits": logits,
            **{f"p{n}": x for n, x in levels.items()},
        }
        parts = ssd_model.losses(
            codes, logits, tf.nest.map_structure(tf.constant, ssd.batch), ssd.config
        )
        return tensors, parts, detect(codes, logits, ssd.config)

    tensors, parts, found = ssd.run(build)
    ssd.assert_sampled(tensors)
    assert parts == pytest.approx(
        {name: ssd.json["losses_inference"][name] for name in parts}, rel=1e-4
    )
    assert_paired(table(*found), ssd_detections(ssd.arrays), 2e-4)


def test_ssd_training_step_from_the_originals_config(ssd, tmp_path):
    text = (ssd.folder / "ssd320_full_1gpus.config").read_text()
    plain = re.sub(r"data_augmentation_options \{.*?\}\s*\}", "", text, flags=re.DOTALL)
    (tmp_path / "pipeline.config").write_text(plain)
    out = ssd.start(tmp_path / "out")
    flags = (
        f"--train_input_path={ssd.records}",
        f"--label_map_path={ssd.folder}/mscoco_label_map.pbtxt",
    )
    flags += (
        "--pipeline_config_path=pipeline.config",
        "--model_dir=out",
        "--raport_file=out/dllog.json",
    )
    flags += ("--batch_size=2", "--num_train_steps=1", "--train_only", "--alsologtostder")
    Forked("harness.ssd", *flags, cwd=tmp_path).result().ok().says(
        "sync_replicas", "freeze_batchnorm"
    )
    tensors, (update,) = out.tensors(), out.updates()
    assert {name: list(x.shape) for name, x in tensors.items()} == ssd.shapes
    assert {name: update[name] for name in ssd.json["losses_training"]} == pytest.approx(
        ssd.json["losses_training"], rel=1e-4
    )
    # After one step, the momentum is the gradient.
    norms = {
        k.removesuffix("/Momentum"): np.linalg.norm(x)
        for k, x in tensors.items()
        if k.endswith("/Momentum")
    }
    assert {name: norms[name] for name in ssd.json["gradient_norms"]} == pytest.approx(
        ssd.json["gradient_norms"], rel=0.02
    )
    assert np.linalg.norm(list(norms.values())) == pytest.approx(
        ssd.json["gradient_global_norm"], rel=0.02
    )
    for key in filter(lambda key: key.startswith("after_step/"), ssd.arrays):
        np.testing.assert_allclose(
            tensors[key.removeprefix("after_step/")], ssd.arrays[key], 0, 2e-6
        )


def test_ssd_in_training_mode(ssd):
    def build():
        network = Ssd(ssd.config, Compute(seed=tf.zeros([2], tf.int64)))
        return network.heads(network.pyramid(tf.constant(ssd.batch["image"])))

    codes, logits = ssd.run(build)
    ssd.assert_sampled({"training_box_encodings": codes, "training_class_logits": logits}, 1e-2)


def test_ssd_has_the_old_exporters_signature(ssd, tmp_path):
    out, model = ssd.start(tmp_path / "out"), tmp_path / "saved"
    config = f"--pipeline_config_path={ssd.folder}/ssd320_full_1gpus.config"
    freeze(out, model, config, "--format=saved_model").ok()
    stated = json.loads((ssd.folder / "export.json").read_text())["saved_model"]["signatures"][
        "serving_default"
    ]
    with tf.Graph().as_default(), tf.Session() as session:
        signature = tf.saved_model.load(session, ["serve"], str(model)).signature_def[
            "serving_default"
        ]
    assert signature.method_name == stated["method"]
    for side in ("inputs", "outputs"):
        assert stated[side] == {
            key: {
                "tensor": x.name,
                "dtype": tf.as_dtype(x.dtype).name,
                "shape": tf.TensorShape(x.tensor_shape).as_list(),
            }
            for key, x in getattr(signature, side).items()
        }
    image = tf.io.decode_jpeg(ssd.batch["truth/image"][1], 3).numpy()
    found = run_export(model, {manifest_of(model)["inputs"][0]["name"]: image[None]})
    assert_paired(ssd_detections(found), ssd_detections(ssd.arrays)[1:], 2e-4)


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
        done = rcnn_model.Pass(network, params, compute, tf.constant(images), tf.constant(info))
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
