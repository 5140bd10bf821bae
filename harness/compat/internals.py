"""The private classes and modules of TensorFlow that `harness.legacy` builds on."""

from tensorflow.python.distribute import distribute_coordinator, distribute_coordinator_context
from tensorflow.python.training.moving_averages import assign_moving_average
from tensorflow.python.training.saving.saveable_object import SaveableObject, SaveSpec

__all__ = [
    "SaveSpec",
    "SaveableObject",
    "assign_moving_average",
    "distribute_coordinator",
    "distribute_coordinator_context",
]
