"""`StepContext`, which a `model_fn` finds in `params["context"]`, and the call that passes it."""

from dataclasses import dataclass
from typing import Any, Literal

from harness.compat import tf
from harness.nn.compute import Compute
from harness.spec import Job
from harness.training.train_op import TrainOp

Role = Literal["train", "validation", "eval", "predict"]


@dataclass(frozen=True)
class StepContext:
    """What a `model_fn` is given besides its features."""

    compute: Compute
    # Which of the job's inputs the features come from.
    role: Role
    # In training, the model's `train_op` is what `train_op.minimize` returns.
    train_op: TrainOp | None = None


def call_model_fn(job: Job, features: Any, mode: str, context: StepContext) -> Any:
    """Builds the job's graph. A second call in one graph shares the variables of the first."""
    with tf.variable_scope(tf.get_variable_scope(), reuse=tf.AUTO_REUSE, use_resource=True):
        return job.model_fn_builder()(features, None, mode, {"context": context})
