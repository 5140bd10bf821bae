"""harness.train with a user's bundle: the one in examples/."""

import numpy as np
import pytest

from examples import make_spirals
from tests.support.exports import freeze, run_export
from tests.support.own_jobs import ModelJob
from tests.support.processes import ROOT, Forked


@pytest.fixture
def job(tmp_path):
    return ModelJob(tmp_path)


def accuracy_of(export):
    points, arms = make_spirals.spirals(500, seed=9)
    return (run_export(export, {"point": points})["scores"].argmax(1) == arms).mean()


def test_the_example_is_short():
    assert len((ROOT / "examples/spirals.py").read_text().splitlines()) < 60


def test_the_example_learns_and_exports_without_its_code(job, tmp_path):
    job.run(f"--export_dir={tmp_path / 'saved'}")
    assert job.out.results()["accuracy"] > 0.98
    assert job.out.column("step") == [1, *range(100, 601, 100)]
    assert list(tmp_path.glob("saved/*/saved_model.pb"))
    calibration = ("--quantize", f"--calibration_files={job.data / 'train.npz'}")
    for name, flags in {"float.pb": (), "int8.pb": calibration}.items():
        # From there, `examples` is not on the path.
        freeze(job.out, tmp_path / name, *flags, cwd=tmp_path).ok()
        assert accuracy_of(tmp_path / name) > 0.97


def test_it_resumes_exactly_with_accumulation(job):
    flags = ("--train_steps=30", "--num_accumulation_steps=2", "--save_checkpoints_steps=10")
    job.run(*flags, out="whole")
    job.copy_run("whole", "out", last_step=10)
    job.run(*flags).says("step 10")
    assert job.out.bits() == job.output("whole").bits()
    job.attempt(*flags, "--width=8").fails("width")


def test_validation_finds_only_its_own_losses_and_leaves_training_alone(job):
    flags = ("--model=tests.support.own_code:COLLECTING", "--train_steps=30")
    job.run(*flags, out="plain")
    job.run(*flags, "--eval_every_steps=10", "--keep_best=loss")
    assert job.out.bits() == job.output("plain").bits()
    expected = job.output("plain").results()["loss"]
    assert job.out.updates("eval_loss")[-1]["eval_loss"] == pytest.approx(expected, abs=1e-6)


def test_amp_changes_the_arithmetic_and_not_the_curve(job):
    flags = ("--train_steps=20", "--display_loss_steps=5", "--nodo_eval")
    job.run(*flags, "--noamp", out="exact")
    job.run(*flags, "--amp", "--amp_dtype=bfloat16")
    exact, mixed = (job.output(name).column("total_loss") for name in ("exact", "out"))
    assert exact != mixed
    np.testing.assert_allclose(mixed, exact, rtol=0.03)


@pytest.mark.ranks
def test_two_ranks_learn(job):
    job.attempt_ranks(2, "--batch_size=32").ok()
    assert job.out.results()["accuracy"] > 0.98


def test_an_installed_package_registers_a_model(job, tmp_path):
    info = tmp_path / "site/twirl-1.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: twirl\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[harness.models]\ntwirl = examples.spirals:MODEL\n")
    options = {"prepare": job.with_path(info.parent)}
    job.run("--model=twirl", "--train_steps=2", "--nodo_eval", **options)
    assert job.out.json()["model"] == "own:spirals"
    job.attempt("--model=twril", **options).fails("no model named 'twril'", "twirl")


def test_help_lists_the_models_flags(job):
    Forked("harness.train", job.model, "--help").result().ok().says("--width", "--output_dir")


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--model=tests.support.own_code:BYPASSING", "train op of its own"),
        ("--model=examples.spirals:POINT", "is a Feature"),
        ("--model=examples.spirals:MODLE", "MODLE"),
        ("--model=no_such_module:MODEL", "no_such_module"),
        ("--train_files=", "nothing to train on"),
    ],
)
def test_mistakes_are_explained(job, flag, words):
    job.attempt(flag).fails(words)
    assert not job.out.steps()
