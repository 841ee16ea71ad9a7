from types import SimpleNamespace

import numpy as np

from shard_worker import reference
from shard_worker.diagnosis import last_stage
from tests.support.gpu_shards import random_shard
from tests.support.interpreter import interpreted


@interpreted
def test_a_document_is_followed_through_a_gpu_s_stages():
    shard = random_shard([3, 2, 4, 2, 3, 2])
    [query], backend = shard.queries(1), shard.backend()
    document_map = SimpleNamespace(rows=6, vectors=16)
    scores = reference.centroid_scores(shard.codebook, query)
    best = shard.by_ordinal(reference.prune(scores, shard.stored.codes, shard.offsets))
    weakest, between = int(best.argmin()), float(np.sort(best)[:2].mean())
    for settings, stage in [
        ({"ncells": 1}, "probe"),
        ({"ncells": 40, "centroid_threshold": between}, "prune"),
        ({"ncells": 40}, "select"),
    ]:
        found = last_stage(backend, document_map, query, shard.plan(k=6, **settings), None, weakest)
        np.testing.assert_equal(found, stage)
