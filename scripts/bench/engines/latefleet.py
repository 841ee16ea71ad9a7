"""latefleet in process, on one shard."""

import numpy as np

from coordinator import Searcher

from . import Search, Settings

_EFFORTS = (0.1, 0.2, 0.35, 0.5, 0.7, 1.5, 2, 4, 8)

SWEEP = {k: [{}, *({"effort": effort} for effort in _EFFORTS)] for k in (10, 100, 1000)}


def open_index(index: str, model: str) -> Search:
    searcher = Searcher.open(index, shards=1)

    def search(query: np.ndarray, k: int, settings: Settings) -> list[str]:
        return [hit.id for hit in searcher.search(query, k=k, **settings).hits]

    return search
