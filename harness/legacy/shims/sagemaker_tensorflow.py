"""Stands in for the `sagemaker_tensorflow` package, using harness's own reader of Pipe mode."""

from harness.data.pipes.dataset import PipeModeDataset, PipeModeDatasetException

__all__ = ["PipeModeDataset", "PipeModeDatasetException"]
