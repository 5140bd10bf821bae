"""The tuned allocator takes no more memory, and gives the same arrays."""

import sys

import pytest

from tests.support.processes import Command

SCRIPT = """
import psutil
from harness.host import heap
heap.keep_freed_memory()
print(psutil.Process().memory_info().rss)
"""


@pytest.mark.parametrize(
    "env", [{}, {"MALLOC_PERTURB_": "165"}, {"GLIBC_TUNABLES": "glibc.malloc.perturb=165"}]
)
def test_the_heap_stays_small_where_glibc_fills_new_blocks(env):
    assert int(Command(sys.executable, "-c", SCRIPT, env=env).result().ok().output) < 200e6


def test_zeros_are_zero_in_reused_memory_and_harm_no_neighbour():
    script = """
import numpy as np
from harness.host import heap
heap.keep_freed_memory()
rng, kept = np.random.default_rng(0), []
for _ in range(200):
    array = np.zeros(rng.integers(1, 8 << 20), np.uint8)
    assert array.flags.owndata and not array.any()
    written = rng.choice([1, len(array) // 2, len(array)])
    array[:written] = array[-1] = 7
    kept.append((array, np.count_nonzero(array)))
    if len(kept) > 5:
        array, count = kept.pop(rng.integers(5))
        assert np.count_nonzero(array) == count
assert np.zeros(1 << 20, object)[-1] == 0 and np.zeros((999, 999), order="F").flags.f_contiguous
"""
    Command(sys.executable, "-c", script).result().ok()
