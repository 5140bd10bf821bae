"""Trains, evaluates and times SSD from a pipeline.config, alone or under horovodrun.

python -m harness.ssd --pipeline_config_path=ssd.config --model_dir=run [--eval_count=4]
python -m harness.ssd --pipeline_config_path=ssd.config --model_dir=scores --checkpoint_dir=run
python -m harness.ssd --pipeline_config_path=ssd.config --inference_benchmark --batch_size=8
"""

from harness.cli import program
from harness.cli.flagset import Flags
from harness.models.ssd.detector import MODEL
from harness.models.ssd.flags import define as define_flags
from harness.training import entry


def main(flags: Flags) -> None:
    entry.run(MODEL, flags)


if __name__ == "__main__":
    program.run(main, define_flags)
