"""The optimizer, learning rate schedule and gradient clipping of every BERT training program."""

from typing import Any

from harness.compat import Tensor, estimator, tf
from harness.models.bert.dialects import Optimization
from harness.optim.optimizers import AdamWeightDecay, Lamb, UncorrectedLamb
from harness.optim.schedules import WarmUpThenPolynomial
from harness.training.train_op import Recipe

_OPTIMIZERS = {"adam": AdamWeightDecay, "lamb": Lamb, "uncorrected_lamb": UncorrectedLamb}


def training_spec(
    context: Any, settings: Optimization, loss: Tensor, mask: Tensor, **logged: Tensor
) -> Any:
    """Returns the `EstimatorSpec` that minimizes `loss` with BERT's optimizer and schedule.

    Args:
        context: The `StepContext` that the `model_fn` received in `params`.
        settings: The optimizer and the learning rate schedule.
        loss: The scalar loss.
        mask: The batch's `input_mask`, from which tokens are counted for the throughput.
        **logged: Further scalars to log, by name.
    """
    schedule = WarmUpThenPolynomial(
        settings.peak_rate,
        settings.warmup_steps,
        settings.total_steps,
        settings.decay_from,
        settings.power,
        delay=settings.first_step,
    )
    optimizer = _OPTIMIZERS[settings.optimizer](_weight_decay)
    remedy = "Pass --warmup_proportion=0.1 in place of --num_warmup_steps"
    recipe = Recipe(optimizer, schedule, clip_norm=1.0, warm_up_remedy=remedy)
    totals = {"tokens": tf.reduce_sum(mask)}
    train_op = context.train_op.minimize(loss, recipe, logged=logged, totals=totals)
    return estimator.EstimatorSpec(estimator.ModeKeys.TRAIN, loss=loss, train_op=train_op)


def _weight_decay(name: str) -> float:
    return 0.0 if "LayerNorm" in name or "bias" in name else 0.01
