"""The CUDA cascade, on CPU tensors, beside the CPU back end on one clustered corpus."""

from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

from latefleet.api.settings import SearchSettings
from shard_worker.cpu.backend import CpuBackend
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


def search_both(queries, **settings):
    cpu, cuda, size = backends()
    plan = make_plan(SearchSettings(**settings), size)
    on_cuda = cuda.search(queries, plan._replace(adaptive=False))
    return cpu.search(queries, plan).split(), on_cuda.split(), plan


def sentence(seed):
    return tokens(32, DIM, 100 + seed)


def keywords(seed):
    """Three words, and padding that repeats them."""
    noise = np.random.default_rng(seed).standard_normal((32, DIM)) * 0.1 / DIM**0.5
    return unit(tokens(3, DIM, 200 + seed)[np.arange(32) % 3] + noise)


@interpreted
def test_exhaustive_scores_agree():
    queries = [sentence(0), tokens(40, DIM, 99)]
    on_cpu, on_cuda, _ = search_both(queries, k=DOCUMENTS, exhaustive=True)
    for cpu, cuda in zip(on_cpu, on_cuda, strict=True):
        assert_equal(sorted(cuda.rows), list(range(DOCUMENTS)))
        by_ordinal = [np.array(found.scores)[np.argsort(found.rows)] for found in (cpu, cuda)]
        assert_allclose(*by_ordinal, atol=0.001, rtol=0)


@pytest.mark.parametrize(("make", "is_deepened"), [(sentence, False), (keywords, True)])
@interpreted
def test_default_recall_is_at_least_the_cpus_though_the_prune_cuts(make, is_deepened):
    queries = [make(seed) for seed in range(20)]
    on_cpu, on_cuda, plan = search_both(queries)
    truth = backends()[0].search(queries, plan._replace(exhaustive=True)).split()
    cpu, cuda = (
        np.mean([np.isin(a.rows, b.rows) for a, b in zip(truth, found, strict=True)])
        for found in (on_cpu, on_cuda)
    )
    assert cuda >= cpu - 0.01 and cpu > 0.9, (cpu, cuda)
    for found in on_cuda:
        counts = trace(found)
        assert counts.rescored_docs < counts.pruned_docs_kept < counts.candidate_docs, counts
        assert_equal(counts.pruned_docs_kept == plan.max_pruned, is_deepened)
