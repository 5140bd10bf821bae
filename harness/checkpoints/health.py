"""Tells a diverged run's checkpoints from sound ones, by its loss and the size of its weights."""

import collections
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass

# The level of the loss is the median of this many updates, so that one bad batch does not count.
_UPDATES_A_LEVEL = 9
# A loss has gone wrong at twice its best level, if that is also this much more.
_MIN_RISE = 1.0
# A checkpoint's last updates show in no loss yet, but a ruinous one shows in the weights' norm.
_MAX_GROWTH = 10.0
# Where the loss tells little, the norm alone must leave no doubt.
_MAX_GROWTH_IF_LOSS_MAY_RISE = 100.0


@dataclass(frozen=True)
class Health:
    """How a run stood at a checkpoint. The two numbers are those of its last sound one."""

    diverged: bool
    # The lowest level of the loss, and the norm of the trainable weights.
    loss: float
    norm: float


class HealthMonitor:
    """Watches the chief's losses, and judges each checkpoint."""

    def __init__(self, resumed: Health | None, norm: float, loss_may_rise: bool = False) -> None:
        """`norm` is that of the weights that training begins or resumes with.

        Set `loss_may_rise` for a model that may be healthy while its loss climbs, as a GAN, a
        reinforcement learner or a model with an annealed loss term is.
        """
        self._loss_may_rise = loss_may_rise
        self._was_diverged = bool(resumed and resumed.diverged)
        self._norm = resumed.norm if resumed and resumed.diverged else norm
        self._best = resumed.loss if resumed else -math.inf
        self._recent: collections.deque[float] = collections.deque(maxlen=_UPDATES_A_LEVEL)
        self._updates = 0

    def add(self, loss: float) -> None:
        loss = loss if math.isfinite(loss) else math.inf
        # The first loss is that of sound weights, on data that may be new to them.
        if not self._recent and not self._was_diverged and math.isfinite(loss):
            self._best = max(self._best, loss)
        self._recent.append(loss)
        self._updates += 1

    def judge(self) -> Callable[[float], Health]:
        """Notes the losses so far. The result takes the weights' norm, which the saver computes."""
        recent, updates = list(self._recent), self._updates
        level = statistics.median_high(recent) if math.isfinite(recent[-1]) else math.inf

        def with_norm(norm: float) -> Health:
            best = self._best if math.isfinite(self._best) else 0.0
            has_risen, max_growth = level > best + max(abs(best), _MIN_RISE), _MAX_GROWTH
            if self._loss_may_rise:
                has_risen, max_growth = math.isinf(level), _MAX_GROWTH_IF_LOSS_MAY_RISE
            has_learnt = updates >= _UPDATES_A_LEVEL and level < best
            has_grown = not norm <= max_growth * max(self._norm, 1.0) and not has_learnt
            if not (has_risen or has_grown):
                is_whole = len(recent) == _UPDATES_A_LEVEL
                self._best, self._norm = min(best, level) if is_whole else best, norm
                best = self._best
            return Health(has_risen or has_grown, best, self._norm)

        return with_norm
