"""Times a training program on synthetic data, and recommends settings for this machine.

python -m harness.benchmark bert_pretrain --flagfile=flags/bert_tiny.flags
python -m harness.benchmark --batch_sizes=16,32 --rank_counts=1,2 resnet --arch=resnet50

Flags that are not listed here go to the program. Nothing is saved.
"""

from harness import app
from harness.benchmark import grid, results
from harness.benchmark.sweep import Outcome, Sweep
from harness.cli.flagset import Flags, FlagSet
from harness.errors import InputError
from harness.host import launchers
from harness.registry import TRAINING_PROGRAMS
from harness.user_models.loader import training_program


def define_flags(flags: FlagSet) -> None:
    grid.define_flags(flags)
    flags.switch("json", False, "Print JSON in place of the table.")


def main(flags: Flags, arguments: list[str]) -> None:
    choices = grid.Choices.read(flags)
    if not arguments:
        raise InputError(f"no program is named. Begin with one of {', '.join(TRAINING_PROGRAMS)}.")
    training_program(name := arguments[0])
    if launchers.detect().size > 1:
        raise InputError("the benchmark starts its own ranks. Run it alone, with --rank_counts.")
    sweep = Sweep(name, arguments[1:], flags.untimed_steps, flags.timed_steps)
    outcomes: list[Outcome] = []
    try:
        for outcome in sweep.outcomes(choices):
            outcomes.append(outcome)
    finally:  # A sweep that is interrupted still shows what it has.
        if outcomes and flags.json:
            print(results.as_json(sweep, outcomes))
        elif outcomes:
            results.show(sweep, outcomes)


if __name__ == "__main__":
    app.run_with_operands(main, define_flags)
