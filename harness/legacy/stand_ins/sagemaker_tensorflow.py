"""`sagemaker_tensorflow`, which is our reader of Pipe mode."""

from harness.data.pipe_dataset import PipeModeDataset, PipeModeDatasetException

__all__ = ["PipeModeDataset", "PipeModeDatasetException"]
