"""`sagemaker_tensorflow`, which is our reader of Pipe mode."""

from harness.data.pipes.dataset import PipeModeDataset, PipeModeDatasetException

__all__ = ["PipeModeDataset", "PipeModeDatasetException"]
