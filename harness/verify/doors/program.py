"""Runs one of harness's training programs in the form in which a reference can judge it.

    python -m harness.verify.doors.program NAME [ITS_FLAGS]

The flags are parsed and interpreted as usual. Only then are those switched off that no reference
can follow, so that the program still infers its dialect and defaults from what the user gave.
"""

import dataclasses
import sys
from typing import Any

from harness import app
from harness.cli.flagset import Flags
from harness.host import process
from harness.spec import Job
from harness.training import runner
from harness.user_models import loader, user_errors

# Rounding to 16 bits is far above the noise of float32, and trackers would write to their servers.
_SWITCHED_OFF = {
    **dict.fromkeys(("amp", "manual_fp16", "tf32"), False),
    **dict.fromkeys(("amp_dtype", "wandb_project", "mlflow_experiment"), None),
}


def main(name: str, flags: Flags) -> None:
    """Trains with the program `name`, such as "train" or "bert_pretrain"."""
    with user_errors.explained(flags):
        model = loader.training_program(name)[1](flags)

        def plan(flags: Flags, ranks: int) -> Job:
            job = model.plan(flags, ranks)
            for flag, value in _SWITCHED_OFF.items():
                flags[flag].value = value
            # The outcome has a note on this flag only if it was given.
            if job.graph.has_own_train_op and flags["num_accumulation_steps"].present:
                flags["num_accumulation_steps"].value = 1
            return job

        process.prepare()  # The next line imports TensorFlow.
        from harness.nn import functions

        functions.dropout = _without_mask
        runner.run(dataclasses.replace(model, plan=plan), flags)


def _without_mask(x: Any, key: Any, rate: float, hashed: bool) -> Any:
    """Takes the place of our models' dropout, as `probe.doors` does for the original's."""
    return x * (1 - rate)


if __name__ == "__main__":
    _name, *_arguments = sys.argv[1:]
    app.run(lambda flags: main(_name, flags), loader.training_program(_name)[0], _arguments)
