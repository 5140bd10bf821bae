"""Runs TF1 Estimator jobs on today's TensorFlow.

The programs and the names in `__all__` are public (docs/reference/api.md), as is
`harness.modeling`. Every other submodule is private.
"""

from harness.api import run
from harness.data.pipes.dataset import PipeModeDataset, PipeModeDatasetException
from harness.errors import HarnessError, InputError, Stopped
from harness.version import __version__

__all__ = [
    "HarnessError",
    "InputError",
    "PipeModeDataset",
    "PipeModeDatasetException",
    "Stopped",
    "__version__",
    "run",
]
