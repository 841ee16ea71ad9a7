"""The loops that merge runs, look up terms and set bits. Bit n is bit n % 64 of word n // 64."""

from typing import Any

import numpy as np

from latefleet.simd.strings import compare_bytes
from latefleet.simd.target import inner, kernel
from latefleet.simd.vectors import address_of, prefetch

_ONE = np.uint64(1)


@inner
def _compare_terms(terms: int, offsets: np.ndarray, left: int, right: int) -> int:
    a, b = offsets[left], offsets[right]
    return compare_bytes(terms + a, offsets[left + 1] - a, terms + b, offsets[right + 1] - b)


@inner
def _precedes(terms: int, offsets: np.ndarray, left: int, right: int) -> bool:
    gap = _compare_terms(terms, offsets, left, right)
    return gap < 0 or (gap == 0 and left < right)


@kernel
def merge(
    terms: np.ndarray, offsets: np.ndarray, heap: np.ndarray, last: int, limit: int
) -> tuple[np.ndarray, np.ndarray, int]:
    """Takes up to `limit` terms in order from `heap`, which has each run's next term and its end.

    Returns them, whether each differs from the one before (`last`), and the heap's new size.
    """
    order, is_new = np.empty(limit, np.int64), np.empty(limit, np.bool_)
    base, size, taken = address_of(terms), len(heap), 0
    while size and taken < limit:
        term, end = heap[0, 0], heap[0, 1]
        order[taken] = term
        is_new[taken] = last < 0 or _compare_terms(base, offsets, last, term) != 0
        taken, last, term = taken + 1, term, term + 1
        if term == end:
            size -= 1
            term, end = heap[size, 0], heap[size, 1]
        at = 0
        while 2 * at + 1 < size:
            child = 2 * at + 1
            if child + 1 < size and _precedes(base, offsets, heap[child + 1, 0], heap[child, 0]):
                child += 1
            if _precedes(base, offsets, term, heap[child, 0]):
                break
            heap[at, 0], heap[at, 1], at = heap[child, 0], heap[child, 1], child
        heap[at, 0], heap[at, 1] = term, end
    return order[:taken], is_new[:taken], size


@kernel
def concatenate(content: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    joined, end = np.empty(sizes.sum(), np.uint8), 0
    for piece in range(len(starts)):
        for at in range(sizes[piece]):
            joined[np.uint64(end + at)] = content[np.uint64(starts[piece] + at)]
        end += sizes[piece]
    return joined


@kernel
def search(
    terms: np.ndarray,
    offsets: np.ndarray,
    first: int,
    end: int,
    skipped: int,
    keys: np.ndarray,
    key_offsets: np.ndarray,
) -> np.ndarray:
    """For each key, how many terms are below it, and how many are not above it: [keys, 2].

    Only the terms from `first` to `end` are read, without their first `skipped` bytes. All keys
    take each step together, so that their cache misses overlap.
    """
    count, size = len(key_offsets) - 1, end - first
    base, key_base = address_of(terms) + skipped, address_of(keys)
    found = np.full((count, 2), first, np.int64)
    while size:
        half = size // 2
        for key in range(count):
            prefetch(address_of(offsets) + 8 * (found[key, 0] + half))
        for key in range(count):
            prefetch(base + offsets[found[key, 0] + half])
            prefetch(base + offsets[found[key, 0] + half + 1] - skipped - 1)
        for key in range(count):
            term, at = found[key, 0] + half, key_offsets[key]
            length = offsets[term + 1] - offsets[term] - skipped
            gap = compare_bytes(
                base + offsets[term], length, key_base + at, key_offsets[key + 1] - at
            )
            found[key, 0] += (size - half) * (gap < 0)
            found[key, 1] = max(found[key, 1], (term + 1) * (gap <= 0))
        size = half
    return found


@inner
def _ancestor(node: Any, objects: np.ndarray, documents: int, depth: int) -> int:
    """The node at or around `node` whose path has `depth` parts, or -1."""
    while node >= documents:
        if objects[node - documents, 1] <= depth:
            return node if objects[node - documents, 1] == depth else -1
        node = np.int64(objects[node - documents, 0])
    return -1 if depth else node


@inner
def _set_bit(bits: np.ndarray, at: int) -> None:
    bits[np.uint64(at) >> np.uint64(6)] |= _ONE << np.uint64(at & 63)


@inner
def _scatter(
    bits: np.ndarray, nodes: np.ndarray, objects: np.ndarray, documents: int, depth: int
) -> None:
    direct = 0 if depth else documents
    for at in range(len(nodes)):
        node: Any = np.int64(nodes[at])
        if node >= direct:
            node = _ancestor(node, objects, documents, depth)
        if node >= 0:
            _set_bit(bits, node)


@kernel
def mark(
    bits: np.ndarray,
    spans: np.ndarray,
    postings: np.ndarray,
    objects: np.ndarray,
    documents: int,
    depth: int,
    blocks: np.ndarray,
    bitsets: np.ndarray,
) -> None:
    """Sets the bit of the node at `depth` around each posting in `spans`, [n, 2].

    A row of `blocks` is a start and a stop in the postings, and the first block whose documents
    its bitset includes. Whole blocks are taken from their bitsets.
    """
    for span in range(len(spans)):
        start, stop = spans[span, 0], spans[span, 1]
        prefetch(address_of(postings) + 4 * spans[min(span + 8, len(spans) - 1), 0])
        first, beyond = 0, 0 if depth else len(blocks)
        while first < beyond:
            middle = (first + beyond) // 2
            first, beyond = (middle + 1, beyond) if blocks[middle, 0] < start else (first, middle)
        last = first - 1
        while not depth and last + 1 < len(blocks) and blocks[last + 1, 1] <= stop:
            last += 1
        if last >= first:
            _scatter(bits, postings[blocks[last, 1] : stop], objects, documents, depth)
            stop = blocks[first, 0]
        _scatter(bits, postings[start:stop], objects, documents, depth)
        while last >= first:
            whole, before = bitsets[last], bitsets[max(first - 1, 0)]
            if blocks[last, 2] < first:
                for word in range(len(whole)):
                    bits[word] |= whole[word] & ~before[word]
            else:
                for word in range(len(whole)):
                    bits[word] |= whole[word]
            last = blocks[last, 2] - 1


@kernel
def has_live(
    nodes: np.ndarray,
    objects: np.ndarray,
    documents: int,
    start: int,
    stop: int,
    live: np.ndarray,
    offset: int,
) -> bool:
    """Whether a node is in a live document from `start`, which is bit `offset`, to `stop`."""
    for at in range(len(nodes)):
        document = _ancestor(np.int64(nodes[at]), objects, documents, 0)
        if start <= document < stop:
            bit = document - start + offset
            if live[bit >> 6] >> np.uint64(bit & 63) & _ONE:
                return True
    return False


@inner
def _copy_some(source: np.ndarray, start: int, stop: int, target: np.ndarray, offset: int) -> None:
    for at in range(start, stop):
        if source[at >> 6] >> np.uint64(at & 63) & _ONE:
            _set_bit(target, at - start + offset)


@kernel
def copy_bits(source: np.ndarray, start: int, stop: int, target: np.ndarray, offset: int) -> None:
    """ORs bits `start` to `stop` of `source` into `target`, from its bit `offset` on."""
    head = min(-offset & 63, stop - start)
    _copy_some(source, start, start + head, target, offset)
    start, offset = start + head, offset + head
    words = max((stop - start) // 64 - 1, 0)  # each reads the word after it too
    low, high, out = source[start >> 6 :], source[(start >> 6) + 1 :], target[offset >> 6 :]
    down, up = np.uint64(start & 63), np.uint64(63 - (start & 63))
    for word in range(words):
        out[word] |= low[word] >> down | high[word] << up << _ONE
    _copy_some(source, start + 64 * words, stop, target, offset + 64 * words)
