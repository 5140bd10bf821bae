"""Which checkpoints count as diverged."""

import math
import random

import pytest

from harness.checkpoints.health import Health, HealthMonitor

SOUND = Health(False, loss=2.0, norm=50.0)


def judged(resumed, losses, norm):
    monitor = HealthMonitor(resumed, 50.0)
    for loss in losses:
        monitor.add(loss)
    return monitor.judge()(norm).diverged


@pytest.mark.parametrize(
    ("resumed", "losses", "norm", "diverged"),
    [
        (SOUND, [2.0] * 20, 55, False),
        (SOUND, [2.0] * 19 + [90.0], 55, False),
        (SOUND, [2.0] + [7.0] * 19, 55, True),
        (SOUND, [2.0, math.nan], 55, True),
        (SOUND, [1.9], 1e6, True),
        (SOUND, [9.0] * 20, 55, False),
        (None, [2.3] + [0.5] * 19, 1e4, False),
        (None, [-5.0] + [-4.0] * 19, 55, False),
        (Health(True, 2.0, 50.0), [7.0] * 20, 55, True),
        (Health(True, 2.0, 50.0), [7.0] + [2.1] * 19, 55, False),
    ],
    ids=[
        *("steady", "one bad batch", "at chance", "not finite", "ruined by its last update"),
        *("harder data", "growing as it learns", "negative", "still diverged", "recovered"),
    ],
)
def test_what_counts_as_diverged(resumed, losses, norm, diverged):
    assert judged(resumed, losses, norm) == diverged


@pytest.mark.parametrize("seed", range(5))
def test_a_noisy_descent_is_sound_and_a_slow_rise_is_not(seed):
    rng, monitor = random.Random(seed), HealthMonitor(None, 10.0)

    def verdicts(levels):
        for level in levels:
            monitor.add(level * rng.lognormvariate(0, 0.2))
            yield monitor.judge()(10.0).diverged

    assert not any(verdicts(8 * 0.995**step for step in range(500)))
    assert list(verdicts(0.65 * 1.005**step for step in range(500)))[-1]


@pytest.mark.parametrize(
    ("losses", "norm", "diverged"),
    [([0.7] + [900.0] * 19, 600, False), ([0.7, math.inf], 55, True), ([0.7] * 20, 1e5, True)],
    ids=["rising", "not finite", "ruined weights"],
)
def test_a_model_whose_loss_may_rise(losses, norm, diverged):
    monitor = HealthMonitor(None, 50.0, loss_may_rise=True)
    for loss in losses:
        monitor.add(loss)
    assert monitor.judge()(norm).diverged == diverged
