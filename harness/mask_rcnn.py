"""Trains and evaluates Mask R-CNN, alone or under horovodrun.

horovodrun -np 8 python -m harness.mask_rcnn --checkpoint=hf://microsoft/resnet-50 \\
    --training_file_pattern='coco/train-*' --validation_file_pattern='coco/val-*' --model_dir=run
"""

from harness.cli import program
from harness.cli.flagset import Flags
from harness.models.mask_rcnn.detector import MODEL
from harness.models.mask_rcnn.flags import define as define_flags
from harness.training import entry


def main(flags: Flags) -> None:
    entry.run(MODEL, flags)


if __name__ == "__main__":
    program.run(main, define_flags)
