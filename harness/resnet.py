"""Trains, evaluates and times ResNet, ResNeXt and SE-ResNeXt, alone or under horovodrun.

    horovodrun -np 8 python -m harness.resnet --mode=train_and_evaluate --batch_size=256 \\
        --num_iter=90 --data_dir=imagenet --results_dir=run
"""

from harness.cli import program
from harness.cli.flagset import Flags
from harness.models.resnet.classifier import MODEL
from harness.models.resnet.flags import define as define_flags
from harness.models.resnet.predict import predict
from harness.training import entry


def main(flags: Flags) -> None:
    if flags.mode == "predict":
        predict(flags)
    else:
        entry.run(MODEL, flags)


if __name__ == "__main__":
    program.run(main, define_flags)
