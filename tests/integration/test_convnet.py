"""The convnet program: its four networks, formats, lines and exports."""

import re

import numpy as np
import pytest

from harness import app
from harness.compat import tf
from harness.models.convnet.flags import define_flags
from harness.models.convnet.spec import plan
from harness.training import options
from tests.support.exports import run_export
from tests.support.image_jobs import make_images, write_idx, write_npy, write_raw_records
from tests.support.processes import Forked


def numbers(pattern, result):
    return np.array(re.findall(pattern.replace("N", r"([\d.]+)"), result.output), float)


def sizes(out):
    tensors = out.tensors()
    return {name[:-7]: x.shape for name, x in tensors.items() if name.endswith("/kernel")}


def test_mnist_learns_reports_each_epoch_and_exports(convnet):
    result = convnet.run("--epochs=8", "--learning-rate=0.01", "--max-steps=3", "--hosts=[]")
    lines = numbers(
        "Epoch N, Train Loss: N, Train Accuracy: N, Test Loss: N, Test Accuracy: N", result
    )
    assert lines[:, 0].tolist() == list(range(1, 9)) and lines[-1, 4] > 0.9
    by_epoch = np.reshape(convnet.out.column("cross_entropy"), (8, 7)).mean(1)
    assert lines[:, 1] == pytest.approx(by_epoch, abs=1e-5)
    assert convnet.out.steps() == list(range(7, 57, 7))
    assert convnet.out.tensors()["conv_1/BatchNorm/moving_mean"].any()

    images = np.float32(convnet.images[100:, ..., None] / 255)
    model = tf.saved_model.load_v2(str(convnet.out / "export/1"))
    scores = model.signatures["serving_default"](image=tf.constant(images))["scores"].numpy()
    loss = -np.log(scores[range(50), convnet.labels[100:]]).mean()
    assert convnet.out.results()["loss"] == pytest.approx(loss, abs=1e-5)
    assert lines[-1, 3] == pytest.approx(loss, abs=1e-5)
    frozen = convnet.root / "model.pb"
    Forked("harness.freeze", f"--checkpoint={convnet.out}", f"--output_file={frozen}").result().ok()
    found = run_export(frozen, {"image": images})
    np.testing.assert_allclose(found["scores"], scores, atol=1e-5)

    before = convnet.out.snapshot()
    convnet.run("--epochs=8", "--learning-rate=0.01").says("Training is complete")
    assert convnet.out.snapshot() == before
    convnet.run("--epochs=9").says("Epoch 9,", "Exported a SavedModel")


def test_every_format_trains_alike(convnet):
    for stem, part in (("train", slice(100)), ("t10k", slice(100, None))):
        images, labels = convnet.images[part], convnet.labels[part]
        write_idx(convnet.root / "idx", stem, images, labels)
        write_npy(convnet.root / "scaled", stem, images[:, None] / 255, np.eye(3)[labels])
        write_raw_records(convnet.root / "records", stem, images, labels, feature="image_raw")
    convnet.run()
    for name in ("idx", "scaled"):
        convnet.run(f"--train={convnet.root / name}", out=f"{name} run")
        assert convnet.output(f"{name} run").results() == pytest.approx(
            convnet.out.results(), rel=1e-3
        )
    expected = convnet.out.results()
    convnet.run(f"--train={convnet.root / 'records'}", "--nodo_train")
    assert convnet.out.results() == expected


def test_cifar10_with_three_channels_from_sagemakers_variables(convnet):
    root = convnet.root
    environment = {"SM_MODEL_DIR": str(root / "model")}
    for seed, (role, count) in enumerate({"train": 35, "validation": 9, "eval": 5}.items()):
        images, labels = make_images(count, seed, shape=(32, 32, 3))
        write_raw_records(root / role, role, images.transpose(0, 3, 1, 2), labels)
        environment[f"SM_CHANNEL_{role.upper()}"] = str(root / role)
    flags = ("--train=", "--optimizer=RMSprop", f"--tensorboard-dir={root / 'board'}")
    result = convnet.run(*flags, env=environment).says(
        "read as chw", "--image_layout", "Test accuracy: "
    )
    lines = numbers(
        "Epoch: N, Epoch duration: N sec, Training loss: N, Training accuracy: N, "
        "Validation Loss: N, Validation Accuracy: N",
        result,
    )
    assert lines[:, 5] == pytest.approx(100 * np.array(convnet.out.column("eval_accuracy")))
    assert convnet.out.column("eval_images") == [9, 9] and convnet.out.results()["images"] == 5
    assert sizes(convnet.out)["dense"] == (512, 512) and len(sizes(convnet.out)) == 8
    assert (root / "model/1/saved_model.pb").exists()
    (events,) = (root / "board/epochs").iterdir()
    points = [
        (e.step, v.tag) for e in tf.train.summary_iterator(str(events)) for v in e.summary.value
    ]
    tags = ("train_loss", "train_accuracy", "val_loss", "val_accuracy")
    assert points == [(epoch, tag) for epoch in (1, 2) for tag in tags]
    first, *_ = convnet.out.updates()
    assert first["total_loss"] > first["cross_entropy"] and first["learning_rate"] == 0.001
    assert set(convnet.out.column("learning_rate")) == {0.001}


def test_the_deterministic_network_starts_alike_for_any_seed(convnet):
    flags = ("--synthetic", "--steps_per_epoch=3", "--epochs=1", "--batch_size=64")
    for seed in (1, 2):
        convnet.run(*flags, "--max_eval_steps=2", seed=seed, out=str(seed))
    first = convnet.output("1")
    assert first.bits() == convnet.output("2").bits()
    assert sizes(first) == {"conv_1": (3, 3, 1, 32), "output": (21632, 10)}
    # A normal distribution cut at two deviations keeps 0.88 of its spread.
    assert first.tensors()["output/kernel"].std() == pytest.approx(0.05 * 0.88, rel=0.02)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ([], (512, 10, 0.001)),
        (["--network=mnist_dropout"], (128, 2500, 0.0005)),
        (["--model_type=mnist_dropout", "--epochs=3", "--batch-size=5"], (5, 15, 0.0005)),
        (["--synthetic"], (64, 1000, 0.001)),
    ],
)
def test_each_programs_defaults_on_four_ranks(convnet, line, expected):
    flags = app.parse(define_flags, [f"--train={convnet.data}", "--model_dir=run", *line])
    job = plan(flags, 4)
    steps = options.read(flags).num_train_steps
    assert (job.train.batch_size, steps, job.logged_settings["effective_learning_rate"]) == expected


def test_nothing_goes_into_the_working_directory(convnet):
    (cwd := convnet.root / "empty").mkdir()
    Forked("harness.convnet", *convnet.flags("--epochs=1"), cwd=cwd).result().ok()
    assert not list(cwd.iterdir())


def test_mistakes(convnet):
    convnet.attempt(f"--train={convnet.root}").fails("--train", "no train_data.npy")
    convnet.attempt("--network=cifar10").fails("12x12", "22x22", "--network")
    write_npy(convnet.data, "eval", np.zeros((2, 9, 9)), [0, 1])
    convnet.attempt().fails("(12, 12, 1)", "(9, 9, 1)")


@pytest.mark.ranks
def test_two_ranks_share_the_data_and_resume_exactly(convnet):
    flags = ("--network=mnist_dropout", "--augment", "--batch_size=5")
    straight, *_ = convnet.observe(
        {"flags": convnet.flags(*flags, out="straight")},
        {"flags": convnet.flags(*flags), "stop_after": 13},
        {"flags": convnet.flags(*flags)},
        ranks=2,
    )
    assert convnet.out.bits() == convnet.output("straight").bits()
    epoch = np.ravel([report["batches"][:10] for report in straight])
    assert sorted(epoch) == sorted(convnet.labels[:100])
    convnet.observed.says("Step #20\tLoss: ")


def test_evaluating_within_epochs(convnet):
    result = convnet.run("--eval_every_steps=5", "--optimizer=momentum")
    assert numbers("Epoch N, Train Loss: N", result)[:, 0].tolist() == [1, 2]
    assert [update["step"] for update in convnet.out.updates("eval_loss")] == [5, 10, 14]


@pytest.mark.parametrize("flag", ["--optimizer=adagrad", "--model_type=resnet"])
def test_no_other_optimizer_or_network_stands_in_for_the_one_named(convnet, flag):
    convnet.attempt(flag).fails(flag)


def test_the_test_split_is_never_taken_for_training(convnet):
    for stem in ("mnist_train", "test"):
        write_raw_records(convnet.root / "mixed", stem, convnet.images, convnet.labels)
    convnet.attempt(f"--train={convnet.root / 'mixed'}").fails(
        "--train", "mixed", "holds no", "train.tfrecords"
    )
