"""Asking for huge pages takes no memory."""

import sys

import pytest

from tests.support.processes import Command

SCRIPT = """
import psutil
from harness.host import process
process.keep_freed_memory()
print(psutil.Process().memory_info().rss)
"""


@pytest.mark.parametrize(
    "env", [{}, {"MALLOC_PERTURB_": "165"}, {"GLIBC_TUNABLES": "glibc.malloc.perturb=165"}]
)
def test_the_heap_stays_small_where_glibc_fills_new_blocks(env):
    assert int(Command(sys.executable, "-c", SCRIPT, env=env).result().ok().output) < 200e6
