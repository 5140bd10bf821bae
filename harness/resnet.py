"""Trains, evaluates and times ResNet, ResNeXt and SE-ResNeXt, alone or under horovodrun.

    horovodrun -np 8 python -m harness.resnet --mode=train_and_evaluate --batch_size=256 \\
        --num_iter=90 --data_dir=imagenet --results_dir=run
"""

from harness import app
from harness.cli.flagset import Flags
from harness.models.resnet.predict import predict
from harness.models.resnet.spec import MODEL
from harness.training import runner


def main(flags: Flags) -> None:
    """Classifies images for --mode=predict, and otherwise trains, evaluates or times a ResNet."""
    if flags.mode == "predict":
        predict(flags)
    else:
        runner.run(MODEL, flags)


if __name__ == "__main__":
    app.run(main, MODEL.define_flags)
