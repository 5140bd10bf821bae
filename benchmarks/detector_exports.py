"""Accuracy and speed of a detector as TFLite, float and int8, beside its float graph.

python -m benchmarks.detector_exports RUN SCORED CALIBRATION [--rounds=5]

SCORED and CALIBRATION are records, and should have none in common.
"""

import argparse
import re
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import common
from benchmarks.export_table import speed_ratios


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.detector_exports", description=__doc__)
    for name in ("run", "scored", "calibration"):
        parser.add_argument(name)
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    rows = {
        "GraphDef, float": [],
        "TFLite, float": ["--format=tflite"],
        "TFLite, int8": [
            "--format=tflite",
            "--quantize",
            f"--calibration_files={given.calibration}",
        ],
    }
    print(common.machine(), flush=True)
    program, scores = [sys.executable, "-m"], []
    with tempfile.TemporaryDirectory() as scratch:
        paths = [Path(scratch, str(number)) for number in range(len(rows))]
        for path, flags in zip(paths, rows.values(), strict=True):
            common.run(
                [
                    *program,
                    "harness.freeze",
                    "--checkpoint",
                    given.run,
                    "--output_file",
                    path,
                    *flags,
                ]
            )
            output, _ = common.run([*program, "harness.predict", "--model", path, given.scored])
            scores.append(re.findall(r"Precision.* = (\S+)", output)[:2])
        image = np.random.default_rng(0).integers(256, size=(1, 480, 640, 3), dtype=np.uint8)
        milliseconds, ratios = speed_ratios(paths, given.rounds, {"image_tensor": image})
    print(f"The first row takes {np.median(milliseconds):.1f} ms.")
    print("| Export | mAP | mAP@0.5 | Speed |")
    for name, pair, ratio in zip(rows, scores, ratios, strict=True):
        print(f"| {name} | {' | '.join(pair)} | {common.spread(ratio)} |")


if __name__ == "__main__":
    main()
