"""What a `model_fn` finds in `params["context"]`."""

from dataclasses import dataclass
from typing import Literal

from harness.nn.compute import Compute
from harness.training.train_op import TrainOp

Role = Literal["train", "validation", "eval", "predict"]


@dataclass(frozen=True)
class StepContext:
    compute: Compute
    # Which of the job's inputs the features come from.
    role: Role
    # In training, the model's `train_op` is what `train_op.minimize` returns.
    train_op: TrainOp | None = None
