"""Trains a small convolutional network on MNIST or CIFAR-10, alone or under horovodrun.

python -m harness.convnet --train=/usr/share/datasets/fashion-mnist --model_dir=run --epochs=3
"""

from harness import app
from harness.cli.flagset import Flags
from harness.models.convnet.spec import MODEL
from harness.training import runner


def main(flags: Flags) -> None:
    """Trains and evaluates a small convolutional network on MNIST or CIFAR-10, as the flags say."""
    runner.run(MODEL, flags)


if __name__ == "__main__":
    app.run(main, MODEL.define_flags)
