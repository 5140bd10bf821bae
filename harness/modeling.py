"""The public classes with which users describe their own `Model` for `harness train`.

docs/guide/own-models.md explains them. Importing this module imports TensorFlow.
"""

from harness.cli.flagset import Flags, FlagSet
from harness.compat import estimator, tf
from harness.data.discovery import FilePatterns
from harness.data.input import Input
from harness.data.schema import Bound, Feature, Schema
from harness.optim.optimizers import Adagrad, Adam, AdamWeightDecay, Ftrl, Lamb, Momentum, RmsProp
from harness.optim.schedules import WarmUpThenCosine, WarmUpThenPolynomial, WarmUpThenSteps
from harness.spec import Job, Model, Serving
from harness.training.context import StepContext
from harness.training.train_op import Recipe

__all__ = [
    "Adagrad",
    "Adam",
    "AdamWeightDecay",
    "Bound",
    "Feature",
    "FilePatterns",
    "FlagSet",
    "Flags",
    "Ftrl",
    "Input",
    "Job",
    "Lamb",
    "Model",
    "Momentum",
    "Recipe",
    "RmsProp",
    "Schema",
    "Serving",
    "StepContext",
    "WarmUpThenCosine",
    "WarmUpThenPolynomial",
    "WarmUpThenSteps",
    "estimator",
    "tf",
]
