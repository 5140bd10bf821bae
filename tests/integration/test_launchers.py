"""Two ranks under each launcher and backend. All must compute what Gloo on one host does."""

import json
import shutil
import socket
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.cluster import slurm
from harness.cluster.horovod_build import toolchain
from harness.host import launchers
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


def srun(command, nodes, places, prefix=lambda node: (), **env):
    """Starts the tasks with Slurm's variables. `places` has each one's node and local rank."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        env["HOROVOD_GLOO_RENDEZVOUS_PORT"] = probe.getsockname()[1]
    tasks = []
    for rank, (node, local_rank) in enumerate(places):
        own = {"PROCID": rank, "NODEID": node, "LOCALID": local_rank, "STEP_NODELIST": nodes}
        own = {f"SLURM_{name}": x for name, x in {**own, "STEP_NUM_TASKS": len(places)}.items()}
        variables = {name: str(value) for name, value in {**own, **env}.items()}
        tasks.append(Command(*prefix(node), *command, env=variables))
    with tasks[0], tasks[1]:
        return [task.result() for task in tasks]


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
        running.result().says("SIGUSR1")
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
    assert job.start_ranks(2, "--use_adasum").result().says("--use_adasum needs", "--mpi").status
    assert job.out.steps() == []


def test_the_tasks_of_srun_join(job, on_gloo):
    command = (*PROGRAM, *job.flags(*FLAGS))
    for result in srun(command, "localhost", [(0, 0), (0, 1)], SLURM_STEP_TASKS_PER_NODE=2):
        result.ok()
    assert_same(job.out, on_gloo)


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


def test_the_tasks_of_srun_join_across_hosts(job, on_gloo):
    with Hosts(job.root) as hosts:
        command, places = on_two_disks(job, hosts), [(0, 0), (1, 0)]
        nodes = f"{ADDRESSES[0][:-1]}[1-2]"
        for result in srun(command, nodes, places, hosts.on, SLURM_STEP_TASKS_PER_NODE="1(x2)"):
            result.ok()
    assert_same(Output(hosts.disks[0] / "out"), on_gloo)


@pytest.mark.faults
def test_a_cut_link_ends_the_job_with_a_checkpoint(job):
    flags = (*job.endless, "--save_checkpoints_steps=5", "--rank_timeout_secs=20")
    with Hosts(job.root) as hosts, hosts.horovodrun(*on_two_disks(job, hosts, *flags)) as running:
        running.wait_for("Saved")
        hosts.run(1, f"ip link set {LINK} down")
        assert running.result().says("cut off", "resume from the last checkpoint").status
    shutil.copytree(hosts.disks[0] / "out", job.out.path)
    step = job.out.steps()[-1]
    job.run(*flags, "--run_steps=1").says(f"(step {step})")
    assert job.out.steps()[-1] == step + 1


def test_slurms_lists():
    assert slurm.host_names("a[08-10,3]x,b,c[1-2]-[4-5]") == [
        *("a08x", "a09x", "a10x", "a3x", "b", "c1-4", "c1-5", "c2-4", "c2-5")
    ]
    step = {"SLURM_PROCID": "6", "SLURM_STEP_NUM_TASKS": "7", "SLURM_NODEID": "3"}
    launch = launchers.detect({**step, "SLURM_STEP_TASKS_PER_NODE": "2(x3),1"})
    assert (launch.rank, launch.size, launch.local_size) == (6, 7, 1)


@given(st.text("ab[]-,019", max_size=12))
def test_any_list_of_nodes_is_read(listing):
    assert not any("[" in name for name in slurm.host_names(listing))


def test_tasks_that_slurm_does_not_describe_are_refused(job):
    step = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2"}
    job.attempt(env=step).fails("do not describe 2 tasks")
