"""The order of a segment's ids, which finds a document by bisection and lists them for a scan."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from latefleet.simd.strings import compare_bytes
from latefleet.simd.target import inner, kernel
from latefleet.simd.vectors import read


class _Strings(NamedTuple):
    """The addresses of UTF-8 strings, stored end to end, and of their int64 offsets."""

    content: int
    offsets: int

    @classmethod
    def at(cls, content: np.ndarray, offsets: np.ndarray) -> "_Strings":
        assert content.flags.c_contiguous and offsets.flags.c_contiguous
        assert offsets.dtype == np.int64
        return cls(content.ctypes.data, offsets.ctypes.data)


class PackedIds:
    """Ids to look for, packed once for any number of segments."""

    def __init__(self, ids: Sequence[str]) -> None:
        encoded = [id_.encode(errors="surrogatepass") for id_ in ids]
        lengths = np.fromiter(map(len, encoded), np.int64, len(encoded))
        self._content = np.frombuffer(b"".join(encoded), np.uint8)
        self._offsets = np.cumulative_sum(lengths, include_initial=True)
        self.count, self.strings = len(ids), _Strings.at(self._content, self._offsets)


class IdOrder:
    """Takes the arrays `ids` and `id_offsets`, and sorts them unless `id_order` is there too."""

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._arrays = content, offsets = arrays["ids"], arrays["id_offsets"]
        self._ids = _Strings.at(content, offsets)
        # uint32 [documents]: their positions, by ascending id
        self.positions = arrays["id_order"] if "id_order" in arrays else sort_ids(content, offsets)

    def find(self, ids: Sequence[str] | PackedIds) -> np.ndarray:
        """int64: each id's position, or -1."""
        ids = ids if isinstance(ids, PackedIds) else PackedIds(ids)
        order = self.positions.ctypes.data
        return _find(self._ids, order, len(self.positions), ids.strings, ids.count)


def sort_ids(content: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """A stable argsort, in the order of Python's strings. It frees the GIL, so searches go on."""
    return _merge_sort(_Strings.at(content, offsets), len(offsets) - 1)


@kernel
def _merge_sort(ids: _Strings, count: int) -> np.ndarray:
    order, merged = np.arange(count).astype(np.uint32), np.empty(count, np.uint32)
    width = 1
    while width < count:
        for start in range(0, count, 2 * width):
            middle, stop = min(start + width, count), min(start + 2 * width, count)
            left, right = start, middle
            for at in range(start, stop):
                if left == middle or (
                    right < stop and _compare(ids, order[right], ids, order[left]) < 0
                ):
                    merged[at] = order[right]
                    right += 1
                else:
                    merged[at] = order[left]
                    left += 1
        order, merged, width = merged, order, 2 * width
    return order


@kernel
def _find(ids: _Strings, order: int, count: int, wanted: _Strings, queries: int) -> np.ndarray:
    found = np.full(queries, -1, np.int64)
    for at in range(queries):
        low, high = 0, count
        while low < high:
            middle = (low + high) // 2
            position = read(order + 4 * middle, np.uint32)
            sign = _compare(ids, position, wanted, at)
            if sign == 0:
                found[at] = position
                break
            low, high = (middle + 1, high) if sign < 0 else (low, middle)
    return found


@inner
def _compare(left: _Strings, one: int, right: _Strings, other: int) -> int:
    (address, length), (other_address, other_length) = _string(left, one), _string(right, other)
    return compare_bytes(address, length, other_address, other_length)


@inner
def _string(strings: _Strings, position: int) -> tuple[int, int]:
    start = read(strings.offsets + 8 * np.int64(position), np.int64)
    stop = read(strings.offsets + 8 * np.int64(position) + 8, np.int64)
    return strings.content + start, stop - start
