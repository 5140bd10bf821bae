"""Trains and evaluates your own model: a bundle, or a plain model_fn with an input_fn.

python -m harness.train --model=examples.spirals:MODEL --train_files=spirals/train --output_dir=run
python -m harness.train --model=my_job:model_fn --input_fn=my_job:train_input --output_dir=run

With --model, --help lists that model's flags too. docs/own-models.md has the rest.
"""

from harness.cli import program
from harness.cli.flagset import Flags
from harness.own import faults
from harness.own.finding import define_flags, model_of
from harness.training import entry


def main(flags: Flags) -> None:
    with faults.explained(flags):
        entry.run(model_of(flags), flags)


if __name__ == "__main__":
    program.run(main, define_flags)
