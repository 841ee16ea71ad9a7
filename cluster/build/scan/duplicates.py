"""Finds repeated ids by their hashes, which wait on disk so that memory does not grow with them."""

from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np
import xxhash

id_hash = xxhash.xxh3_64_intdigest
_RANGES = 32  # of hash values; one is sorted at a time
_RANGE_STARTS = np.arange(_RANGES, dtype=np.uint64) * np.uint64(2**64 // _RANGES)


class IdHashes:
    """The hashes of each piece's ids, kept in a temporary file."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._count = file, 0
        self._bounds: list[np.ndarray] = []  # for each piece, where its ranges are in the file

    def add(self, hashes: np.ndarray) -> None:
        """Takes the next piece's, in ascending order."""
        self._bounds.append(
            self._count + np.append(hashes.searchsorted(_RANGE_STARTS), len(hashes))
        )
        self._file.write(hashes.data)
        self._count += len(hashes)

    def suspects(self) -> dict[int, np.ndarray]:
        """By piece, its hashes that occur more than once in the corpus."""
        repeated = np.concatenate([repeated_hashes(self._range(at)) for at in range(_RANGES)])
        found = {}
        for piece, bounds in enumerate(self._bounds if len(repeated) else ()):
            own = self._read(bounds[0], bounds[-1])
            is_repeated = repeated.take(repeated.searchsorted(own), mode="clip") == own
            if is_repeated.any():
                found[piece] = own[is_repeated]
        return found

    def _range(self, number: int) -> np.ndarray:
        return np.concatenate([self._read(*each[number : number + 2]) for each in self._bounds])

    def _read(self, start: int, stop: int) -> np.ndarray:
        self._file.seek(8 * start)
        return np.frombuffer(self._file.read(8 * (stop - start)), np.uint64)


def repeated_hashes(hashes: np.ndarray) -> np.ndarray:
    """Sorts `hashes` in place, since there may be one for every document of a corpus."""
    hashes.sort()
    return np.unique(hashes[1:][hashes[1:] == hashes[:-1]])


def repeated_ids(places: Iterable[tuple[str, str]]) -> Iterator[tuple[str, str, str]]:
    """Takes ids with their places. Yields each repeat with its first place and its own."""
    first: dict[str, str] = {}
    for identifier, where in places:
        if identifier in first:
            yield identifier, first[identifier], where
        first.setdefault(identifier, where)


def describe_duplicate(identifier: str, first: str, again: str, noun: str = "document") -> str:
    return f"duplicate id {identifier!r} at {first} and {again}; give every {noun} its own id"
