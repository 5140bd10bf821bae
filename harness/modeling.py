"""The public names for writing a model bundle (docs/own-models.md). It imports TensorFlow."""

from harness.bundle import Input, Job, Model, Serving
from harness.cli.flagset import Flags, FlagSet
from harness.compat import estimator, tf
from harness.data.discovery import FilePatterns
from harness.data.schema import Bound, Feature, Schema
from harness.training.context import StepContext
from harness.training.optimizers import Adam, AdamWeightDecay, Lamb, Momentum, RmsProp
from harness.training.schedules import WarmUpThenCosine, WarmUpThenPolynomial, WarmUpThenSteps
from harness.training.train_op import Recipe

__all__ = [
    "Adam",
    "AdamWeightDecay",
    "Bound",
    "Feature",
    "FilePatterns",
    "FlagSet",
    "Flags",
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
