"""ResNet against the outputs of NVIDIA's code on TensorFlow 1.15."""

import json
import re

import numpy as np
import pytest

from harness import app
from harness.checkpoints import loading
from harness.compat import tf
from harness.data.formats.tfrecord import RecordFile
from harness.export import inference
from harness.models.resnet import model_fn, preprocessing, serving
from harness.models.resnet.config import ResNetConfig, ServingConfig
from harness.models.resnet.data import Shards
from harness.models.resnet.flags import define_flags, resolve_flags
from harness.models.resnet.optimization import resolve_schedule
from tests.support import formula
from tests.support.image_jobs import write_npy
from tests.support.jobs import Output, write_checkpoint
from tests.support.processes import Forked


@pytest.fixture(scope="module")
def golden(shared):
    return shared / "golden/resnet"


def old_directory(golden, arch, directory):
    directory.mkdir()
    write_checkpoint(directory / "model.ckpt-0", formula.checkpoint(golden / arch))
    return directory


def logits_of(directory, make_serving, inputs):
    checkpoint = loading.locate(str(directory), "--checkpoint")
    config = ResNetConfig.of_checkpoint(checkpoint.describe())
    with inference.restored(make_serving(config, ServingConfig(224)), checkpoint, "") as restored:
        softmax = restored.outputs[-1].op
        while softmax.type != "Softmax":
            softmax = softmax.inputs[0].op
        fetches = [softmax.inputs[0], restored.outputs[-1]]
        return restored.session.run(fetches, {restored.inputs[0]: inputs})


@pytest.mark.parametrize("arch", ["resnet50", "resnext101-32x4d", "se-resnext101-32x4d"])
def test_logits(golden, tmp_path, arch):
    directory = old_directory(golden, arch, tmp_path / "old")
    found = logits_of(directory, serving.from_normalised, formula.images(2).transpose(0, 3, 1, 2))
    expected = np.load(golden / arch / "logits.npz")
    np.testing.assert_allclose(found[0], expected["logits"], atol=1e-4, rtol=0)
    np.testing.assert_allclose(found[1], expected["softmax"], atol=1e-4, rtol=0)


def assert_variables(golden, arch, prefix):
    reader = tf.train.NewCheckpointReader(str(prefix))
    assert reader.get_variable_to_shape_map() == formula.shapes(golden / arch)
    types = {name: dtype.name for name, dtype in reader.get_variable_to_dtype_map().items()}
    rows = formula.table(golden / arch / "variables.tsv")
    assert types == {name: row["dtype"] for name, row in rows.items()}


@pytest.mark.parametrize("arch", ["resnext101-32x4d", "se-resnext101-32x4d"])
def test_the_variables_of_a_training_checkpoint(golden, resnet, arch):
    resnet.run(f"--arch={arch}", "--num_iter=1", "--data_format=NCHW", "--image_size=32")
    assert_variables(golden, arch, resnet.out / "model.ckpt-1")


def test_two_training_steps(golden, tmp_path):
    stated = json.loads((golden / "training/train_steps.json").read_text())
    out = Output(old_directory(golden, "resnet50", tmp_path / "out"))
    write_npy(tmp_path, "train", 127.5 + 60 * formula.images(4), stated["labels"])
    names = ("batch_size", "momentum", "lr_init", "lr_warmup_epochs", "weight_decay")
    Forked(
        "harness.resnet",
        *(f"--{name}={stated['params'][name]}" for name in (*names, "label_smoothing")),
        *("--mode=train", "--use_cosine_lr", "--noaugment", "--num_train_examples=40"),
        *("--run_steps=2", "--save_checkpoints_steps=1", "--display_every=1"),
        *(f"--data_dir={tmp_path}", f"--results_dir={out}", "--log_filename=dllog.json"),
    ).result().ok()

    assert_variables(golden, "resnet50", out / "model.ckpt-2")
    for update, expected in zip(out.updates(), stated["steps"], strict=True):
        del expected["global_step_before"]
        assert {key: update[key] for key in expected} == pytest.approx(expected, abs=1e-4)
    after = [formula.checkpoint(golden / "resnet50"), out.tensors(1), out.tensors(2)]
    for key, expected in np.load(golden / "training/train_steps.npz").items():
        step, name = int(key[4]), key[6:]
        if name.endswith("/Momentum"):
            error = np.linalg.norm(after[step][name] - expected)
            assert error <= 0.03 * np.linalg.norm(expected), key
        elif name != "logits":
            np.testing.assert_allclose(after[step][name], expected, atol=3e-5, rtol=0, err_msg=key)
    for name, row in formula.table(golden / "training/update_norms.tsv").items():
        for step in (1, 2):
            now, before = (np.float64(after[at][name]) for at in (step, step - 1))
            expected = [float(row[f"norm_{what}_{step}"]) for what in ("after", "of_change")]
            found = [np.linalg.norm(now), np.linalg.norm(now - before)]
            assert found == pytest.approx(expected, rel=0.02), name


def test_learning_rates(golden):
    for case in json.loads((golden / "training/learning_rate.json").read_text()):
        given = ("cosine_lr", "lr_init", "lr_warmup_epochs", "batch_size")
        line = [*(f"--{name}={case[name]}" for name in given), "--num_train_examples=1281167"]
        flags = app.parse(define_flags, [*line, "--num_iter=90"])
        resolve_flags(flags)
        schedule = resolve_schedule(flags, Shards(None), case["processes"])
        assert schedule.steps_per_epoch == case["steps_per_epoch"]
        assert schedule.decay_steps == flags.num_train_steps == case["decay_steps"]
        rates = model_fn.learning_rate(schedule)(tf.constant(case["steps"], tf.int64))
        np.testing.assert_allclose(rates, case["learning_rate"], atol=1e-6, rtol=0)


def test_preprocessing(golden, tmp_path):
    expected = np.load(golden / "preprocessing/eval.npz")
    shard = golden / "preprocessing/validation-00000-of-00001"
    layout = {"image/encoded": tf.io.FixedLenFeature([1], tf.string)}
    layout["image/class/label"] = tf.io.FixedLenFeature([1], tf.int64)
    with RecordFile(str(shard)) as file:
        payloads = [file.read(*place, None) for place in file.walk(None)]
    decoded = [
        preprocessing.decode_record(
            tf.io.parse_single_example(payload, layout), None, size=224, training=False, small=False
        )
        for payload in payloads
    ]
    images = np.stack([record["image"] for record in decoded])
    np.testing.assert_allclose(images, expected["images"], atol=1e-3, rtol=0)
    assert [int(record["label"]) for record in decoded] == expected["labels"].tolist()
    out = Output(old_directory(golden, "resnet50", tmp_path / "old"))
    logits, _ = logits_of(out.path, serving.from_pixels, images)
    np.testing.assert_allclose(logits, expected["resnet50_logits"], atol=1e-4, rtol=0)

    flags = (f"--data_dir={shard.parent}", f"--results_dir={out}", "--batch_size=2")
    Forked("harness.resnet", "--mode=evaluate", *flags).result().ok()
    logits = expected["resnet50_logits"]
    losses = np.log(np.exp(logits).sum(1)) - logits[range(3), expected["labels"]]
    assert out.results()["loss"] == pytest.approx(losses.mean(), abs=1e-4)
    assert out.results()["images"] == 3


@pytest.mark.parametrize("mode", ["training_benchmark", "inference_benchmark"])
def test_log_layout(golden, tmp_path, mode):
    def read(path):
        return [json.loads(line.removeprefix("DLLL ")) for line in path.read_text().splitlines()]

    def outline(record):
        data = list(record.get("data", ()))
        return list(record), data, [record.get(key) for key in ("step", "metric", "metadata")]

    def printed(text):
        lines = [line.partition(" - ")[2] for line in text.splitlines() if line.startswith("DLL ")]
        return [re.sub(r": [\d.]+", ": N", line) for line in lines[1:]]

    parameters, *expected = read(golden / f"logs/{mode}.json")
    given = {name: value for name, value in parameters["data"].items() if value is not None}
    flags = (f"--{name}={value}" for name, value in given.items())
    resnet = Forked("harness.resnet", *flags, "--verbose_logging", cwd=tmp_path)
    output = resnet.result().ok().output
    ours, *found = read(tmp_path / given["results_dir"] / given["log_filename"])
    found = [record for record in found if record.get("step") != "TIMING"]
    assert ours["step"] == "PARAMETER" and ours["data"].keys() >= parameters["data"].keys()
    assert {name: ours["data"][name] for name in given} == given
    assert list(map(outline, found)) == list(map(outline, expected))
    stdout = (golden / f"logs/{mode}.stdout.txt").read_text()
    assert printed(output) == printed(stdout)
    place = -1 if mode == "training_benchmark" else -2
    assert " - () " in output.splitlines()[place]
    assert [path.name for path in (tmp_path / "results").iterdir()] == [given["log_filename"]]
