"""Defines `StepContext`, which a `model_fn` gets as `params["context"]`, and calls `model_fn`s."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from harness.compat import Variable, estimator, tf
from harness.nn.compute import Compute
from harness.spec import Job
from harness.training.train_op import TrainOp

Role = Literal["train", "validation", "eval", "predict"]

# A truthy value for `use_resource`. It marks the variables that are resource variables only because
# we asked for that, where the model would have made reference variables.
_IN_PLACE_OF_REFERENCES = "in place of reference variables"


@dataclass(frozen=True)
class StepContext:
    """What the harness passes to a `Model`'s `model_fn`, as `params["context"]`.

    Attributes:
        compute: The precision, device and random seed to build the graph with.
            `compute.random_key()` returns a seed for a stateless random op.
        role: What the graph is for: "train", "validation" (evaluation during training), "eval" or
            "predict".
        train_op: In training, the `model_fn` must call `train_op.minimize` and return the result as
            its `EstimatorSpec.train_op`. It is None in the other roles.
    """

    compute: Compute
    role: Role
    train_op: TrainOp | None = None


def call_model_fn(job: Job, features: Any, context: StepContext, **params: Any) -> Any:
    """Calls the job's `model_fn` in the default graph, and returns its `EstimatorSpec`.

    A second call in one graph shares the variables of the first.

    Args:
        job: The job whose model to build.
        features: The batch's tensors. The `model_fn` gets None as its labels.
        context: Passed as `params["context"]`. Its role decides the Estimator mode.
        **params: Further entries of the `model_fn`'s `params`.
    """
    keys = estimator.ModeKeys
    mode = {"train": keys.TRAIN, "predict": keys.PREDICT}.get(context.role, keys.EVAL)
    use_resource = tf.resource_variables_enabled() or _IN_PLACE_OF_REFERENCES
    with (
        tf.variable_scope(tf.get_variable_scope(), reuse=tf.AUTO_REUSE, use_resource=use_resource),
        tf.variable_creator_scope(_read_as_references_are),
    ):
        return job.model_fn_builder()(features, None, mode, {"context": context, **params})


def _read_as_references_are(create: Callable[..., Variable], **options: Any) -> Variable:
    """Creates a variable without the `caching_device` that `tf.nn.dynamic_rnn` and others set.

    It is for `tf.variable_creator_scope`: `create` is the next creator, and `options` are its
    arguments. It affects only the resource variables that the harness makes where the model would
    have made reference variables. A reference variable's cached value shares its memory, and so
    shows the update. A resource variable's does not, so an average or a clip after the update would
    get the old weights.
    """
    use_resource = options.get("use_resource") or tf.get_variable_scope().use_resource
    if use_resource == _IN_PLACE_OF_REFERENCES:
        options["caching_device"] = None
    return create(**options)
