"""Select: the survivors that are worth rescoring, within the vector budget."""

import numpy as np

from latefleet.simd.target import inner, kernel
from latefleet.simd.vectors import address_of, lowest_bit, read
from shard_worker.cpu.keys import make_key, row_of, score_of, sort_best_first
from shard_worker.cpu.scratch import Candidates, Pruning
from shard_worker.cpu.tables import LENGTH, Documents, pointers_of
from shard_worker.cpu.ties import prefer_first_copies
from shard_worker.plan import Plan


@kernel
def select(
    documents: Documents,
    candidates: Candidates,
    found: int,
    keys: np.ndarray,
    work: Pruning,
    survivors: int,
    margin: float,
    plan: Plan,
) -> tuple[int, int, bool]:
    """Moves the chosen keys to the front. Returns their count, vectors, and budget_reached."""
    sort_best_first(keys, survivors)
    wanted = min(survivors, plan.min_ndocs)
    if survivors > plan.k:
        least = score_of(keys[min(plan.rank, survivors) - 1]) - margin
        while wanted < min(survivors, plan.max_ndocs) and score_of(keys[wanted]) >= least:
            wanted += 1
        kth, first = score_of(keys[plan.k - 1]), plan.k - 1
        if score_of(keys[min(wanted, survivors - 1)]) == kth:  # the cut falls within a tie
            while first and score_of(keys[first - 1]) == kth:
                first -= 1
            prefer_first_copies(documents, candidates, found, keys[:wanted], first, work)

    selected = vectors = charged = 0
    for at in range(wanted):
        length = pointers_of(documents, row_of(keys[at]))[LENGTH]
        charge = min(length, plan.max_charge)
        if at < plan.k or charged + charge <= plan.max_vectors:
            keys[selected] = keys[at]
            selected += 1
            vectors += length
            charged += charge
    return selected, vectors, selected < wanted


@kernel
def select_all(documents: Documents, keys: np.ndarray, allowed: np.ndarray) -> tuple[int, int]:
    """In storage order, so that the files are read from front to back."""
    selected = 0
    for first in range(0, documents.rows, 32):
        left = (1 << min(32, documents.rows - first)) - 1
        if len(allowed):
            left = read(address_of(allowed) + (first >> 3), np.uint32)
        while left:
            keys[selected] = make_key(0, first + lowest_bit(left))
            selected += 1
            left &= left - 1
    return selected, _vectors(documents, keys[:selected])


@kernel
def select_given(documents: Documents, keys: np.ndarray, rows: np.ndarray) -> tuple[int, int]:
    for at, row in enumerate(rows):
        keys[at] = make_key(0, row)
    return len(rows), _vectors(documents, keys[: len(rows)])


@inner
def _vectors(documents: Documents, keys: np.ndarray) -> int:
    vectors = 0
    for key in keys:
        vectors += pointers_of(documents, row_of(key))[LENGTH]
    return vectors
