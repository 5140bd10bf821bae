"""Signals, dead and frozen ranks, restarts and the lock."""

import re
import signal
import sys

import pytest

from tests.extended.test_fault_drill import check_restarts
from tests.support.processes import Command, is_alive, wait_until

pytestmark = pytest.mark.faults

LAUNCH = (sys.executable, "-m", "harness.launch", "--gloo")


def stopped_at(result):
    return [int(step) for step in re.findall(r"stopped training at step (\d+)", result.output)]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_saves_and_the_run_resumes_exactly(some_job, number):
    job = some_job
    flags = (*job.endless, "--num_accumulation_steps=3")
    with job.start(*flags) as running:
        running.wait_for(job.third_step)
        running.process.send_signal(number)
        result = running.result().fails(number.name, status=128 + number)
    (step,) = stopped_at(result)
    assert job.out.steps() == [step]
    for out in ("out", "straight"):
        job.run(*flags, f"--num_train_steps={step + 2}", out=out)
    assert job.out.bits() == job.output("straight").bits()


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("target", "number"), [(1, signal.SIGUSR1), (0, signal.SIGINT), ("launcher", signal.SIGTERM)]
)
def test_a_signal_to_any_rank_stops_all_at_one_step(some_job, target, number):
    job = some_job
    with job.start_ranks(2, *job.endless) as running:
        running.wait_for(job.third_step)
        (running.process if target == "launcher" else running.rank(target)).send_signal(number)
        result = running.result()
    assert result.status != 0
    assert set(stopped_at(result)) == set(job.out.steps()) == {job.out.column("step")[-1]}


@pytest.mark.ranks
def test_a_frozen_rank_is_named_within_the_time_out(job):
    flags = (*job.endless, "--rank_timeout_secs=20", "--save_checkpoints_steps=5")
    with job.start_ranks(2, *flags) as running:
        running.wait_for("Saved")
        frozen = running.rank(1)
        frozen.suspend()
        result = running.result()
    assert result.status != 0
    result.says("no progress for 20 s (--rank_timeout_secs)", f"1 (process {frozen.pid}) is frozen")
    assert job.out.steps()


@pytest.mark.ranks
def test_a_dead_rank_is_named_and_the_launcher_restarts_the_job(some_job):
    job = some_job
    launcher = (*LAUNCH, "--max_restarts", "2")
    with job.start_ranks(
        2, *job.endless, "--save_checkpoints_steps=5", launcher=launcher
    ) as running:
        running.wait_for("Saved")
        victim = running.rank(1)
        victim.kill()
        running.wait_for("attempt : 2")
        ranks = [running.rank(0), running.rank(1)]
        running.process.terminate()
        result = running.result()
    result.says("Process 1 exit with status code 137", "restart 1 of 2", "Resuming from")
    # On a busy machine, horovodrun may end rank 0 before that has spoken.
    if "Process 0 exit with status code 143" not in result.output.partition("restart 1 of 2")[0]:
        result.says(f"rank 1 (process {victim.pid}) has died")
    assert result.status == 128 + signal.SIGTERM and "restart 2" not in result.output
    assert not any(map(is_alive, ranks))
    assert job.out.steps()[-1] == job.out.column("step")[-1]


@pytest.mark.ranks
def test_the_launcher_gives_up_on_bad_input_and_after_its_restarts(job):
    launcher = (*LAUNCH, "--max_restarts=2", "--restart_delay_secs=0")
    result = job.start_ranks(2, "--max_seq_length=9", launcher=launcher).result()
    assert result.status == 2 and "restart 1" not in result.output
    result = Command(*launcher, "-np", "1", "false").result()
    assert result.says("restart 2 of 2", "failed after 2 restart(s)").status == 1


def test_a_second_job_is_refused_and_a_killed_one_leaves_no_lock(job):
    with job.start(
        *job.endless, "--display_loss_steps=100000", "--save_checkpoints_steps=0"
    ) as first:
        first.wait_for("Iteration: 1 ")
        job.attempt().fails("another job is running")
        first.process.kill()
        wait_until(lambda: not is_alive(first.process))
    job.run()
    assert job.out.steps() == [12]


@pytest.mark.ranks
def test_a_short_fault_drill(tmp_path):
    check_restarts(tmp_path, "bert", kills=3, seed=3)
