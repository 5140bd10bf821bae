"""Trains and evaluates your own model: a Model, or a plain model_fn with an input_fn.

python -m harness.train --model=examples.spirals:MODEL --train_files=spirals/train --output_dir=run
python -m harness.train --model=my_job:model_fn --input_fn=my_job:train_input --output_dir=run

With --model, --help lists that model's flags too. docs/guide/own-models.md has the rest.
"""

from harness import app
from harness.cli.flagset import Flags
from harness.training import runner
from harness.user_models import user_errors
from harness.user_models.loader import define_flags, model_of


def main(flags: Flags) -> None:
    """Loads the `Model` or `model_fn` that --model names, and trains or evaluates it."""
    with user_errors.explained(flags):
        runner.run(model_of(flags), flags)


if __name__ == "__main__":
    app.run(main, define_flags)
