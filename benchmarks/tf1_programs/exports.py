"""Freezes the checkpoints that the programs leave on TensorFlow 1.15, and compares the outputs.

python -m benchmarks.tf1_programs.exports WORK_DIR [EXPORT...] [--repositories=DIR]

Each GraphDef runs in TensorFlow 1.15, and in today's with oneDNN on and off, beside the program's
own graph in 1.15.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import common
from benchmarks.tf1_programs.bench import Bench
from benchmarks.tf1_programs.programs import PROGRAMS
from benchmarks.tf1_programs.served import SERVED, Served

_TOLERANCE, _OPEN_SIDE = 1e-4, 9
_SERVE = Path(__file__).with_name("serve.py")
_RUNTIMES = {"1.15": {}, "oneDNN on": {"TF_ENABLE_ONEDNN_OPTS": "1"}}
_RUNTIMES["oneDNN off"] = {"TF_ENABLE_ONEDNN_OPTS": "0"}


def freeze(bench: Bench, name: str, folder: Path) -> str | None:
    """Leaves the export, its inputs and a job for `serve.py` there. Returns any refusal."""
    served = SERVED[name]
    program = served.program or name
    directory = bench.work / "runs" / program / "kept/code" / PROGRAMS[program].folder
    trained = [prefix for prefix in bench.checkpoints(program) if "export_" not in prefix]
    source = str(directory / served.source) if served.source else trained[-1]
    graph = source if source.endswith(".pb") else f"{source}.meta"
    if served.restored is not None:
        graph = str(bench.work / "results" / program / f"restored-{served.restored}.meta")
    shutil.rmtree(folder, ignore_errors=True)
    flags = [f"--checkpoint={source}", f"--output_node_names={served.outputs}"]
    flags += [f"--output_file={folder / 'model.pb'}", *served.flags.format(restored=graph).split()]
    command = [sys.executable, "-m", "harness.freeze", *flags]
    if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
        return done.stderr.splitlines()[-1]
    described = json.loads((folder / "model.pb.json").read_text())
    job: dict[str, Any] = {"graph": graph, "checkpoint": source, "directory": str(directory)}
    for side in ("inputs", "outputs"):
        names = (end["name"] for end in described[side])
        job[side] = [{"frozen": name, "original": _before_freezing(name)} for name in names]
    (folder / "job.json").write_text(
        json.dumps({**job, "settings": served.settings, "is_single": served.is_single})
    )
    random = np.random.default_rng(1)
    np.savez(
        folder / "inputs", **{x["name"]: _input(x, served, random) for x in described["inputs"]}
    )
    return None


def _before_freezing(name: str) -> str:
    name = name.replace("StagingArea_get", "IteratorGetNext")  # Only training stages its input.
    return re.sub(r"^(IteratorGetNext|.*DequeueMany|batch)_(\d+)$", r"\1:\2", name)


def _input(end: dict[str, Any], served: Served, random: np.random.Generator) -> Any:
    first, *rest = end["shape"]
    shape = [first or 2, *(side or _OPEN_SIDE for side in rest)]
    name = _before_freezing(end["name"])
    if end["dtype"] == "string":
        return random.choice(["ba", "be", "di", "a", "b", "never seen"], shape)
    if end["dtype"].startswith("float"):
        return random.random(shape).astype(end["dtype"])
    if name in served.lengths:
        lengths = random.integers(1, _OPEN_SIDE, shape).astype(end["dtype"])
        lengths.flat[0] = _OPEN_SIDE
        return lengths
    high = 256 if end["dtype"] == "uint8" else served.ids.get(name, 2)
    return random.integers(high, size=shape).astype(end["dtype"])


def difference(folder: Path, runtime: str) -> float:
    """Of the worst output, relative to its largest value."""
    if not all((folder / f"{name}.npz").exists() for name in ("original", runtime)):
        return np.inf
    expected, found = (np.load(folder / f"{name}.npz") for name in ("original", runtime))

    def gap(a: Any, b: Any) -> float:
        if a.shape != b.shape or a.dtype.kind != "f":
            return 0 if np.array_equal(a, b) else np.inf
        return float(np.abs(a - b).max() / (np.abs(a).max() or 1))

    return float(np.max([gap(expected[name], found[name]) for name in expected]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("names", nargs="*", metavar="EXPORT", help=", ".join(SERVED))
    parser.add_argument("--repositories", type=Path, help="Git directories, as OWNER/NAME.")
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.names) - set(SERVED):
        parser.error(f"there is no export {min(unknown)}")
    bench = Bench(arguments.work, arguments.repositories)
    folders = {name: bench.work / "exports" / name for name in arguments.names or SERVED}
    refusals = {name: freeze(bench, name, folder) for name, folder in folders.items()}
    frozen = [folders[name] for name in folders if not refusals[name]]
    runs = [("original", "original", {}), *(("frozen", *pair) for pair in _RUNTIMES.items())]
    for side, runtime, setting in runs:
        python = sys.executable if setting else bench.old_python
        command = [python, _SERVE, side, runtime, *frozen]
        done = subprocess.run(
            command, env={**os.environ, **setting}, capture_output=True, text=True
        )
        if done.returncode:
            raise common.Failure.of(command, done.stderr)
        print(done.stdout, end="", file=sys.stderr)
    print(f"| Export | {' | '.join(_RUNTIMES)} | Checked against |\n|---|---|---|---|---|")
    met = 0
    for name, folder in folders.items():
        if refusals[name]:
            print(f"| {name} | {refusals[name]} | | | |")
            continue
        gaps = [difference(folder, runtime) for runtime in _RUNTIMES]
        met += bool(np.max(gaps) <= _TOLERANCE)
        checked = json.loads((folder / "model.pb.json").read_text())["compared_with"]
        print(f"| {name} | {' | '.join(f'{gap:.0e}' for gap in gaps)} | {checked} |")
    print(f"{len(frozen)} of {len(folders)} froze, and {met} are within {_TOLERANCE:g}.")
    sys.exit(met < len(folders))


if __name__ == "__main__":
    main()
