"""The public names for writing a `Model` (docs/guide/own-models.md). It imports TensorFlow."""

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
