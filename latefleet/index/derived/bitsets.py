"""Sets of small numbers as uint64 arrays: n is bit `n & 63` of word `n >> 6`. Spare bits are 0."""

import numpy as np

from latefleet.simd.target import kernel
from latefleet.simd.vectors import lowest_bit, read


def empty(size: int) -> np.ndarray:
    return np.zeros(-(-size // 64), np.uint64)


def full(size: int) -> np.ndarray:
    bits = np.full(-(-size // 64), 2**64 - 1, np.uint64)
    bits[-1:] >>= np.uint64(-size % 64)
    return bits


def of(numbers: np.ndarray, size: int) -> np.ndarray:
    bits = empty(size)
    _add(bits, numbers)
    return bits


def of_mask(mask: np.ndarray) -> np.ndarray:
    bits = empty(len(mask))
    bits.view(np.uint8)[: -(-len(mask) // 8)] = np.packbits(mask, bitorder="little")
    return bits


def as_mask(bits: np.ndarray, start: int, stop: int) -> np.ndarray:
    own = bits[start >> 6 : -(-stop // 64)].view(np.uint8)
    return np.unpackbits(own, bitorder="little")[start & 63 :][: stop - start].view(bool)


def extended(bits: np.ndarray, size: int, mask: np.ndarray) -> np.ndarray:
    """The first `size` bits, followed by those of a bool array."""
    last = as_mask(bits, size & ~63, size)
    return np.concatenate([bits[: size >> 6], of_mask(np.concatenate([last, mask]))])


def count(bits: np.ndarray) -> int:
    return int(np.bitwise_count(bits).sum())


def has(bits: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    return (bits.view(np.uint8)[numbers >> 3] >> (numbers & 7) & 1).astype(bool)


def members(bits: np.ndarray) -> np.ndarray:
    """int64, ascending."""
    return _members(bits, count(bits))


@kernel
def _members(bits: np.ndarray, size: int) -> np.ndarray:
    numbers, found = np.empty(size, np.int64), 0
    for at, half in enumerate(bits.view(np.uint32)):
        left = np.int64(half)
        while left:
            numbers[found] = 32 * at + lowest_bit(left)
            found += 1
            left &= left - 1
    return numbers


def spread(bits: np.ndarray, first: int, bounds: np.ndarray, out: np.ndarray, offset: int) -> None:
    """For each bit `first + n`, sets `bounds[n]` to `bounds[n + 1]` in `out`.

    They are shifted, so that `bounds[0]` is the bit `offset`.
    """
    assert bounds.dtype == np.int64 and bounds.flags.c_contiguous
    _spread(bits, first, first + len(bounds) - 1, bounds.ctypes.data, out, offset - int(bounds[0]))


@kernel
def _spread(
    bits: np.ndarray, first: int, end: int, bounds: int, out: np.ndarray, shift: int
) -> None:
    halves = bits.view(np.uint32)
    for at in range(first >> 5, -(-end // 32)):
        left = np.int64(halves[at])
        while left:
            number = 32 * at + lowest_bit(left)
            left &= left - 1
            if first <= number < end:
                own = bounds + 8 * (number - first)
                for bit in range(read(own, np.int64) + shift, read(own + 8, np.int64) + shift):
                    out[bit >> 6] |= np.uint64(1) << np.uint64(bit & 63)


@kernel
def _add(bits: np.ndarray, numbers: np.ndarray) -> None:
    for number in numbers:
        bits[number >> 6] |= np.uint64(1) << np.uint64(number & 63)
