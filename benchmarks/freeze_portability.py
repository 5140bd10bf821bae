"""Freezes BERT-Base and ResNet-50, and runs each graph in a bare TensorFlow 1.15 and in this one.

python -m benchmarks.freeze_portability [--original_python=PYTHON] [GRAPH...]

It also gives the peak memory of freezing BERT-Base. Given frozen graphs, it runs only those.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import common
from harness.export import manifest
from harness.registry import models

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
    serving = models(content["model"])[0].serving(content["config"], content["serving"])
    inputs = serving.sample(2, random)
    np.savez(f"{graph}.npz", **inputs)
    script, outputs = Path(__file__).with_name("bare_graph.py"), []
    for python in (old_python, Path(sys.executable)):
        names = [end["name"] for end in content["outputs"]]
        common.run([python, "-I", script, graph, f"{graph}.npz", f"{graph}.out.npz", *names])
        outputs.append(dict(np.load(f"{graph}.out.npz")))
    old, new = serving.align(outputs[0], outputs[1], True) if serving.align else outputs
    return max(float(np.abs(value - new[name]).max()) for name, value in old.items())


def usual_differences(old_python: Path) -> dict[str, float]:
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
        return {graph.stem: difference(graph, old_python) for graph in (bert, resnet)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graphs", nargs="*", type=Path)
    parser.add_argument("--original_python", type=Path)
    arguments = parser.parse_args()
    old_python = arguments.original_python or common.original_environment()
    found = {graph.stem: difference(graph, old_python) for graph in arguments.graphs}
    found = found or usual_differences(old_python)
    for name, largest in found.items():
        print(f"{name}: the two TensorFlows differ by at most {largest:.2g}.")
    sys.exit(not max(found.values()) <= TOLERANCE)


if __name__ == "__main__":
    main()
