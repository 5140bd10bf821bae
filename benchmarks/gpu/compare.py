"""Times the steps that `benchmarks.gpu.dump` stored, beside torch.compile.

python -m benchmarks.gpu.compare DIRECTORY

It needs a GPU, JAX and PyTorch, and nothing of harness but this folder.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.gpu.contestant import READY

# Dense 16-bit FLOP/s on NVIDIA's data sheets, by the name that the driver gives.
_DATA_SHEETS = {"H100 80GB HBM3": 989e12, "H100 PCIe": 756e12, "H200": 989e12, "A100": 312e12}
_TARGET_SHARES = {"bert": 0.45}


class Contestant(subprocess.Popen[str]):
    def __init__(self, side: str, directory: Path) -> None:
        command = [sys.executable, "-m", "benchmarks.gpu.contestant", side, str(directory)]
        # JAX would hold most of the card while the others compile.
        memory = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "XLA_CLIENT_MEM_FRACTION": "0.9"}
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        super().__init__(command, env={**memory, **os.environ}, text=True, **pipes)
        self._name = f"{side} for {directory}"

    def wait_until_compiled(self) -> None:
        assert self.stdout is not None
        if f"{READY}\n" not in self.stdout:
            sys.exit(f"error: {self._name} did not compile. The cause is above.")

    def measure(self) -> Any:
        output = self.communicate("\n")[0]
        if self.returncode:
            sys.exit(f"error: {self._name} failed. The cause is above.")
        return json.loads(output.splitlines()[-1])


def measure(directories: list[Path]) -> list[dict[str, Any]]:
    """They compile side by side, and are then timed one at a time."""
    with contextlib.ExitStack() as stack:

        def start(side: str, directory: Path) -> Contestant:
            stack.callback((contestant := Contestant(side, directory)).kill)
            return contestant

        sides = [{"harness": start("harness", directory)} for directory in directories]
        for directory, pair in zip(directories, sides, strict=True):
            # PyTorch compiles by running a step, whose memory the card may hold only once.
            pair["pytorch"] = start("pytorch", directory)
            pair["pytorch"].wait_until_compiled()
        for pair in sides:
            pair["harness"].wait_until_compiled()
        results = []
        for directory, pair in zip(directories, sides, strict=True):
            result = json.loads((directory / "job.json").read_text())
            result |= {side: pair[side].measure() for side in ("pytorch", "harness")}
            result["card"], result["product"] = start("product", directory).measure()
            results.append(result)
        return results


def table(results: list[dict[str, Any]]) -> str:
    lines = [
        "| Step | Side | Examples/s (lowest to highest) | TFLOP/s | Of a large product "
        "| Of the data sheet | Target |",
        "|---|---|---|---|---|---|---|",
    ]
    for result in results:
        sheet = next((x for name, x in _DATA_SHEETS.items() if name in result["card"]), None)
        seconds = {x: statistics.median(result[x]["seconds"]) for x in ("harness", "pytorch")}
        for side, median in seconds.items():
            rates = [result["batch"] / each for each in result[side]["seconds"]]
            flops, targets = result[side]["flops"] / median, []
            if side == "harness":
                lead = seconds["pytorch"] / median
                targets.append(_verdict(f"{lead:.2f} times PyTorch", lead >= 1))
                if sheet and (share := _TARGET_SHARES.get(result["model"])):
                    targets.append(
                        _verdict(f"{share:.0%} of the data sheet", flops >= share * sheet)
                    )
            cells = (
                f"{result['model']}, batch {result['batch']}, {result['precision']}",
                side,
                f"{result['batch'] / median:.0f} ({min(rates):.0f} to {max(rates):.0f})",
                f"{flops / 1e12:.0f}",
                f"{flops / result['product']:.1%}",
                f"{flops / sheet:.1%}" if sheet else "unknown",
                "; ".join(targets),
            )
            lines.append(f"| {' | '.join(cells)} |")
    products = {x["precision"]: f"{x['product'] / 1e12:.0f} TFLOP/s" for x in results}
    measured = ", ".join(f"{rate} in {precision}" for precision, rate in products.items())
    return "\n".join([*lines, "", f"{results[0]['card']}; a large product: {measured}."])


def _verdict(claim: str, is_met: bool) -> str:
    return claim if is_met else f"{claim}, **missed**"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu.compare", description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--output", type=Path, help="a JSON file for every round's figures")
    given = parser.parse_args()
    if not (directories := sorted(path.parent for path in given.directory.glob("*/job.json"))):
        parser.error(f"{given.directory} holds no step. Fill it with benchmarks.gpu.dump.")
    results = measure(directories)
    print(table(results))
    if given.output:
        given.output.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
