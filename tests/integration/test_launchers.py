"""Two ranks under each launcher and backend. All must compute what Gloo on one host does."""

import contextlib
import json
import shutil
import sys

import numpy as np
import pytest

from harness.cluster.horovod_build import toolchain
from harness.host import hardware
from tests.support.hosts import Hosts
from tests.support.jobs import Job, Output
from tests.support.processes import ROOT, Command
from tools.two_hosts import ADDRESSES, LINK

pytestmark = pytest.mark.ranks
needs_mpi = pytest.mark.skipif(not toolchain.find_mpi(), reason="Open MPI is not installed")

PROGRAM = (sys.executable, "-m", "harness.bert_pretrain")
MPIRUN = ("mpirun", "--allow-run-as-root", "--oversubscribe")
FLAGS = ("--intra_op_threads=1", "--do_eval", "--rank_timeout_secs=90")


@pytest.fixture(scope="module")
def on_gloo(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("gloo"))
    job.start_ranks(2, *FLAGS).result().ok()
    return job.out


def assert_same(found, wanted):
    assert found.json()["settings"]["ranks"] == 2
    assert found.bits() == wanted.bits() and found.results() == wanted.results()


def together(command, *environments, prefix=lambda rank: ()):
    """Starts a process for each set of variables, with no launcher."""
    with contextlib.ExitStack() as stack:
        started = [
            stack.enter_context(Command(*prefix(rank), *command, env=variables))
            for rank, variables in enumerate(environments)
        ]
        return [process.result() for process in started]


def four_variables(port, address="127.0.0.1", size=2):
    common = {"WORLD_SIZE": str(size), "MASTER_ADDR": address, "MASTER_PORT": port}
    return [{**common, "RANK": str(rank)} for rank in range(size)]


@needs_mpi
def test_horovodrun_with_mpi_a_timeline_and_autotune(job, on_gloo):
    timeline, tuned = job.root / "timeline.json", job.root / "autotune.csv"
    tuning = ("--autotune", f"--autotune-log-file={tuned}", "--autotune-warmup-samples=1")
    tuning += ("--autotune-steps-per-sample=1",)
    launcher = ("horovodrun", "--mpi", f"--timeline-filename={timeline}", *tuning)
    job.start_ranks(2, *FLAGS, launcher=launcher).result().ok()
    assert_same(job.out, on_gloo)
    assert "MPI_ALLREDUCE" in {event.get("name") for event in json.loads(timeline.read_text())}
    assert len(tuned.read_text().splitlines()) > 1


@needs_mpi
@pytest.mark.faults
def test_our_launcher_gives_ranks_under_mpi_the_time_to_save(job):
    launcher = (sys.executable, "-m", "harness.launch", "--mpi")
    with job.start_ranks(2, *job.endless, "--display_loss_steps=5", launcher=launcher) as running:
        running.wait_for("total_loss", 2)
        running.process.terminate()
        running.result().says("which is saved")
    assert job.out.steps()[-1] >= 5


@needs_mpi
def test_adasum_under_plain_mpirun(job):
    callbacks = (
        f"--{moment}_allreduce_callbacks=tests.support.callbacks:kept_{moment}"
        for moment in ("pre", "post")
    )
    flags = job.flags("--use_adasum", "--num_train_steps=1", "--num_warmup_steps=0", *callbacks)
    Command(*MPIRUN, "-np", 2, *PROGRAM, *flags, env={"KEPT": str(job.root)}).result().ok()
    (a, b), (first, second) = (
        [np.load(job.root / f"{moment}-{rank}.npy") for rank in (0, 1)]
        for moment in ("pre", "post")
    )
    wanted = (1 - a @ b / (2 * a @ a)) * a + (1 - a @ b / (2 * b @ b)) * b
    assert not np.allclose(wanted, (a + b) / 2, atol=1e-4)
    np.testing.assert_allclose(first, wanted, atol=1e-6)
    assert first.tobytes() == second.tobytes()


def test_adasum_is_refused_where_it_would_not_communicate(job):
    assert job.start_ranks(2, "--use_adasum").result().says("--use_adasum", "needs", "--mpi").status
    assert job.out.steps() == []


def test_two_processes_with_only_four_variables_equal_horovodrun(job, on_gloo, free_port):
    # Without --intra_op_threads, so that they must find out that they share a host.
    command = (*PROGRAM, *job.flags(*FLAGS[1:]))
    for result in together(command, *four_variables(free_port)):
        result.ok()
    assert_same(job.out, on_gloo)
    assert job.out.json()["settings"]["threads"] == max(1, hardware.usable_cores() // 2)


def test_smdistributed(job, on_gloo, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/support/stand_ins"), prepend=":")
    job.start_ranks(2, *FLAGS, "--herring").result().ok().says("smdistributed has started")
    assert_same(job.out, on_gloo)


def on_two_disks(job, hosts, *extra):
    for disk in hosts.disks:
        shutil.copytree(job.data, disk / "data", dirs_exist_ok=True)
    paths = (f"--input_files_dir={hosts.disk}/data", f"--output_dir={hosts.disk}/out")
    return (*PROGRAM, *job.flags(*FLAGS, *paths, *extra))


def test_two_hosts_equal_one(job, on_gloo):
    with Hosts(job.root) as hosts:
        hosts.horovodrun(*on_two_disks(job, hosts)).result().ok()
    assert_same(Output(hosts.disks[0] / "out"), on_gloo)
    assert not (hosts.disks[1] / "out").exists()


def test_the_workers_of_tf_config_join_across_hosts(job, on_gloo):
    cluster = {"worker": [f"{ADDRESSES[1]}:2222"], "chief": [f"{ADDRESSES[0]}:2222"]}
    configs = [{"cluster": cluster, "task": {"type": x, "index": 0}} for x in ("chief", "worker")]
    with Hosts(job.root) as hosts:
        variables = ({"TF_CONFIG": json.dumps(config)} for config in configs)
        for result in together(on_two_disks(job, hosts), *variables, prefix=hosts.on):
            result.ok()
    assert_same(Output(hosts.disks[0] / "out"), on_gloo)


def test_an_old_script_joins_by_those_variables_but_keeps_its_tf_config(tmp_path, free_port):
    (script := tmp_path / "size.py").write_text(
        "import os, horovod.tensorflow as hvd\n"
        "hvd.init()\n"
        "print('rank', hvd.rank(), 'of', hvd.size(), os.environ.get('TF_CONFIG'))\n"
    )
    command = (sys.executable, "-m", "harness.legacy", script)
    for rank, result in enumerate(together(command, *four_variables(free_port))):
        result.ok().says(f"rank {rank} of 2")
    config = json.dumps({"cluster": {"worker": ["a:1", "b:1"]}, "task": {"type": "worker"}})
    together(command, {"TF_CONFIG": config})[0].ok().says(f"rank 0 of 1 {config}")


def tf_config(own, **jobs):
    return {"TF_CONFIG": json.dumps({"cluster": jobs, "task": {"type": own, "index": 0}})}


@pytest.mark.parametrize(
    ("variables", "phrases"),
    [
        ({"JOB_COMPLETION_INDEX": "0"}, ["pod 0", "Indexed Job"]),
        ({"JOB_COMPLETION_INDEX": "1", "MASTER_ADDR": "localhost"}, ["pod 1", "WORLD_SIZE=1"]),
        ({"WORLD_SIZE": "2"}, ["WORLD_SIZE=2", "RANK=", "integers"]),
        ({"RANK": "0", "WORLD_SIZE": "2"}, ["WORLD_SIZE=2", "MASTER_ADDR", "not set"]),
        ({"RANK": "2", "WORLD_SIZE": "2"}, ["rank 2", "job of 2"]),
        (four_variables("http")[0], ["MASTER_PORT", "'http'"]),
        ({"TF_CONFIG": "[1]"}, ["TF_CONFIG", "not a JSON object"]),
        (tf_config("worker", worker=["a:1"], ps=["b:1"]), ["TF_CONFIG", "parameter servers"]),
        (tf_config("chief", worker=["a:1", "b:1"]), ["chief 0", "not in its cluster"]),
        (tf_config("worker", worker=["a", "b"]), ["TF_CONFIG", "port", "first task"]),
        ({"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2"}, ["SLURM_NODEID", "2 tasks"]),
    ],
)
def test_a_process_that_cannot_join_its_job_is_refused(job, variables, phrases):
    job.attempt(env=variables).fails(*phrases)
    assert not job.out.path.exists()


def test_a_pod_that_is_told_to_be_alone_trains(job):
    job.run(env={"JOB_COMPLETION_INDEX": "3", "WORLD_SIZE": "1"})
    assert job.out.steps() == [12]


@pytest.mark.faults
def test_a_cut_link_ends_the_job_with_a_checkpoint(job):
    flags = (*job.endless, "--save_checkpoints_steps=5", "--rank_timeout_secs=20")
    with Hosts(job.root) as hosts, hosts.horovodrun(*on_two_disks(job, hosts, *flags)) as running:
        running.wait_for("Saved")
        hosts.run(1, f"ip link set {LINK} down")
        assert running.result().says("cut off", "resume", "last checkpoint").status
    shutil.copytree(hosts.disks[0] / "out", job.out.path)
    step = job.out.steps()[-1]
    job.run(*flags, "--run_steps=1").says(f"(step {step})")
    assert job.out.steps()[-1] == step + 1
