"""Trains, evaluates and times SSD from a pipeline.config, alone or under horovodrun.

python -m harness.ssd --pipeline_config_path=ssd.config --model_dir=run \\
    --raport_file=run/summary.json [--eval_count=4]
python -m harness.ssd --pipeline_config_path=ssd.config --model_dir=scores \\
    --raport_file=scores/summary.json --checkpoint_dir=run
python -m harness.ssd --pipeline_config_path=ssd.config --inference_benchmark --batch_size=8 \\
    --raport_file=runs/inference.json

Without --raport_file, the log is summary.json in the working directory, as in the original.
"""

from harness import app
from harness.cli.flagset import Flags
from harness.models.ssd.spec import MODEL
from harness.training import runner


def main(flags: Flags) -> None:
    """Trains, evaluates or times SSD, as the flags say."""
    runner.run(MODEL, flags)


if __name__ == "__main__":
    app.run(main, MODEL.define_flags)
