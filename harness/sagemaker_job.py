"""Runs a SageMaker training job: the program that its hyperparameter `program` names.

python -m harness.sagemaker_job train

The other hyperparameters are that program's flags. docs/platforms.md has the rest.
"""

import sys

from harness.cli import program
from harness.cli.flagset import Flags
from harness.errors import InputError
from harness.programs import training_program
from harness.sagemaker.container import Container
from harness.sagemaker.settings import PROGRAM


def main(flags: Flags) -> None:
    container = Container.find()
    if container is None:
        raise InputError("this is not a SageMaker training container. Run the program itself.")
    name = container.hyperparameters.get(PROGRAM)
    if name is None:
        raise InputError(f"the hyperparameter '{PROGRAM}' is missing. Name one, such as resnet.")
    module = training_program(str(name))
    program.run(module.main, module.define_flags, [])


def start() -> None:
    """The hyperparameters are read from their file, so the command line's copy is not needed."""
    program.run(main, lambda flags: None, [word for word in sys.argv[1:] if word == "--help"])


if __name__ == "__main__":
    start()
