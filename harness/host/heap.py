"""Tunes glibc's allocator for a process that allocates the same large tensors in every step."""

import contextlib
import ctypes
import functools
import mmap
import os
import platform
import resource
from pathlib import Path
from typing import Any

from harness.patching import Patch, When

# The parameters of mallopt.
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_HUGE_PAGE = 2 << 20

_ZEROS = Patch(
    When.TRAINING,
    "numpy.zeros",
    "Makes a large array of zeros take memory only where it is written. The tuned allocator would "
    "otherwise fill all of it. Old scripts get this too, except under `--notune`.",
)


@functools.cache
def keep_freed_memory() -> None:
    """Makes glibc's allocator keep freed memory for reuse, in huge pages where it can.

    By default glibc returns a large tensor's memory to the kernel, and each training step pays the
    page faults again. The change lasts for the whole process, and also patches `np.zeros` (see
    `keep_zeros_lazy`). Only the first call has an effect, and only with glibc.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        for parameter, value in ((_M_TRIM_THRESHOLD, -1), (_M_MMAP_MAX, 0), (_M_ARENA_MAX, 1)):
            libc.mallopt(parameter, value)
        _ask_for_huge_pages(libc)
        keep_zeros_lazy()


def _ask_for_huge_pages(libc: ctypes.CDLL) -> None:
    """Asks the kernel to back the heap with huge pages, which saves page faults and TLB misses.

    `madvise` applies only to pages that the heap already has, so the heap is first grown by a block
    that is never touched. This is skipped where that block would cost something: if address space
    is limited, or if glibc is set to fill new blocks.
    """
    if os.getenv("MALLOC_PERTURB_") or "malloc.perturb" in os.getenv("GLIBC_TUNABLES", ""):
        return
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    with contextlib.suppress(OSError):
        if Path("/proc/sys/vm/overcommit_memory").read_text().strip() == "2" or max(limits) >= 0:
            return
        libc.malloc.restype = ctypes.c_void_p
        size = os.sysconf("SC_PHYS_PAGES") // 2 * mmap.PAGESIZE
        if block := libc.malloc(ctypes.c_size_t(size)):
            libc.madvise(*_pages_around(block, size), mmap.MADV_HUGEPAGE)
            libc.free(ctypes.c_void_p(block))


def keep_zeros_lazy() -> None:
    """Patches `np.zeros` so that a large array takes memory only where it is written.

    That is NumPy's usual behaviour, on which replay buffers and co-occurrence matrices rely. But
    `keep_freed_memory` stops glibc from giving large blocks an `mmap` of their own, and `calloc`
    then writes zeros to the whole array, which makes all of it resident. Without glibc this does
    nothing.
    """
    import numpy as np

    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)

    def zeros(eager_zeros: Any, *arguments: Any, **options: Any) -> Any:
        array = np.empty(*arguments, **options)
        if type(array) is not np.ndarray or array.nbytes < _HUGE_PAGE or array.dtype.hasobject:
            return eager_zeros(*arguments, **options)
        _clear(libc, array.ctypes.data, array.nbytes)
        return array

    _ZEROS.wrap(zeros)


def _clear(libc: ctypes.CDLL, address: int, size: int) -> None:
    """Zeroes `size` bytes of the heap at `address`, without bringing untouched pages into RAM.

    If some of the pages are not resident, it has the kernel discard the block's pages, which then
    read as zeros. Otherwise it uses `memset`. `libc` is the C library, loaded with ctypes.
    """
    start, length = _pages_around(address, size)
    resident = ctypes.create_string_buffer(length.value // mmap.PAGESIZE)
    libc.mincore(start, length, resident)
    if b"\0" in resident.raw:
        # With huge pages, writing a single element would take 2 MiB.
        libc.madvise(start, length, mmap.MADV_NOHUGEPAGE)
        # A discarded page reads as zeros. The first and the last are shared with other blocks.
        head, tail = -address % mmap.PAGESIZE, (address + size) % mmap.PAGESIZE
        own_pages = _pages_around(address + head, size - head - tail)
        if libc.madvise(*own_pages, mmap.MADV_DONTNEED) == 0:
            ctypes.memset(address, 0, head)
            ctypes.memset(address + size - tail, 0, tail)
            return
    ctypes.memset(address, 0, size)


def _pages_around(address: int, size: int) -> tuple[ctypes.c_void_p, ctypes.c_size_t]:
    """Returns the start and length of the whole pages that hold `size` bytes at `address`.

    Both are ctypes values, for calls such as `madvise` that need a page-aligned range.
    """
    start, end = address - address % mmap.PAGESIZE, address + size
    return ctypes.c_void_p(start), ctypes.c_size_t(end + -end % mmap.PAGESIZE - start)
