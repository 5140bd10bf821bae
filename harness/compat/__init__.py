"""The only package that knows TensorFlow versions or touches `tensorflow.python`.

Importing it imports TensorFlow, so programs do that only after their flags are checked.
`tf` is the TF1 API, and `estimator` is the real Estimator.
"""

import os
from typing import Any

from harness.compat._determinism import enable_op_determinism, timestamp
from harness.compat._estimator import change_training_specs, load_estimator, warm_start_checkpoint
from harness.compat._gradients import changing_gradients
from harness.compat._graphs import function_body, lite, op_definition, parse_saved_model
from harness.compat._startup import collector_paused, quiet_import, silence_deprecations

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
with quiet_import(), collector_paused():
    import tensorflow

    silence_deprecations()
    estimator: Any = load_estimator()

tf: Any = tensorflow.compat.v1
Tensor = Any
Variable = Any
Session = Any

__all__ = [
    "Session",
    "Tensor",
    "Variable",
    "change_training_specs",
    "changing_gradients",
    "enable_op_determinism",
    "estimator",
    "function_body",
    "lite",
    "op_definition",
    "parse_saved_model",
    "quiet_import",
    "tf",
    "timestamp",
    "warm_start_checkpoint",
]
