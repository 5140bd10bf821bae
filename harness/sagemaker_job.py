"""Runs a SageMaker training job. The hyperparameter `program` names the training program.

python -m harness.sagemaker_job train

The other hyperparameters become that program's flags. See docs/guide/platforms.md.
"""

import importlib
import sys

from harness import app
from harness.cli.flagset import Flags
from harness.errors import InputError
from harness.platforms.sagemaker import PROGRAM, SageMaker
from harness.user_models import loader


def main(flags: Flags) -> None:
    """Runs the training program that the SageMaker job's `program` hyperparameter names, and exits.

    The other hyperparameters become that program's flags, and `flags` is not used.

    Raises:
        InputError: If this is not a SageMaker container, or `program` is missing or unknown.
    """
    container = SageMaker.find()
    if container is None:
        raise InputError(
            "this is not a SageMaker training container. Outside SageMaker, run the training "
            "program directly, such as 'python -m harness.resnet'."
        )
    name = container.hyperparameters.get(PROGRAM)
    if name is None:
        raise InputError(
            f"the hyperparameter '{PROGRAM}' is missing. In the SageMaker estimator's "
            "hyperparameters, set it to the training program to run, such as 'resnet'."
        )
    define_flags, _ = loader.training_program(str(name))
    app.run(importlib.import_module(f"harness.{name}").main, define_flags, [])


def start() -> None:
    """Runs the SageMaker job and exits. This is what the estimator's entry script calls.

    Command-line arguments other than --help are ignored: they only repeat the hyperparameters,
    which are read from SageMaker's config file.
    """
    app.run(main, lambda flags: None, [word for word in sys.argv[1:] if word == "--help"])


if __name__ == "__main__":
    start()
