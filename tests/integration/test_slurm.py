"""Jobs on a real Slurm of two nodes."""

import json
import shlex
import sys

import pytest

from tests.support.jobs import Job
from tests.support.processes import ROOT, wait_until
from tests.support.slurm import Slurm

pytestmark = [pytest.mark.ranks, pytest.mark.xdist_group("slurm")]

PROGRAM = (sys.executable, "-m", "harness.bert_pretrain")
FLAGS = ("--intra_op_threads=1", "--save_checkpoints_steps=0")


@pytest.fixture(scope="module")
def slurm():
    with Slurm() as cluster:
        yield cluster


@pytest.mark.faults
def test_a_job_that_is_signalled_and_pre_empted_ends_bit_equal(slurm, job):
    log, length = job.root / "slurm.out", "--num_train_steps=40"
    slow = "--pre_allreduce_callbacks=tests.support.callbacks:slow"
    options = ("--parsable", "--ntasks-per-node=1", "--gpus-per-node=1", f"--output={log}")
    command = (ROOT / "deploy/slurm/train.sbatch", *PROGRAM, *job.flags(*FLAGS, length, slow))
    submitted = slurm.start("sbatch", *options, *command, env={"STEP_SECONDS": "0.2"})
    number = int(submitted.result().ok().output)

    def wait_for_attempt(attempt):
        mark = "Iteration: " if attempt == 1 else f"attempt : {attempt}"

        def is_training():
            state = slurm.job(number)["JobState"]
            assert state in ("PENDING", "RUNNING", "COMPLETING"), log.read_text()
            return log.exists() and mark in log.read_text()

        wait_until(is_training)

    wait_for_attempt(1)
    slurm.run(f"scancel --signal=USR1 {number}")  # As --signal does before the time limit.
    wait_for_attempt(2)
    slurm.run("srun --partition=urgent --nodes=2 --exclusive true")
    wait_until(lambda: slurm.job(number)["JobState"] in ("COMPLETED", "FAILED"))

    assert (slurm.job(number)["JobState"], slurm.job(number)["Restarts"]) == ("COMPLETED", "2")
    first, second, last = job.out.steps()
    for name, step in (("SIGUSR1", first), ("SIGTERM", second)):
        assert f"{name} to rank " in log.read_text() and f"(step {step})" in log.read_text()
    assert job.out.column("step") == list(range(1, 41)) and last == 40
    job.attempt_ranks(2, *FLAGS, length, out="straight").ok()
    assert job.out.bits() == job.output("straight").bits()


def test_two_tasks_on_one_node_listen_only_on_loopback(slurm, tmp_path):
    job = Job(tmp_path)
    with slurm.start(
        "srun", "-N1", "-n2", "-wnode1", *PROGRAM, *job.flags(*job.endless)
    ) as running:
        running.wait_for(job.third_step)
        listening = slurm.run("ss --listening --tcp --numeric --processes").splitlines()
        slurm.run("scancel --signal=USR1 --user=root")
        running.result().fails("which is saved", status=138)
    assert {x.split()[3].partition(":")[0] for x in listening if "python" in x} == {"127.0.0.1"}


def test_an_old_script_joins_as_one_job_across_the_nodes(slurm, tmp_path):
    (script := tmp_path / "places.py").write_text(
        "import horovod.tensorflow as hvd\n"
        "hvd.init()\n"
        "print([hvd.rank(), hvd.size(), hvd.local_rank(), hvd.local_size(), hvd.cross_size()])\n"
    )
    command = ("srun", "-N2", "-n3", sys.executable, "-m", "harness.legacy", script)
    lines = slurm.start(*command).result().ok().output.splitlines()
    places = sorted(json.loads(line) for line in lines if line.startswith("["))
    assert places == [[0, 3, 0, 2, 2], [1, 3, 1, 2, 1], [2, 3, 0, 1, 2]]


def test_only_the_jobs_own_user_may_join(slurm):
    code = """
import os, subprocess
from harness.cluster.rendezvous.credentials import Credentials
server = Credentials("7.0", under_slurm=True)
own, other = (Credentials("7.0", under_slurm=True).own for _ in range(2))
credential = subprocess.run(["munge"], input=other.process.encode(), stdout=-1, user=65534).stdout
asked = (own._replace(munge=""), other._replace(munge=credential.decode()), own)
print(len(credential) > 50, *map(server.accepts, asked))
"""
    assert slurm.run(shlex.join([sys.executable, "-c", code])).strip() == "True False False True"


@pytest.mark.parametrize("option", ["--gpus-per-task=1", "--gpus-per-node=2"])
def test_the_doctor_names_gpus_that_are_hidden_from_each_other(slurm, null_gpus, option):
    # Only the first task looks, since the other would find the same.
    line = f'[ "$SLURM_PROCID" = 1 ] || exec {shlex.quote(sys.executable)} -m harness.doctor'
    command = ("srun", "-N1", "-n2", option, "sh", "-c", line)
    result = slurm.start(*command, env=null_gpus.environment(2)).result().says("ok     GPUs")
    is_named = "FAULT  Slurm" in result.output and "--gpus-per-node=2" in result.output
    assert is_named == bool(result.status) == (option == "--gpus-per-task=1"), result.output
