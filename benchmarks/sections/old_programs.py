"""Public TF1 programs, unmodified, against TensorFlow 1.15: their speed and their exports."""

import contextlib
import json
import re
import shutil
import statistics
import sys
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import contest, processes
from benchmarks.bench import PEERS, Bench
from benchmarks.contest import OLD
from benchmarks.figures import Figure, ratios, single
from benchmarks.processes import Command, Failure
from benchmarks.tf1_programs.programs import DLLOGGER, PROGRAMS
from benchmarks.tf1_programs.served import SERVED, Served
from benchmarks.tf1_programs.usual_sizes import TIMED, sized
from benchmarks.tf1_programs.workspace import TIMEOUT_SECONDS, Workspace, arguments

_TUNED, _UNTUNED = "harness.legacy", "--notune"
_TOLERANCE = 1e-4
# The size that is fed for a dimension of unknown size, other than the batch.
_UNKNOWN_SIZE = 9
# The runtimes of a frozen graph, and the value of TF_ENABLE_ONEDNN_OPTS in today's TensorFlow.
_RUNTIMES = {"1.15": "", "oneDNN on": "1", "oneDNN off": "0"}


def failed(name: str, error: Failure) -> Figure:
    """Returns a figure that misses its target, for a program that failed while others may not."""
    return single(f"{name}: {str(error).splitlines()[-1]}", 0, at_least=1)


def old_scripts(setup: Bench) -> Iterator[Figure]:
    """Times an update of each program under `harness.legacy`, with and without its tuning."""
    names = ["gcn"] if setup.quick else setup.chosen(TIMED)
    space, pacer = Workspace.of(setup), PEERS / "pacer.py"
    commands: dict[str, Command] = {
        OLD: [space.old_python, pacer],
        _TUNED: processes.program("legacy", pacer),
        _UNTUNED: processes.program("legacy", _UNTUNED, pacer),
    }
    tuned, untuned = [], []
    for name in names:
        seconds = _update_seconds(setup, space, name, commands)
        tuned.append(ratios(seconds[OLD], seconds[_TUNED]))
        untuned.append(ratios(seconds[OLD], seconds[_UNTUNED]))
        yield Figure(f"{name}: an update on {OLD}, s", seconds[OLD], form=".3f")
        yield Figure(f"{name}: speed against that", tuned[-1], 1)
        yield Figure(f"{name}: the same with {_UNTUNED}", untuned[-1])
    means = [list(map(statistics.geometric_mean, zip(*x, strict=True))) for x in (tuned, untuned)]
    yield Figure("Geometric mean", means[0], 1.5)
    yield Figure(f"The same with {_UNTUNED}", means[1])


def _update_seconds(
    setup: Bench, space: Workspace, name: str, commands: Mapping[str, Command]
) -> dict[str, list[float]]:
    """Returns the mean seconds from one update of a program to the next, by command and round."""
    program, updates = sized(name), TIMED[name][0]

    def warmed_up(side: str) -> contest.Contestant:
        folder, env = space.lay_out(program, side != OLD, place := setup.directory())
        command = [*commands[side], *arguments(program.command, place)]
        job = stack.enter_context(contest.Contestant(command, cwd=folder, env=env))
        job.steps(max(2, updates))
        return job

    for source in (program.source, DLLOGGER):
        space.checkout(source)
    with contextlib.ExitStack() as stack:
        with ThreadPoolExecutor(2) as pool:
            jobs = dict(zip(commands, pool.map(warmed_up, commands), strict=True))
        return contest.step_seconds(jobs, updates, setup.rounds(5))


def old_finished(setup: Bench) -> Iterator[Figure]:
    """Runs all commands of each program to their end under `harness.legacy`, and times them.

    It leaves out the programs that train for a long time.
    """
    space = Workspace.of(setup)
    for name in setup.chosen([name for name, x in PROGRAMS.items() if not x.is_long]):
        began = time.monotonic()
        try:
            space.finish(name)
            yield single(f"{name}: s", time.monotonic() - began, None, TIMEOUT_SECONDS, ".0f")
        except Failure as error:
            yield failed(name, error)


def old_exports(setup: Bench) -> Iterator[Figure]:
    """Freezes the checkpoints that the programs save on TensorFlow 1.15, and compares outputs.

    Each GraphDef runs in TensorFlow 1.15, and in today's with oneDNN on and off. The reference is
    the program's own graph in 1.15.
    """
    names, space, frozen = setup.chosen(SERVED), Workspace.of(setup), []
    for name in names:
        try:
            frozen.append(_freeze(space, name))
        except Failure as error:
            yield failed(name, error)
    for runtime, onednn in {"original": "", **_RUNTIMES}.items():
        python = sys.executable if onednn else space.old_python
        which = "original" if runtime == "original" else "frozen"
        env = {"TF_ENABLE_ONEDNN_OPTS": onednn} if onednn else {}
        # It names each graph that cannot run, which belongs in the section's log.
        print(processes.run([python, PEERS / "serve.py", which, runtime, *frozen], env).output)
    for folder in frozen:
        checked = json.loads((folder / "model.pb.json").read_text())["compared_with"]
        for runtime in _RUNTIMES:
            label = f"{folder.name}, which freeze checked against {checked}: {runtime}"
            yield single(label, _output_gap(folder, runtime), None, _TOLERANCE, ".0e")


def _freeze(space: Workspace, name: str) -> Path:
    """Returns a new folder with the export, random inputs for it, and a job for `serve.py`."""
    served, folder = SERVED[name], space.work / "exports" / name
    program = served.program or name
    directory = space.work / "runs" / program / "kept/code" / PROGRAMS[program].folder
    trained = [prefix for prefix in space.checkpoints(program) if "export_" not in prefix]
    source = str(directory / served.source) if served.source else trained[-1]
    graph = source if source.endswith(".pb") else f"{source}.meta"
    if served.restored is not None:
        graph = str(space.work / "results" / program / f"restored-{served.restored}.meta")
    shutil.rmtree(folder, ignore_errors=True)
    flags = [f"--output_node_names={served.outputs}", *served.flags.format(restored=graph).split()]
    processes.run_program("freeze", *flags, checkpoint=source, output_file=folder / "model.pb")
    described = json.loads((folder / "model.pb.json").read_text())
    job: dict[str, Any] = {"graph": graph, "checkpoint": source, "directory": str(directory)}
    job |= {"settings": served.settings, "is_single": served.is_single}
    for kind in ("inputs", "outputs"):
        names = (x["name"] for x in described[kind])
        job[kind] = [{"frozen": name, "original": _unfrozen(name)} for name in names]
    (folder / "job.json").write_text(json.dumps(job))
    rng = np.random.default_rng(1)
    np.savez(folder / "inputs", **{x["name"]: _input(x, served, rng) for x in described["inputs"]})
    return folder


def _unfrozen(name: str) -> str:
    """Returns the name that a frozen graph's input or output has in the original graph."""
    name = name.replace("StagingArea_get", "IteratorGetNext")  # Only training stages its input.
    return re.sub(r"^(IteratorGetNext|.*DequeueMany|batch)_(\d+)$", r"\1:\2", name)


def _input(spec: dict[str, Any], served: Served, rng: np.random.Generator) -> Any:
    """Returns a valid random value for an input that an export's manifest describes."""
    first, *rest = spec["shape"]
    shape, name = [first or 2, *(size or _UNKNOWN_SIZE for size in rest)], _unfrozen(spec["name"])
    if spec["dtype"] == "string":
        return rng.choice(["ba", "be", "di", "a", "b", "never seen"], shape)
    if spec["dtype"].startswith("float"):
        return rng.random(shape).astype(spec["dtype"])
    if name in served.lengths:
        lengths = rng.integers(1, _UNKNOWN_SIZE, shape).astype(spec["dtype"])
        lengths.flat[0] = _UNKNOWN_SIZE
        return lengths
    high = 256 if spec["dtype"] == "uint8" else served.ids.get(name, 2)
    return rng.integers(high, size=shape).astype(spec["dtype"])


def _output_gap(folder: Path, runtime: str) -> float:
    """Returns the largest difference from the original in any output, over its largest value."""
    if not all((folder / f"{name}.npz").exists() for name in ("original", runtime)):
        return np.inf
    expected, found = (np.load(folder / f"{name}.npz") for name in ("original", runtime))

    def gap(a: Any, b: Any) -> float:
        if a.shape != b.shape or a.dtype.kind != "f":
            return 0 if np.array_equal(a, b) else np.inf
        return float(np.abs(a - b).max() / (np.abs(a).max() or 1))

    return float(np.max([gap(expected[name], found[name]) for name in expected]))
