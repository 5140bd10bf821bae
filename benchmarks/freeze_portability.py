"""Freezes BERT-Base and ResNet-50, and runs both graphs in a bare TensorFlow 1.15 and in this one.

python -m benchmarks.freeze_portability [--original_python=PYTHON]

It also gives the peak memory of freezing BERT-Base.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import common
from harness.export import manifest

FREEZE = [sys.executable, "-m", "harness.freeze"]
TOLERANCE = 1e-4


def train_bert(directory: Path) -> Path:
    (directory / "data").write_bytes(common.records([100] * 4, 128, 20, vocabulary=30522))
    files = {"bert_config_file": common.BASE_CONFIG, "input_file": directory / "data"}
    flags = [f"--{name}={path}" for name, path in {**files, "output_dir": directory}.items()]
    common.run(
        [*common.PRETRAIN, *flags, "--do_train", "--num_train_steps=1", "--train_batch_size=1"]
    )
    return directory


def difference(graph: Path, old_python: Path) -> float:
    content, random = json.loads(manifest.path_of(graph).read_text()), np.random.default_rng(0)
    inputs: dict[str, Any] = {
        end["name"]: (2 * random.random([2, *end["shape"][1:]])).astype(end["dtype"])
        for end in content["inputs"]
    }
    np.savez(f"{graph}.npz", **inputs)
    script, outputs = Path(__file__).with_name("bare_graph.py"), []
    for python in (old_python, Path(sys.executable)):
        names = [end["name"] for end in content["outputs"]]
        common.run([python, "-I", script, graph, f"{graph}.npz", f"{graph}.out.npz", *names])
        outputs.append(dict(np.load(f"{graph}.out.npz")))
    return max(float(np.abs(value - outputs[1][name]).max()) for name, value in outputs[0].items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--original_python", type=Path)
    old_python = parser.parse_args().original_python or common.original_environment()
    with tempfile.TemporaryDirectory() as scratch:
        bert, resnet, imported = (Path(scratch, name) for name in ("bert.pb", "resnet.pb", "hub"))
        checkpoint = f"--checkpoint={train_bert(Path(scratch))}"
        _, peak = common.run([*FREEZE, checkpoint, f"--output_file={bert}"])
        _, own = common.run([sys.executable, "-c", "import tensorflow"])
        weights = bert.stat().st_size / 1e6
        print(
            f"Freezing {weights:.0f} MB of weights peaks at {peak:.0f} MB: "
            f"{(peak - own) / weights:.1f} times the weights above "
            f"TensorFlow's {own:.0f} MB (target under 5).",
            flush=True,
        )
        importer = [sys.executable, "-m", "harness.weights", "import", "microsoft/resnet-50"]
        common.run([*importer, f"--output_dir={imported}"])
        common.run([*FREEZE, f"--checkpoint={imported}", f"--output_file={resnet}"])
        found = {graph.stem: difference(graph, old_python) for graph in (bert, resnet)}
    for name, largest in found.items():
        print(f"{name}: the two TensorFlows differ by at most {largest:.2g}.")
    sys.exit(not max(found.values()) <= TOLERANCE)


if __name__ == "__main__":
    main()
