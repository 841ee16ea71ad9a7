"""Select: the survivors that are worth rescoring, within the vector budget."""

import numpy as np

from latefleet.simd.target import kernel
from shard_worker.cpu.keys import make_key, ordinal_of, score_of, sort_best_first
from shard_worker.cpu.tables import LENGTH, Documents, pointers_of
from shard_worker.plan import Plan


@kernel
def select(
    documents: Documents, keys: np.ndarray, survivors: int, deviation: float, plan: Plan, most: int
) -> tuple[int, int, bool]:
    """Moves the chosen keys to the front. Returns their count, vectors, and budget_reached."""
    sort_best_first(keys, survivors)
    wanted = min(survivors, plan.min_ndocs)
    if survivors > plan.k:
        least = score_of(keys[plan.k - 1]) - plan.margin * deviation
        while wanted < min(survivors, most) and score_of(keys[wanted]) >= least:
            wanted += 1

    selected = vectors = 0
    for at in range(wanted):
        length = pointers_of(documents, ordinal_of(keys[at]))[LENGTH]
        if at < plan.k or vectors + length <= plan.max_vectors:
            keys[selected] = keys[at]
            selected += 1
            vectors += length
    return selected, vectors, selected < wanted


@kernel
def select_all(
    documents: Documents, ordinals: np.ndarray, keys: np.ndarray, allowed: np.ndarray
) -> tuple[int, int]:
    """In storage order, so that the files are read from front to back."""
    selected = vectors = 0
    for row, ordinal in enumerate(ordinals):
        if not len(allowed) or allowed[row]:
            keys[selected] = make_key(0, ordinal)
            selected += 1
            vectors += pointers_of(documents, ordinal)[LENGTH]
    return selected, vectors
