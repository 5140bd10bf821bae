"""Runs that a released commit made, of every model, go on with today's code."""

import json
import sys

import numpy as np
import pytest

from harness.data.corpus import SMALL_CORPUS_BYTES
from tests.support.detection_jobs import MaskRcnnJob, SsdJob
from tests.support.image_jobs import ConvnetJob, ResNetJob
from tests.support.jobs import Job, Output
from tests.support.own_jobs import PlainJob, keras_job
from tests.support.processes import Command, Forked, python
from tests.support.releases import check_out
from tests.support.text_jobs import ClassifierJob, SquadJob

RELEASES = ("cfee04d", "3fa0d21")
# Each kind of job, with the flags that keep it from predicting.
JOBS = {
    Job: (),
    ClassifierJob: (),
    SquadJob: ("--nodo_predict",),
    ResNetJob: (),
    ConvnetJob: (),
    SsdJob: (),
    MaskRcnnJob: (),
}
# One process makes all the runs, so that the release imports TensorFlow once.
TRAIN_ALL = """
import json, os, sys, harness
assert harness.__file__.startswith(os.getcwd()), harness.__file__
for program, flags in json.loads(sys.argv[1]):
    harness.run(program, flags)
"""

pytestmark = pytest.mark.xdist_group("released")


@pytest.fixture(scope="module", params=RELEASES)
def released_jobs(request, tmp_path_factory):
    """Each has logged 3 steps, and has checkpoints of all three."""
    tree = check_out(request.param, tmp_path_factory.mktemp("release"))
    jobs = {kind: kind(tmp_path_factory.mktemp(kind.program)) for kind in JOBS}
    # A new run would take the sharded order at this size, and refuse the missing shards.
    (large := jobs[Job].data / "part-2-of-8").write_bytes(
        (jobs[Job].data / "part-0").read_bytes() * 1200
    )
    assert large.stat().st_size > SMALL_CORPUS_BYTES
    short = ("--run_steps=3", "--save_checkpoints_steps=1")
    runs = [(job.program, job.flags(*short, *JOBS[kind])) for kind, job in jobs.items()]
    Command(sys.executable, "-c", TRAIN_ALL, json.dumps(runs), cwd=tree).result().ok()
    return jobs


def places_in_the_data(job):
    """The positions at step 3, without a cursor's layouts, which resuming migrates."""

    def place(cursor):
        rank, ranks, seed, _, next_epoch, records_read, window, queue, *_ = cursor
        return rank, ranks, seed, next_epoch, records_read, sorted(window), queue

    positions = job.out.json("model.ckpt-3.json")["positions"]
    return {k: x if isinstance(x[0], int) else list(map(place, x)) for k, x in positions.items()}


@pytest.mark.parametrize("kind", JOBS, ids=lambda kind: kind.program)
def test_a_released_run_resumes_freezes_and_reports(kind, released_jobs):
    job = released_jobs[kind]
    before, stored_name = job.out.tensors(3), job.out.json()["model"]
    positions = places_in_the_data(job)
    for path in job.out.path.glob("model.ckpt-3.*"):
        path.unlink()

    frozen = job.root / "model.pb"
    Forked("harness.freeze", f"--checkpoint={job.out}", f"--output_file={frozen}").result().ok()
    assert json.loads((job.root / "model.pb.json").read_text())["model"] == stored_name

    job.run("--run_steps=1", "--save_checkpoints_steps=1", *JOBS[kind]).says("(step 2)")
    after = job.out.tensors(3)
    assert places_in_the_data(job) == positions
    assert after.keys() == before.keys()
    for name, value in before.items():
        np.testing.assert_allclose(after[name], value, rtol=1e-3, atol=1e-4, err_msg=name)
    assert job.out.json()["model"] == stored_name
    assert job.out.json()["attempt"] == 2

    report = Forked("harness.report", job.out, "--json").result().ok().output
    (run,) = json.JSONDecoder().raw_decode(report, report.index("{"))[0]["runs"]
    assert run["last_step"] == 3


def test_a_plain_model_fns_run_resumes_at_its_place_in_the_input(tmp_path):
    tree, job = check_out(RELEASES[1], tmp_path / "release"), PlainJob(tmp_path)
    flags = ("--train_steps=6", "--save_checkpoints_steps=3")
    runs = [("train", job.flags(*flags, out="straight"))]
    Command(sys.executable, "-c", TRAIN_ALL, json.dumps(runs), cwd=tree).result().ok()
    job.copy_run("straight", "out", last_step=3)
    job.run(*flags).says("(step 3)")
    # The release rounds differently. Other batches would move the weights by about 0.01 a step.
    expected = job.output("straight").tensors(6)
    for name, value in job.out.tensors(6).items():
        np.testing.assert_allclose(value, expected[name], atol=1e-5, err_msg=name)


def test_a_run_that_used_keras_3_resumes_with_its_upgrade_step(tmp_path):
    tree, flags = check_out(RELEASES[1], tmp_path / "release"), keras_job(tmp_path)
    python(
        "harness.train", *flags, "--train_steps=2", cwd=tmp_path, env={"PYTHONPATH": str(tree)}
    ).ok()
    assert Output(tmp_path / "out").json()["versions"]["harness"] == "0.1.0"
    keras_3 = {"TF_USE_LEGACY_KERAS": "0"}
    python("harness.train", *flags, "--train_steps=3", cwd=tmp_path, env=keras_3).ok().says(
        "(step 2)"
    )
