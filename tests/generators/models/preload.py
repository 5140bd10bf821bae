"""What the fork server imports, so that no run of a seed has to.

Today's TensorFlow has no `tf.estimator`, so even the judge needs it put back.
"""

import importlib

from harness.compat import _startup
from harness.legacy.tf1 import api

with _startup.collector_paused():
    api.restore_estimator()
    for name in ("tf_keras", "tf_slim", "harness.training.trainer", "harness.export.freeze"):
        importlib.import_module(name)
