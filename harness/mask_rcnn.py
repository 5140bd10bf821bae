"""Trains and evaluates Mask R-CNN, alone or under horovodrun.

horovodrun -np 8 python -m harness.mask_rcnn --checkpoint=hf://microsoft/resnet-50 \\
    --training_file_pattern='coco/train-*' --validation_file_pattern='coco/val-*' \\
    --model_dir=run --log_path=run/mrcnn.json

Without --log_path, the log is mrcnn.json in the working directory, as in the original.
"""

from harness import app
from harness.cli.flagset import Flags
from harness.models.mask_rcnn.spec import MODEL
from harness.training import runner


def main(flags: Flags) -> None:
    """Trains or evaluates Mask R-CNN, as the flags say."""
    runner.run(MODEL, flags)


if __name__ == "__main__":
    app.run(main, MODEL.define_flags)
