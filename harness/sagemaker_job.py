"""Runs a SageMaker training job: the program that its hyperparameter `program` names.

python -m harness.sagemaker_job train

The other hyperparameters are that program's flags. docs/guide/platforms.md has the rest.
"""

import importlib
import sys

from harness import app
from harness.cli.flagset import Flags
from harness.errors import InputError
from harness.platforms.sagemaker import PROGRAM, SageMaker
from harness.user_models import loader


def main(flags: Flags) -> None:
    container = SageMaker.find()
    if container is None:
        raise InputError("this is not a SageMaker training container. Run the program itself.")
    name = container.hyperparameters.get(PROGRAM)
    if name is None:
        raise InputError(f"the hyperparameter '{PROGRAM}' is missing. Name one, such as resnet.")
    define_flags, _ = loader.training_program(str(name))
    app.run(importlib.import_module(f"harness.{name}").main, define_flags, [])


def start() -> None:
    """The hyperparameters are read from their file, so the command line's copy is not needed."""
    app.run(main, lambda flags: None, [word for word in sys.argv[1:] if word == "--help"])


if __name__ == "__main__":
    start()
