"""Trains a small convolutional network on MNIST or CIFAR-10, alone or under horovodrun.

python -m harness.convnet --train=/usr/share/datasets/fashion-mnist --model_dir=run --epochs=3
"""

from harness.cli import program
from harness.cli.flagset import Flags
from harness.models.convnet.classifier import MODEL
from harness.models.convnet.flags import define as define_flags
from harness.training import entry


def main(flags: Flags) -> None:
    entry.run(MODEL, flags)


if __name__ == "__main__":
    program.run(main, define_flags)
