"""Sets of small numbers as uint64 arrays: n is bit `n & 63` of word `n >> 6`. Spare bits are 0."""

import numpy as np

from latefleet.simd.target import kernel
from latefleet.simd.vectors import lowest_bit


def empty(size: int) -> np.ndarray:
    return np.zeros(-(-size // 64), np.uint64)


def full(size: int) -> np.ndarray:
    bits = np.full(-(-size // 64), 2**64 - 1, np.uint64)
    bits[-1:] >>= np.uint64(-size % 64)
    return bits


def of(numbers: np.ndarray, size: int) -> np.ndarray:
    bits = empty(size)
    add_ranges(bits, numbers, numbers + 1)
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


@kernel
def add_ranges(bits: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> None:
    for at in range(len(starts)):
        for number in range(starts[at], stops[at]):
            bits[number >> 6] |= np.uint64(1) << np.uint64(number & 63)
