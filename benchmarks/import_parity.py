"""Imports a published ResNet, and compares its logits with those of `transformers`.

python -m benchmarks.import_parity PHOTOS [--model=microsoft/resnet-50] [--torch_python=PYTHON]

Both get the same pixels: our evaluation crop, with the imported normalisation.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import common
from harness.host import process
from harness.models.images import image_files

TOLERANCE = 1e-3


def score(directory: Path, photos: list[Path]) -> tuple[Any, Any]:
    """Our logits, and the normalised NCHW images."""
    process.prepare()
    from harness.checkpoints import loading
    from harness.export import inference
    from harness.models.resnet import preprocessing, serving
    from harness.models.resnet.config import ResNetConfig, ServingConfig

    checkpoint = loading.locate(str(directory), "--model")
    config = ResNetConfig.of_checkpoint(checkpoint.describe())
    assert config is not None
    pixels = np.stack([preprocessing.evaluation_image(p.read_bytes(), 224, False) for p in photos])
    graph = serving.from_pixels(config, ServingConfig(224))
    with inference.restored(graph, checkpoint, "--model") as model:
        logits = model.outputs[0].op.inputs[0].op.inputs[0]  # What the ArgMax reads.
        batches = np.array_split(pixels, -(-len(pixels) // 8))
        found = [model.session.run(logits, {model.inputs[0]: batch}) for batch in batches]
    normalised = (pixels - config.mean) / config.std
    return np.concatenate(found), normalised.astype(np.float32).transpose(0, 3, 1, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--model", default="microsoft/resnet-50")
    parser.add_argument("--torch_python", type=Path)
    arguments = parser.parse_args()
    torch_python = arguments.torch_python or common.torch_environment()
    with tempfile.TemporaryDirectory() as scratch:
        imported, images, theirs = (Path(scratch, n) for n in ("run", "in.npy", "out.npy"))
        weights = [sys.executable, "-m", "harness.weights"]
        common.run([*weights, "import", arguments.model, f"--output_dir={imported}"])
        ours, normalised = score(imported, image_files.images_under(arguments.photos))
        np.save(images, normalised)
        script = Path(__file__).with_name("torch_resnet.py")
        common.run([torch_python, script, "logits", arguments.model, images, theirs])
        expected = np.load(theirs)
    difference = np.abs(ours[:, : expected.shape[1]] - expected).max()
    same = np.sum(ours.argmax(1) == expected.argmax(1))
    print(f"Largest difference of a logit: {difference:.2g} (target {TOLERANCE}).")
    print(f"The same top-1 class for {same} of {len(ours)} images.")
    sys.exit(not (difference <= TOLERANCE and same == len(ours)))


if __name__ == "__main__":
    main()
