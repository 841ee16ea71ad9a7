"""Each kernel, in Triton's interpreter, against the NumPy reference."""

import mmap
from unittest.mock import patch

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from shard_worker import reference
from shard_worker.cuda.gather import rough_scores
from shard_worker.cuda.probe import TABLE_SCALE, open_cells, score_centroids
from shard_worker.cuda.prune import centroid_max_sim, table_threshold
from shard_worker.cuda.rescore import max_sim
from shard_worker.cuda.select import keep_best
from shard_worker.cuda.tables import StoredVectors
from tests.support.gpu_shards import RAGGED, random_shard
from tests.support.interpreter import interpreted

LONG = [64, 0, 65, 1, 200]


def everything(shard, batch=1):
    return torch.arange(len(shard.ordinals), dtype=torch.int32).expand(batch, -1)


def probed(shard, queries, ncells):
    [block] = shard.prepared(queries).blocks
    scores = score_centroids(shard.tables.centroids, block)
    return scores, open_cells(scores, block, shard.codebook.ncentroids, ncells)


@pytest.mark.parametrize(
    ("dim", "nbits", "lengths"),
    [
        *((128, nbits, RAGGED) for nbits in (1, 2, 4)),
        *((50, nbits, RAGGED) for nbits in (1, 2, 4)),
        (3, 2, RAGGED),
        (96, 4, LONG),
        (32, 2, [0, 0]),
    ],
)
@interpreted
def test_rescoring_has_the_accuracy_of_float32(dim, nbits, lengths):
    shard = random_shard(lengths, dim=dim, nbits=nbits)
    queries = shard.queries(32)
    scores = max_sim(shard.tables, shard.prepared(queries), everything(shard), exact=True)
    assert_allclose(scores[0], shard.scores(queries[0]), atol=1e-5)


@interpreted
def test_rescoring_adds_the_centroids_remainders():
    shard = random_shard(dim=50, remainders=True)
    queries = shard.queries(32)
    scores = max_sim(shard.tables, shard.prepared(queries), everything(shard), exact=True)
    assert_allclose(scores[0], shard.scores(queries[0]), atol=1e-5)


@interpreted
def test_an_estimate_is_close_but_is_not_the_score():
    shard = random_shard()
    queries = shard.queries(32, 5)
    scores = max_sim(shard.tables, shard.prepared(queries), everything(shard, 2), exact=False)
    error = np.abs(scores.numpy() - [shard.scores(query) for query in queries]).max()
    assert 2e-5 < error < 5e-3, error


@interpreted
def test_queries_of_any_length_and_norm_are_rescored():
    shard = random_shard()
    queries, scales = shard.queries(1, 70, 33, 4), np.float32([1e30, 1, 1e-20, 0])
    scaled = [query * scale for query, scale in zip(queries, scales, strict=True)]
    scores = max_sim(shard.tables, shard.prepared(scaled), everything(shard, 4), exact=True)
    for found, query, scale in zip(scores, queries, scales, strict=True):
        assert_allclose(found, shard.scores(query) * scale, atol=2e-5 * scale)


@pytest.mark.parametrize(
    ("dim", "ncentroids", "ncells"), [(128, 300, 3), (50, 33, 33), (7, 1, 1), (32, 300, 40)]
)
@interpreted
def test_the_probe_opens_each_vectors_nearest_cells(dim, ncentroids, ncells):
    shard = random_shard(dim=dim, ncentroids=ncentroids)
    queries = shard.queries(32, 3)
    scores, opened = probed(shard, queries, ncells)
    for table, cells, query in zip(scores.table, opened.cells.numpy(), queries, strict=True):
        expected, count = reference.centroid_scores(shard.codebook, query), len(query)
        assert_allclose(table[:ncentroids, :count] / TABLE_SCALE, expected, atol=5e-4)
        best = -np.sort(-expected.T)[:, :ncells]
        assert_allclose(np.take_along_axis(expected.T, cells[:count], 1), best, atol=5e-4)
        assert all(len(set(lane)) == ncells for lane in cells[:count])
        assert_array_equal(cells[count:], ncentroids)


@pytest.mark.parametrize(("lengths", "ncells"), [(RAGGED, 1), (RAGGED * 8, 12), ([0], 2)])
@interpreted
def test_the_gather_sums_each_lanes_best_gain(lengths, ncells):
    with patch("shard_worker.cuda.tables.LOAD_VECTORS", 10):
        shard = random_shard(lengths)
    _, opened = probed(shard, shard.queries(32, 2), ncells)
    with patch("shard_worker.cuda.gather._MAX_PROGRAMS", 3):
        rough = rough_scores(shard.tables.lists, opened, len(lengths))
    codes, offsets = shard.stored.codes, shard.offsets
    for found, cells, gains in zip(rough, *opened, strict=True):
        table = torch.zeros(32, 41, dtype=torch.int32).scatter(1, cells, gains).T.numpy()
        assert_array_equal(found, shard.by_ordinal(reference.prune(table, codes, offsets)))
        _, rows = reference.gather(cells.numpy(), codes, offsets)
        assert_array_equal(np.flatnonzero(found), np.sort(shard.ordinals[rows]))


@pytest.mark.parametrize(
    ("lengths", "threshold"), [(RAGGED, -1), (RAGGED, 0.5), (LONG, 0.9), ([0, 0], -1)]
)
@interpreted
def test_the_prune_scores_on_centroids_above_the_threshold(lengths, threshold):
    shard = random_shard(lengths)
    queries = [2 * query for query in shard.queries(32, 3)]
    norms, table = shard.prepared(queries).norms, probed(shard, queries, 1)[0].table
    least = table_threshold(threshold, norms)
    sums = centroid_max_sim(shard.tables, table, everything(shard, 2), least)
    for found, query in zip(sums * norms / TABLE_SCALE, queries, strict=True):
        scores = reference.centroid_scores(shard.codebook, query)
        floor = threshold if threshold > -1 else -np.inf
        expected = reference.prune(scores, shard.stored.codes, shard.offsets, floor)
        assert_allclose(found, shard.by_ordinal(expected), atol=0.01)


def after_zeros(tensor, rows):
    """`tensor` behind `rows` rows that take address space but no memory."""
    shape = (rows + len(tensor), *tensor.shape[1:])
    size = int(np.prod(shape)) * tensor.element_size()
    no_reserve = 0x4000
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | no_reserve)
    padded = torch.frombuffer(pages, dtype=tensor.dtype).view(shape)
    padded[rows:] = tensor
    return padded


@pytest.mark.parametrize("rows", [2**31 - 20, 2**32 + 5])
@interpreted
def test_offsets_may_pass_two_to_the_31(rows):
    shard = random_shard()
    near, queries = shard.tables, shard.queries(8)
    far = near._replace(
        starts=near.starts + rows,
        stored=StoredVectors(*(after_zeros(c, rows) for c in near.stored)),
    )
    prepared, ordinals = shard.prepared(queries), everything(shard)
    scores = max_sim(far, prepared, ordinals, exact=True)
    assert_allclose(scores[0], shard.scores(queries[0]), atol=1e-5)

    (table, _), opened = probed(shard, queries, 3)
    least = table_threshold(-1, prepared.norms)
    assert_array_equal(*(centroid_max_sim(each, table, ordinals, least) for each in (near, far)))

    lists = near.lists._replace(
        offsets=near.lists.offsets + rows, documents=after_zeros(near.lists.documents, rows)
    )
    with patch("shard_worker.cuda.gather._MAX_PROGRAMS", 1):
        assert_array_equal(*(rough_scores(each, opened, 12) for each in (near.lists, lists)))


@interpreted
def test_centroid_ids_may_pass_24_bits():
    shard, rows = random_shard(dim=128), 2**24
    stored, queries = shard.tables.stored, shard.queries(8)
    far = shard.tables._replace(
        centroids=after_zeros(shard.tables.centroids, rows),
        stored=stored._replace(codes=stored.codes + rows),
    )
    scores = max_sim(far, shard.prepared(queries), everything(shard), exact=True)
    assert_allclose(scores[0], shard.scores(queries[0]), atol=1e-5)


@pytest.mark.triton
def test_ranking_breaks_ties_by_ordinal_and_puts_empty_slots_last():
    ordinals = torch.tensor([[7, -1, 2, 2**31 - 1, 4, 0, 9, 3]], dtype=torch.int32)
    scores = torch.tensor([[0.0, 9.0, -0.0, 1.5, -2.0, -1.0, 1.5, -torch.inf]])
    assert keep_best(ordinals, scores, 99).ordinals.tolist() == [[9, 2**31 - 1, 2, 7, 0, 4, 3, -1]]
