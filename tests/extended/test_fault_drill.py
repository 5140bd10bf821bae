"""Kills a 2-rank job at seeded random moments, and checks that its restarts end bit-equal.

DRILL_KILLS sets the number of kills in each test, and DRILL_SEED the seed.
"""

import collections
import contextlib
import os
import random
import signal
import sys
import time
from typing import NamedTuple

import psutil
import pytest

from benchmarks import synthetic
from benchmarks.processes import logged_steps, program
from tests.support.processes import PATIENCE, Command, is_alive, wait_until

pytestmark = [pytest.mark.ranks, pytest.mark.faults]

STEPS = 120


def bert(directory):
    for shard, count in enumerate((150, 40, 7)):
        (directory / f"data/part-{shard}").write_bytes(synthetic.small_records(count))
    job = synthetic.small_job(directory)
    return program("bert_pretrain", *job, input_files_dir=directory / "data")


def resnet(directory):
    for shard, count in enumerate((50, 40, 7)):
        (directory / f"data/train-{shard}").write_bytes(synthetic.image_records(count, 20, 16))
    return [
        *program("resnet", "--mode=train", "--seed=1", data_dir=directory / "data"),
        *("--arch=resnet20", "--image_size=8", "--batch_size=4", "--mixup=0.2"),
        *("--display_every=1", "--log_filename=dllog.json"),
    ]


JOBS = {"bert": bert, "resnet": resnet}


class Fault(NamedTuple):
    """When a signal is sent, and to which process."""

    moment: str
    victim: str
    signal: signal.Signals


class Drill:
    """Launches one job again and again, and counts the signals that it sends to it."""

    def __init__(self, directory, seed, model, data_order):
        self._directory, self._rng = directory, random.Random(seed)
        self.faults, self.torn_saves = collections.Counter(), 0
        (directory / "data").mkdir()
        self._command = [
            *("horovodrun", "--gloo", "-np", "2", *JOBS[model](directory), "--noamp"),
            *(f"--num_train_steps={STEPS}", "--num_accumulation_steps=2"),
            *("--save_checkpoints_steps=4", "--keep_checkpoint_max=2"),
            f"--data_order={data_order}",
        ]

    def chain(self, name, total_kills):
        """Restarts a job until it finishes, and returns the bytes of its last checkpoint."""
        output_dir = self._directory / name
        while not self._attempt(output_dir, disturb=self.faults.total() < total_kills):
            pass
        return (output_dir / f"model.ckpt-{STEPS}.data-00000-of-00001").read_bytes()

    def _attempt(self, output_dir, disturb):
        """Launches the job once, and returns whether it finished."""
        with Command(*self._command, f"--output_dir={output_dir}") as job:
            was_signalled = disturb and self._signal(job, output_dir)
            # The launcher and the ranks must all end by themselves.
            family = [job.process, *job.descendants()]
            wait_until(lambda: not any(map(is_alive, family)))
            result = job.result()
        assert was_signalled or not result.status, f"it failed by itself:\n{result.output}"
        self.torn_saves += any(output_dir.glob(".sav*"))
        return result.status == 0

    def _signal(self, job, output_dir):
        """Sends a random signal at a random moment, and returns whether its victim was alive."""
        fault = Fault(
            self._rng.choices(("starting", "training", "saving"), (1, 5, 4))[0],
            self._rng.choice(("rank 0", "rank 1", "launcher")),
            self._rng.choice((signal.SIGKILL, signal.SIGTERM)),
        )
        self._wait_for(fault.moment, job, output_dir)
        victim = {"launcher": job.process, **ranks_of(job)}.get(fault.victim)
        if victim is None or not is_alive(victim):
            return False
        with contextlib.suppress(psutil.NoSuchProcess):
            victim.send_signal(fault.signal)
        self.faults[fault] += 1
        return True

    def _wait_for(self, moment, job, output_dir):
        """Returns at a random time within that phase of the job, or once the job has ended."""

        def unless_ended(condition, pause=0.05):
            deadline = time.monotonic() + PATIENCE
            while is_alive(job.process) and not condition():
                assert time.monotonic() < deadline, f"it hangs:\n{job.output()}"
                time.sleep(pause)

        steps, fraction = self._rng.randint(1, 12), self._rng.random()
        wanted = len(logged_steps(output_dir)) + steps
        unless_ended(lambda: len(ranks_of(job)) == 2)
        if moment != "starting":
            unless_ended(lambda: len(logged_steps(output_dir)) >= wanted)
        if moment == "saving":
            unless_ended((output_dir / ".saving").exists, pause=1e-3)
        time.sleep(fraction * {"starting": 8, "training": 0.05, "saving": 0.01}[moment])


def ranks_of(job):
    """Returns the processes of a job's running ranks, by the names that `Fault.victim` uses."""
    found = {}
    for process in job.descendants():
        with contextlib.suppress(psutil.Error):
            rank = process.environ().get("HOROVOD_RANK")
            if rank and process.cmdline()[:2] == [sys.executable, "-m"]:
                found[f"rank {rank}"] = process
    return found


def check_restarts(directory, model, kills, seed, data_order="sharded"):
    """Checks that every chain of restarts ends with the checkpoint of an undisturbed run."""
    drill, chains = Drill(directory, seed, model, data_order), 0
    expected = drill.chain("undisturbed", total_kills=0)
    while drill.faults.total() < kills:
        chains += 1
        is_equal = drill.chain(f"chain-{chains}", kills) == expected
        assert is_equal, f"chain {chains} ended with other weights, after {dict(drill.faults)}"
    for fault, count in sorted(drill.faults.items()):
        print(f"{count:>4}  {fault.signal.name} to {fault.victim} while {fault.moment}")
    print(f"{chains} chains ended bit-equal; {drill.torn_saves} kills left a half-written save.")


@pytest.mark.parametrize(
    ("model", "data_order"), [("bert", "sharded"), ("bert", "shared"), ("resnet", "sharded")]
)
def test_a_job_that_is_killed_at_random_ends_bit_equal(tmp_path, model, data_order):
    kills, seed = int(os.getenv("DRILL_KILLS", "10")), int(os.getenv("DRILL_SEED", "0"))
    check_restarts(tmp_path, model, kills, seed, data_order)
