"""The arithmetic of the benchmarks' estimate for many GPUs."""

import pytest

from benchmarks import scaling


@pytest.mark.parametrize(
    ("exchange", "hidden", "step"), [(1, 0, 4), (1, 0.75, 3.25), (1, 1, 3), (10, 0.75, 11)]
)
def test_no_more_is_hidden_than_the_backward_pass_lasts(exchange, hidden, step):
    assert scaling.efficiency(exchange, 3, hidden) == pytest.approx(3 / step)


def test_a_rank_of_a_ring_sends_at_most_twice_the_gradient():
    two, many = (scaling.ring_seconds(gpus, 672e6) for gpus in (2, 10**6))
    assert (two, many) == pytest.approx((1, 2), rel=1e-5)
