"""Detects that training has diverged, from the loss and the norm of the weights."""

import collections
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass

# The level of the loss is the median of this many updates, so that one bad batch does not count.
_UPDATES_A_LEVEL = 9
# The loss has diverged when it is twice its best level and also at least this much above it.
_MIN_RISE = 1.0
# The last update before a save shows in no loss yet, so a norm that has grown by this factor also
# counts as divergence.
_MAX_GROWTH = 10.0
# For a model whose loss may rise, the norm is the only sign, so it must grow much more.
_MAX_GROWTH_IF_LOSS_MAY_RISE = 100.0


@dataclass(frozen=True)
class Health:
    """Whether training had diverged at a checkpoint, and the baseline it was judged against.

    `loss` and `norm` are that baseline: the lowest median loss and the norm of the weights, as of
    the last checkpoint at which training had not diverged.
    """

    diverged: bool
    loss: float
    norm: float


class HealthMonitor:
    """Tracks rank 0's training loss, and decides at each checkpoint whether training has diverged.

    Args:
        resumed: The health of the checkpoint that training resumes from, if any.
        norm: The norm of the weights that training begins or resumes with.
        loss_may_rise: Whether the model may be healthy while its loss climbs, as a GAN, a
            reinforcement learner or a model with an annealed loss term may be.
    """

    def __init__(self, resumed: Health | None, norm: float, loss_may_rise: bool = False) -> None:
        self._loss_may_rise = loss_may_rise
        self._was_diverged = bool(resumed and resumed.diverged)
        self._norm = resumed.norm if resumed and resumed.diverged else norm
        self._best = resumed.loss if resumed else -math.inf
        self._recent: collections.deque[float] = collections.deque(maxlen=_UPDATES_A_LEVEL)

    def add(self, loss: float) -> None:
        """Records the loss of one training step."""
        loss = loss if math.isfinite(loss) else math.inf
        # The first loss comes from healthy weights, perhaps on new data, so it may raise the
        # baseline.
        if not self._recent and not self._was_diverged and math.isfinite(loss):
            self._best = max(self._best, loss)
        self._recent.append(loss)

    def judge(self) -> Callable[[float], Health]:
        """Returns a function that maps the norm of the weights to the `Health` of a new checkpoint.

        Call it when a save starts, after at least one `add`. The recent losses are read now, while
        the norm comes later, from the thread that writes the checkpoint. If training has not
        diverged, the returned function also updates the baseline for later checkpoints.
        """
        recent = self._recent
        is_whole = len(recent) == _UPDATES_A_LEVEL
        level = statistics.median_high(recent) if math.isfinite(recent[-1]) else math.inf

        def with_norm(norm: float) -> Health:
            best = self._best if math.isfinite(self._best) else 0.0
            has_risen, max_growth = level > best + max(abs(best), _MIN_RISE), _MAX_GROWTH
            if self._loss_may_rise:
                has_risen, max_growth = math.isinf(level), _MAX_GROWTH_IF_LOSS_MAY_RISE
            has_learnt = is_whole and level < best
            has_grown = not norm <= max_growth * max(self._norm, 1.0) and not has_learnt
            if not (has_risen or has_grown):
                self._best, self._norm = min(best, level) if is_whole else best, norm
                best = self._best
            return Health(has_risen or has_grown, best, self._norm)

        return with_norm
