"""SSD against the outputs of the original."""

import json
import re

import numpy as np
import pytest

from harness.compat import tf
from harness.models.detection import results
from harness.models.detection.label_map import LabelMap
from harness.models.detection.records import Layout
from harness.models.ssd import inputs as ssd_inputs
from harness.models.ssd import model_fn as ssd_model
from harness.models.ssd.config import SsdConfig
from harness.models.ssd.network import Ssd, detect
from harness.models.ssd.pipeline import Pipeline
from harness.nn.compute import Compute
from tests.support.detection_golden import Case, assert_paired, table
from tests.support.exports import freeze, manifest_of, run_export
from tests.support.processes import Forked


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
