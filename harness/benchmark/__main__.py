"""Times a training program on synthetic data, and recommends settings for this machine.

python -m harness.benchmark bert_pretrain --flagfile=flags/bert_tiny.flags
python -m harness.benchmark --batch_sizes=16,32 --rank_counts=1,2 resnet --arch=resnet50

It runs one short trial for each combination of batch size, precision, XLA and number of ranks.
Flags that are not listed here are passed to the training program. No files are kept.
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
    """Defines the flags for the settings to try, and for the output format."""
    grid.define_flags(flags)
    flags.switch("json", False, "Print the results as JSON instead of a table.")


def main(flags: Flags, arguments: list[str]) -> None:
    """Times a training program under each combination of settings, and prints the results.

    Args:
        flags: The benchmark's own flags, which list the settings to try.
        arguments: The training program's name, such as "resnet", and then its flags.
    """
    choices = grid.Choices.read(flags)
    if not arguments:
        raise InputError(
            "no training program is named. Pass its name before its flags: one of "
            f"{', '.join(TRAINING_PROGRAMS)}."
        )
    training_program(name := arguments[0])
    if launchers.detect().size > 1:
        raise InputError(
            "harness.benchmark launches its own ranks. Run it without horovodrun or srun, and "
            "pass the numbers of ranks to try as --rank_counts."
        )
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
