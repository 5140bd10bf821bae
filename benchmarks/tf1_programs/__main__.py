"""Runs public TF1 programs on TensorFlow 1.15 and under `harness.legacy`, and compares losses.

python -m benchmarks.tf1_programs WORK_DIR [PROGRAM...] [--repositories=DIR]

Their code, the logs and TensorFlow 1.15's results stay in WORK_DIR, and are used again.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

from benchmarks.common import Failure
from benchmarks.tf1_programs.bench import Bench
from benchmarks.tf1_programs.programs import PROGRAMS

_TOLERANCE, _MIN_UPDATES = 1e-4, 5


def _differences(ours: list[list[float]], theirs: list[list[float]]) -> list[float]:
    """For each update. One is relative to the loss, where that is above 1."""
    if list(map(len, ours)) != list(map(len, theirs)) or len(ours) < _MIN_UPDATES:
        raise Failure(f"it made {len(ours)} updates against {len(theirs)}, or had other losses")
    pairs = zip(ours, theirs, strict=True)
    return [np.max(np.abs(np.subtract(a, b)) / np.maximum(np.abs(b), 1)) for a, b in pairs]


def compare(bench: Bench, name: str) -> tuple[bool, str]:
    """Where the losses part, it also shows what mere rounding does to TensorFlow 1.15's own."""
    try:
        theirs = bench.run(name, "theirs")
        errors = _differences(bench.run(name, "ours"), theirs)
        is_met, own = bool(np.max(errors) <= _TOLERANCE), ""
        if not is_met:
            own = f"{np.max(_differences(bench.run(name, 'nudged'), theirs)):.0e}"
    except Failure as error:
        return False, f"| | {error} | |"
    return is_met, f"| {errors[0]:.0e} | {np.max(errors):.0e} | {own} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("names", nargs="*", metavar="PROGRAM", help=", ".join(PROGRAMS))
    parser.add_argument("--repositories", type=Path, help="Git directories, as OWNER/NAME.")
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.names) - set(PROGRAMS):
        parser.error(f"there is no program {min(unknown)}")
    bench, met = Bench(arguments.work, arguments.repositories), 0
    print("| Program | First update | Largest difference | 1.15 against itself, nudged |")
    print("|---|---|---|---|")
    for name in (names := arguments.names or list(PROGRAMS)):
        is_met, cells = compare(bench, name)
        met += is_met
        print(f"| {name} {cells}", flush=True)
    print(f"{met} of {len(names)} ran within {_TOLERANCE:g}.")
    sys.exit(met < len(names))


if __name__ == "__main__":
    main()
