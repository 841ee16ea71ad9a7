"""Tells the operating system which pages of the mapped files a stage is about to read.

An index can be larger than memory. A page fault then waits for one read, whereas the disk serves
many at once if it is told of them together. Reading ahead would fetch mostly unwanted pages.
"""

import mmap

import numpy as np
from numba import types

from latefleet.simd.target import inner, kernel
from shard_worker.cpu.tables import CODES, LENGTH, RESIDUALS, WEIGHTS, Documents, Pointers

_LONGEST_READ = 2**17  # Linux cuts a longer request to the disk's read-ahead
_madvise = types.ExternalFunction("madvise", types.intc(types.intp, types.intp, types.intc))


def expect_random_reads(array: np.ndarray) -> None:
    _advise(array.ctypes.data, array.nbytes, mmap.MADV_RANDOM)


def will_read(array: np.ndarray) -> np.ndarray:
    """Starts to read all of it."""
    for start in range(0, array.nbytes, _LONGEST_READ):
        size = min(_LONGEST_READ, array.nbytes - start)
        _advise(array.ctypes.data + start, size, mmap.MADV_WILLNEED)
    return array


@inner
def will_need(address: int, size: int) -> None:
    """Starts to read these bytes, and does not wait for them."""
    _advise(address, size, mmap.MADV_WILLNEED)


@inner
def will_need_codes(documents: Documents, row: Pointers) -> None:
    will_need(row[CODES], row[LENGTH] * documents.code_bytes)


@inner
def will_need_residuals(documents: Documents, row: Pointers) -> None:
    will_need(row[WEIGHTS], row[LENGTH] * 2)
    will_need(row[RESIDUALS], row[LENGTH] * documents.residual_bytes)


@kernel
def _advise(address: int, size: int, advice: int) -> None:
    if size:
        _madvise(address - address % mmap.PAGESIZE, size + address % mmap.PAGESIZE, advice)
