"""Public TF1 programs, unmodified: under `harness.legacy`, and on TensorFlow 1.15."""

import contextlib
import functools
import shlex
import statistics
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import common, contest
from benchmarks.bench import HERE, Bench, Command
from benchmarks.figures import Figure, ratios
from benchmarks.tf1_programs import bench as programs
from benchmarks.tf1_programs.programs import DLLOGGER
from benchmarks.tf1_programs.usual_sizes import TIMED

OLD, TUNED, UNTUNED = "TensorFlow 1.15", "harness.legacy", "--notune"
_PACER = HERE / "tf1_programs/pacer.py"


def old_scripts(setup: Bench) -> list[Figure]:
    """Unmodified TF1 training programs under harness.legacy, against TensorFlow 1.15"""
    installed = programs.Bench(common.CACHE / "tf1_programs", setup.paths["repositories"])
    legacy: Command = [sys.executable, "-m", "harness.legacy"]
    sides: dict[str, Command] = {
        OLD: [installed.old_python, _PACER, "theirs"],
        TUNED: [*legacy, _PACER, "ours"],
        UNTUNED: [*legacy, UNTUNED, _PACER, "ours"],
    }
    figures: list[Figure] = []
    speeds: dict[str, list[list[float]]] = {TUNED: [], UNTUNED: []}
    for name in ["gcn"] if setup.quick else TIMED:
        seconds = update_seconds(installed, name, sides, setup.directory(), setup.rounds(5))
        for side, found in speeds.items():
            found.append(ratios(seconds[OLD], seconds[side]))
        figures += [
            Figure(f"{name}: an update on {OLD}, s", seconds[OLD], digits=3),
            Figure(f"{name}: speed against that", speeds[TUNED][-1], 1),
            Figure(f"{name}: the same with {UNTUNED}", speeds[UNTUNED][-1]),
        ]
    means = {
        side: list(map(statistics.geometric_mean, zip(*found, strict=True)))
        for side, found in speeds.items()
    }
    return [
        *figures,
        Figure("Geometric mean", means[TUNED], 1.5),
        Figure(f"The same with {UNTUNED}", means[UNTUNED]),
    ]


def update_seconds(
    installed: programs.Bench, name: str, sides: Mapping[str, Command], scratch: Path, rounds: int
) -> dict[str, list[float]]:
    """The mean of each round's updates, with all that the program does between them."""
    program, updates = TIMED[name]

    def measure(job: contest.Contestant) -> float:
        return statistics.mean(job.steps(updates))

    def warmed_up(place: Path, side: str) -> contest.Contestant:
        folder, env = installed.lay_out(program, side != OLD, place)
        words = [x.replace("{data}", f"{place}/data") for x in shlex.split(program.commands[0])]
        job = stack.enter_context(contest.Contestant([*sides[side], *words], cwd=folder, env=env))
        job.steps(max(2, updates))
        return job

    for source in (program.source, DLLOGGER):
        installed.checkout(source)
    with contextlib.ExitStack() as stack:
        with ThreadPoolExecutor(2) as pool:
            jobs = list(pool.map(warmed_up, [scratch / str(n) for n in range(len(sides))], sides))
        measures = (functools.partial(measure, job) for job in jobs)
        return contest.alternate(dict(zip(sides, measures, strict=True)), rounds)
