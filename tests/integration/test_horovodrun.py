"""What our build of horovodrun does with signals, failures and the environment."""

import contextlib
import os
import signal
import sys
import time

import psutil
import pytest

from harness.cluster.horovod_build import toolchain
from harness.cluster.horovod_build.supervision import supervisor
from tests.support.hosts import Hosts
from tests.support.jobs import Job
from tests.support.old_code import write
from tests.support.processes import Command, is_alive, wait_until
from tools.two_hosts import LINK

pytestmark = [pytest.mark.ranks, pytest.mark.faults]
needs_mpi = pytest.mark.skipif(not toolchain.find_mpi(), reason="Open MPI is not installed")
both = pytest.mark.parametrize("backend", ["--gloo", pytest.param("--mpi", marks=needs_mpi)])

SECRET = "dummy-key-7f3a9"
# It takes the given seconds to save after SIGTERM, and has a child that must not outlive it.
RANK = """
    import os, pathlib, signal, subprocess, sys, time
    rank = os.environ.get("HOROVOD_RANK") or os.environ["OMPI_COMM_WORLD_RANK"]
    subprocess.Popen(["sleep", "600"], start_new_session=True)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    print(f"ready {len(os.environ.get('AWS_SECRET_ACCESS_KEY', ''))}", flush=True)
    signal.sigwait([signal.SIGTERM])
    for _ in range(int(sys.argv[1]) * 20):
        print("saving " * 200, flush=True)
        time.sleep(0.05)
    pathlib.Path(__file__).with_name(f"saved-{rank}").touch()
"""
# As a sitecustomize, it keeps the probe for network interfaces alive after it has answered.
SLOW_PROBE = """
    import atexit, os, time
    if "HOROVOD_PROBE_SETTINGS" in os.environ:
        atexit.register(time.sleep, 600)
"""


@pytest.fixture
def rank(tmp_path):
    return (sys.executable, write(tmp_path / "rank.py", RANK))


def horovodrun(backend, *command, env=None):
    """In a process group of its own, as a shell starts it."""
    return Command("setsid", "horovodrun", backend, "-np", 2, *command, env=env)


def press_ctrl_c(running):
    os.killpg(running.process.pid, signal.SIGINT)


def ended(running):
    """Its result, once it has ended and left no process."""
    family = running.descendants()
    wait_until(lambda: not is_alive(running.process))
    psutil.wait_procs(family, timeout=2)  # Python's resource tracker ends just after its parent.
    assert len(family) >= 4 and not any(map(is_alive, family)), running.output()
    return running.result()


def saved(directory):
    return sorted(path.name for path in directory.glob("saved-*")) == ["saved-0", "saved-1"]


@both
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["ctrl_c", "sigterm"])
def test_a_stop_during_a_step_of_ten_seconds_ends_in_a_checkpoint(tmp_path, backend, number):
    job, slow = Job(tmp_path), "--pre_allreduce_callbacks=tests.support.callbacks:slow"
    command = (sys.executable, "-m", "harness.bert_pretrain", *job.flags(slow))
    with horovodrun(backend, *command, env={"STEP_SECONDS": "10"}) as running:
        running.wait_for("a slow step begins", 2)
        running.descendants()
        press_ctrl_c(running) if number == signal.SIGINT else running.process.terminate()
        ended(running).fails("stopped training at step 1, which is saved", status=128 + number)
    assert job.out.steps() == [1] and job.out.tensors()["global_step"] == 1


@both
@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGUSR1])
def test_a_program_behind_a_shell_script_saves_on_any_stop_signal(tmp_path, rank, backend, number):
    with horovodrun(backend, "sh", "-c", '"$@"; echo done', "sh", *rank, 0) as running:
        running.wait_for("ready", 2)
        running.descendants()
        os.killpg(running.process.pid, number)
        assert ended(running).status == 128 + number
    assert saved(tmp_path)


@both
def test_ranks_save_when_every_process_is_signalled_and_the_output_is_gone(tmp_path, rank, backend):
    pipeline = ("sh", "-c", '"$@" 2>&1 | cat', "sh", "horovodrun", backend, "-np", 2)
    with Command(*pipeline, *rank, 3) as running:
        running.wait_for("ready", 2)
        family = running.descendants()
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()
        wait_until(lambda: not any(map(is_alive, family)))
    assert saved(tmp_path)


@both
@pytest.mark.parametrize("how", ["second_ctrl_c", "timeout", "sigkill"])
def test_ranks_that_do_not_end_are_killed(tmp_path, rank, backend, how):
    env = {"HOROVOD_STOP_TIMEOUT_SECONDS": "1"} if how == "timeout" else {}
    with horovodrun(backend, *rank, 200, env=env) as running:
        running.wait_for("ready", 2)
        family = running.descendants()
        running.process.kill() if how == "sigkill" else press_ctrl_c(running)
        if how == "second_ctrl_c":
            time.sleep(1.5)
            assert all(map(is_alive, family))
            press_ctrl_c(running)
        wait_until(lambda: not any(map(is_alive, family)))
        assert running.result().status != 0
    assert not list(tmp_path.glob("saved-*"))


@both
def test_it_exits_like_the_rank_that_failed(backend):
    line = '[ "$HOROVOD_RANK$OMPI_COMM_WORLD_RANK" = 1 ] && exit 3; sleep 600'
    horovodrun(backend, "sh", "-c", line).result().fails(status=3)
    horovodrun(backend, "no-such-program").result().fails("cannot run no-such-program", status=127)
    horovodrun(backend, "true").result().ok()


def test_a_rank_keeps_the_descriptor_that_mpich_gives_it():
    supervised = (sys.executable, supervisor.__file__, "--", "sh", "-c", "echo kept >&9")
    Command("sh", "-c", '"$@" 9>&1', "sh", *supervised).result().ok().says("kept")


def assert_in_no_command_line(processes):
    lines = [" ".join(process.cmdline()) for process in filter(is_alive, processes)]
    assert any("rank.py" in line for line in lines) and not any(SECRET in line for line in lines)


@both
def test_the_environment_reaches_the_ranks_but_no_command_line(rank, backend):
    env = {"AWS_SECRET_ACCESS_KEY": SECRET}
    with horovodrun(backend, "--verbose", *rank, 0, env=env) as running:
        running.wait_for(f"ready {len(SECRET)}", 2)
        assert_in_no_command_line(running.descendants())
        assert SECRET not in running.output()


def test_a_gloo_job_on_one_host_listens_only_on_loopback(job):
    with job.start_ranks(2, *job.endless) as running:
        running.wait_for(job.third_step)
        sockets = [
            x for p in (running.process, *running.descendants()) for x in p.net_connections()
        ]
    assert "LISTEN" in {x.status for x in sockets}
    assert {x.laddr.ip for x in sockets} == {"127.0.0.1"}


@pytest.mark.parametrize("probes", [False, True])
def test_a_rank_on_another_host_gets_the_environment_and_the_stop(tmp_path, rank, probes):
    site = write(tmp_path / "site/sitecustomize.py", SLOW_PROBE).parent
    env = {"AWS_SECRET_ACCESS_KEY": SECRET, "PYTHONPATH": str(site)}
    with Hosts(tmp_path) as hosts:
        # Without that option, horovodrun first asks each host for its network interfaces.
        launcher = [
            x for x in hosts.on_both() if not (probes and x in ("--network-interface", LINK))
        ]
        with Command(*launcher, *rank, 6, env=env) as running:
            running.wait_for(f"ready {len(SECRET)}", 2)
            assert_in_no_command_line(running.descendants())
            running.process.terminate()
            assert ended(running).status == 128 + signal.SIGTERM
    assert saved(tmp_path)
