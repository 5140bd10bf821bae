"""Kills a 2-rank job at seeded random moments. Each chain of restarts must end bit-equal.

python -m benchmarks.fault_drill [--kills=100] [--seed=0] [--model=resnet] [--data_order=shared]
"""

import argparse
import collections
import contextlib
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks import common

STEPS = 120
_PATIENCE_SECONDS = 180
_HOROVODRUN = Path(sys.executable).with_name("horovodrun")


def _bert(directory: Path) -> list[str]:
    for shard, count in enumerate((150, 40, 7)):
        (directory / f"data/part-{shard}").write_bytes(common.small_records(count))
    job = common.small_job(directory)
    return [*common.PRETRAIN, *job, f"--input_files_dir={directory / 'data'}"]


def _resnet(directory: Path) -> list[str]:
    for shard, count in enumerate((50, 40, 7)):
        (directory / f"data/train-{shard}").write_bytes(common.image_records(count, 20, 16))
    return [
        *(*common.RESNET, "--mode=train", f"--data_dir={directory / 'data'}", "--seed=1"),
        *("--arch=resnet20", "--image_size=8", "--batch_size=4", "--mixup=0.2"),
        *("--display_every=1", "--log_filename=dllog.json"),
    ]


_JOBS = {"bert": _bert, "resnet": _resnet}


class Fault(NamedTuple):
    moment: str
    victim: str
    signal: signal.Signals


class Drill:
    def __init__(self, directory: Path, seed: int, model: str, data_order: str) -> None:
        self._directory, self._rng = directory, random.Random(seed)
        self.faults: collections.Counter[Fault] = collections.Counter()
        self.torn_saves = 0
        (directory / "data").mkdir()
        self._command = [
            *(str(_HOROVODRUN), "--gloo", "-np", "2", *_JOBS[model](directory)),
            f"--num_train_steps={STEPS}",
            "--num_accumulation_steps=2",
            "--save_checkpoints_steps=4",
            "--keep_checkpoint_max=2",
            "--noamp",
            f"--data_order={data_order}",
        ]

    def chain(self, name: str, total_kills: int) -> bytes:
        """Restarts a job until it finishes, and returns the bytes of its last checkpoint."""
        output_dir = self._directory / name
        while not self._attempt(output_dir, disturb=self.faults.total() < total_kills):
            pass
        return (output_dir / f"model.ckpt-{STEPS}.data-00000-of-00001").read_bytes()

    def _attempt(self, output_dir: Path, disturb: bool) -> bool:
        """Whether the job finished."""
        log_path = self._directory / "output.txt"
        with log_path.open("w") as log:
            command = [*self._command, f"--output_dir={output_dir}"]
            launcher = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT)
        struck, family = False, []
        try:
            if disturb:
                fault = self._draw()
                family = self._await(fault.moment, launcher, output_dir)
                struck = self._strike(fault, launcher, family)
            status = launcher.wait(_PATIENCE_SECONDS)
            _wait_until(lambda: not any(map(_is_alive, family)))
        finally:
            for process in filter(_is_alive, [*family, launcher]):
                process.kill()
        if status and not struck:
            sys.exit(f"the job failed by itself:\n{log_path.read_text()[-3000:]}")
        self.torn_saves += any(output_dir.glob(".sav*"))
        return status == 0

    def _draw(self) -> Fault:
        return Fault(
            self._rng.choices(("starting", "training", "saving"), (1, 5, 4))[0],
            self._rng.choice(("rank 0", "rank 1", "launcher")),
            self._rng.choice((signal.SIGKILL, signal.SIGTERM)),
        )

    def _await(self, moment: str, launcher: psutil.Popen, output_dir: Path) -> list[psutil.Process]:
        """Returns at the moment to strike, with the launcher's descendants."""

        def unless_ended(condition: Callable[[], bool]) -> None:
            _wait_until(lambda: launcher.poll() is not None or condition())

        log_path = output_dir / "dllog.json"
        steps, fraction = self._rng.randint(1, 12), self._rng.random()
        wanted = len(common.logged_steps(output_dir)) + steps
        unless_ended(lambda: len(_ranks(_descendants(launcher))) == 2)
        family = _descendants(launcher)
        if moment == "starting":
            time.sleep(8 * fraction)
            return family
        unless_ended(lambda: log_path.exists() and len(common.logged_steps(output_dir)) >= wanted)
        if moment == "saving":
            _wait_until(
                lambda: launcher.poll() is not None or (output_dir / ".saving").exists(), 1e-3
            )
        time.sleep(fraction * (0.01 if moment == "saving" else 0.05))
        return family

    def _strike(self, fault: Fault, launcher: psutil.Popen, family: list[psutil.Process]) -> bool:
        victim = {"launcher": launcher, **_ranks(family)}.get(fault.victim)
        if victim is None or not _is_alive(victim):
            return False
        with contextlib.suppress(psutil.NoSuchProcess):
            victim.send_signal(fault.signal)
        self.faults[fault] += 1
        return True


def _descendants(process: psutil.Process) -> list[psutil.Process]:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.children(recursive=True)
    return []


def _ranks(family: list[psutil.Process]) -> dict[str, psutil.Process]:
    found = {}
    for process in family:
        with contextlib.suppress(psutil.Error):
            if (
                process.cmdline()[:2] == [sys.executable, "-m"]
                and "HOROVOD_RANK" in process.environ()
            ):
                found[f"rank {process.environ()['HOROVOD_RANK']}"] = process
    return found


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _wait_until(condition: Callable[[], bool], pause: float = 0.05) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"the job hung for {_PATIENCE_SECONDS} s")
        time.sleep(pause)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", choices=_JOBS, default="bert")
    parser.add_argument("--data_order", choices=("sharded", "shared"), default="sharded")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        drill = Drill(Path(scratch), arguments.seed, arguments.model, arguments.data_order)
        expected = drill.chain("undisturbed", total_kills=0)
        equal: list[bool] = []
        while drill.faults.total() < arguments.kills:
            equal.append(drill.chain(f"chain-{len(equal)}", arguments.kills) == expected)
            verdict = "bit-equal" if equal[-1] else "DIFFERENT"
            print(f"chain {len(equal)}: {verdict}; {drill.faults.total()} kills so far", flush=True)
    for fault, count in sorted(drill.faults.items()):
        print(f"{count:>4}  {fault.signal.name} to {fault.victim} while {fault.moment}")
    print(f"{drill.torn_saves} kills left a half-written checkpoint.")
    print(f"{sum(equal)} of {len(equal)} chains ended bit-equal.")
    sys.exit(not all(equal))


if __name__ == "__main__":
    main()
