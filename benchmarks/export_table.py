"""Size, error and speed of every mode and format, for an imported ResNet at batch 1.

python -m benchmarks.export_table SCORED CALIBRATION [--model=microsoft/resnet-50] [--rounds=5]

Both are folders of images, or shards, and should have none in common.
"""

import argparse
import contextlib
import json
import statistics
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import common
from harness.export import manifest
from harness.host import process

ROWS = (
    ("float32", "graphdef"),
    ("float32", "onnx"),
    ("float32", "tflite"),
    ("float16_weights", "graphdef"),
    ("int8_weights", "graphdef"),
    ("int8_calibrated", "graphdef"),
    ("int8_calibrated", "onnx"),
    ("int8_calibrated", "onnx --nosymmetric"),
    ("int8_calibrated", "tflite"),
)


def speed_ratios(
    paths: list[Path], rounds: int, batch: Mapping[str, Any]
) -> tuple[list[float], list[list[float]]]:
    """The first export's milliseconds, and each one's speed over its, in alternating rounds."""
    process.prepare()
    from harness.export import comparison, predict

    with contextlib.ExitStack() as stack:
        opened = (predict.opened(path, manifest.read(path, "")) for path in paths)
        runs = list(map(stack.enter_context, opened))
        seconds = np.array(
            [[comparison.latency(run, batch) for run in runs] for _ in range(rounds)]
        )
    return (1000 * seconds[:, 0]).tolist(), (seconds[:, :1] / seconds).T.tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scored")
    parser.add_argument("calibration")
    parser.add_argument("--model", default="microsoft/resnet-50")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    flags = {
        "float32": ["--validation_examples=16"],
        "float16_weights": ["--float16_weights"],
        "int8_weights": ["--quantize"],
        "int8_calibrated": ["--quantize", f"--calibration_files={arguments.calibration}"],
    }
    print(common.machine(), flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        program = [sys.executable, "-m"]
        common.run(
            [*program, "harness.weights", "import", arguments.model, f"--output_dir={scratch}"]
        )
        paths = [Path(scratch, f"{mode}-{kind}") for mode, kind in ROWS]
        for (mode, kind), path in zip(ROWS, paths, strict=True):
            common.run(
                [
                    *(
                        *program,
                        "harness.freeze",
                        f"--checkpoint={scratch}",
                        *f"--format={kind}".split(),
                    ),
                    *(f"--output_file={path}", "--input_format=NHWC", "--max_error=1"),
                    *(f"--validation_files={arguments.scored}", *flags[mode]),
                ]
            )
        found = [json.loads(manifest.path_of(path).read_text()) for path in paths]
        image = np.random.default_rng(0).standard_normal((1, 224, 224, 3), np.float32)
        milliseconds, ratios = speed_ratios(paths, arguments.rounds, {"input": image})
    print(f"The first row takes {statistics.median(milliseconds):.1f} ms.")
    print("| Mode | Format | MB | Smaller by | Relative error | Same top-1 | Speed |")
    for (_, kind), content, ratio in zip(ROWS, found, ratios, strict=True):
        size, error = content["size_bytes"], content["error"]
        print(
            f"| `{content['mode']}` | {kind} | {size / 1e6:.1f} "
            f"| {found[0]['size_bytes'] / size:.2f} | {error['relative']:.2g} "
            f"| {error['agreement']:.1%} | {common.spread(ratio)} |"
        )


if __name__ == "__main__":
    main()
