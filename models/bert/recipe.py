"""The optimiser, schedule and clipping of every BERT program."""

from harness.models.bert.dialects import Optimization
from harness.optim.optimizers import AdamWeightDecay, Lamb, UncorrectedLamb
from harness.optim.schedules import WarmUpThenPolynomial
from harness.training.train_op import Recipe

_OPTIMIZERS = {"adam": AdamWeightDecay, "lamb": Lamb, "uncorrected_lamb": UncorrectedLamb}


def recipe(settings: Optimization) -> Recipe:
    schedule = WarmUpThenPolynomial(
        settings.peak_rate,
        settings.warmup_steps,
        settings.total_steps,
        settings.decay_from,
        settings.power,
        delay=settings.first_step,
    )
    optimizer = _OPTIMIZERS[settings.optimizer](_weight_decay)
    remedy = "Give --warmup_proportion=0.1, and no --num_warmup_steps"
    return Recipe(optimizer, schedule, clip_norm=1.0, warm_up_remedy=remedy)


def _weight_decay(name: str) -> float:
    return 0.0 if "LayerNorm" in name or "bias" in name else 0.01
