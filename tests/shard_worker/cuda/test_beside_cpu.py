"""The CUDA cascade, on CPU tensors, beside the CPU back end on one clustered corpus."""

from functools import cache
from unittest.mock import patch

import numpy as np
from numpy.testing import assert_allclose, assert_equal

from latefleet.api.settings import SearchSettings
from shard_worker.cpu.backend import CpuBackend
from shard_worker.cuda.depths import Round
from shard_worker.cuda.device import Interpreter
from shard_worker.cuda.loading import load
from shard_worker.cuda.memory import Extent
from shard_worker.plan import Size, make_plan
from tests.support.interpreter import interpreted
from tests.support.shards import corpus, tokens, trace, unit

DIM, DOCUMENTS = 128, 3000


@cache
def backends():
    lengths = np.random.default_rng(0).integers(0, 25, DOCUMENTS)
    document_map = corpus(lengths, DIM).document_map(cuts=[700, 2000])
    codebook = document_map.codebook
    size = Size(DOCUMENTS, document_map.vectors, codebook.ncentroids, len(codebook.group_centres))
    cuda, _ = load(document_map, Extent(DOCUMENTS, document_map.vectors), Interpreter())
    return CpuBackend(document_map), cuda, size


def sentence(seed):
    return tokens(32, DIM, 100 + seed)


def keywords(seed):
    """Three words, and padding that repeats them."""
    noise = np.random.default_rng(seed).standard_normal((32, DIM)) * 0.1 / DIM**0.5
    return unit(tokens(3, DIM, 200 + seed)[np.arange(32) % 3] + noise)


@interpreted
def test_exhaustive_scores_agree():
    queries = [sentence(0), tokens(40, DIM, 99)]
    *both, size = backends()
    plan = make_plan(SearchSettings(k=DOCUMENTS, exhaustive=True), size)
    on_cpu, on_cuda = (backend.search(queries, plan).split() for backend in both)
    for cpu, cuda in zip(on_cpu, on_cuda, strict=True):
        assert_equal(sorted(cuda.rows), list(range(DOCUMENTS)))
        by_ordinal = [np.array(found.scores)[np.argsort(found.rows)] for found in (cpu, cuda)]
        assert_allclose(*by_ordinal, atol=0.001, rtol=0)


@interpreted
def test_queries_whose_hits_the_gather_ranked_low_go_on_to_a_deeper_round():
    cpu, cuda, size = backends()
    weak = unit(np.random.default_rng(0).standard_normal((4, 1, DIM)))
    queries = [*map(sentence, range(4)), *map(keywords, range(4)), *weak]
    plan, rounds = make_plan(SearchSettings(), size), (Round(24, 400), Round(0, DOCUMENTS))
    with (
        patch("shard_worker.cuda.backend._FEW_VECTORS", 0),
        patch("shard_worker.cuda.backend.rounds_of", side_effect=[rounds[:1], rounds]),
    ):
        shallow, deepened = (cuda.search(queries, plan).split() for _ in range(2))
    truth = cpu.search(queries, plan._replace(exhaustive=True)).split()
    before, after = (
        np.mean([np.isin(a.rows, b.rows) for a, b in zip(truth, found, strict=True)], 1)
        for found in (shallow, deepened)
    )
    estimates = np.array([trace(found).pruned_docs_kept for found in deepened])
    assert before.min() < after.min() == 1, (before, after, estimates)
    assert (estimates[-4:] == DOCUMENTS).all() and (estimates <= 400).any(), estimates
    assert all(trace(found).rescored_docs < 100 for found in deepened)
    assert len({trace(found).latency_ms for found in deepened}) == 1
