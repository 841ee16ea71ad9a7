"""Each kernel, in Triton's interpreter, against the NumPy reference."""

import mmap
from unittest.mock import patch

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from latefleet.index.derived import bitsets
from shard_worker import reference
from shard_worker.cuda.depths import Depths
from shard_worker.cuda.kernels import tiles
from shard_worker.cuda.kernels.gather import rough_scores
from shard_worker.cuda.kernels.masks import make_mask
from shard_worker.cuda.kernels.probe import TABLE_SCALE, Tally, open_cells, score_centroids
from shard_worker.cuda.kernels.prune import PROMISING, estimate
from shard_worker.cuda.kernels.queries import rounded
from shard_worker.cuda.kernels.ranking import EMPTY, Ranked, keep_best, keys_of, thin, unpack
from shard_worker.cuda.kernels.rescore import max_sim
from shard_worker.cuda.kernels.select import select
from shard_worker.cuda.kernels.tiles import Tile
from shard_worker.cuda.tables import StoredVectors
from tests.support.gpu_shards import RAGGED, random_shard
from tests.support.interpreter import interpreted

LONG = [64, 0, 65, 1, 200]


def tiled(**changed):
    """The interpreter's own tiles are so large that most loops would run once."""
    return patch.object(tiles, "current", tiles.current._replace(**changed))


def scored(shard, queries, tables=None):
    ranked = shard.everything(len(queries))
    with tiled(rescoring=tiles.GPU.rescoring._replace(programs=2)):
        max_sim(tables or shard.tables, shard.prepared(queries), ranked)
    return unpack(ranked.keys.numpy())[1]


def probed(shard, queries, ncells):
    prepared, (cells, entries) = shard.prepared(queries), torch.zeros(2, len(queries)).long()
    scores = score_centroids(shard.tables.centroids, prepared, 0)
    is_open = torch.zeros((len(queries), shard.codebook.ncentroids // 32 + 1), dtype=torch.int32)
    wanted, tally = torch.full((len(queries),), ncells), Tally(is_open, cells, entries)
    return scores, open_cells(scores, prepared, 0, shard.tables.lists, wanted, ncells + 1, tally)


def gathered(lists, opened, documents):
    """The rough scores by ordinal."""
    marks = torch.zeros((len(opened.cells), documents), dtype=torch.int64)
    keys, counts = rough_scores(lists, [opened], torch.zeros(len(marks)).long(), marks)
    assert not marks.any()
    for rough, own, count in zip(marks.numpy(), keys.numpy(), counts, strict=True):
        np.add.at(rough, unpack(own[:count])[0], own[:count] >> 32)
    return marks.numpy()


def estimated(shard, queries, threshold=-1.0, promising=0, tables=None):
    """The keys by ordinal, each query's margin, and how many documents it dropped."""
    ranked, own = shard.everything(len(queries)), rounded(shard.prepared(queries))
    thresholds = torch.full((len(queries),), threshold, dtype=torch.float64)
    with tiled(estimating=tiles.GPU.estimating._replace(programs=2)):
        bounds = torch.full((len(queries),), promising)
        dropped = estimate(tables or shard.tables, own, ranked, thresholds, bounds)
    return ranked.keys.numpy(), own.margins.numpy(), dropped.numpy()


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
    scores = scored(shard, queries)
    assert_allclose(scores[0], shard.scores(queries[0]), atol=1e-5)


@interpreted
def test_rescoring_adds_the_centroids_remainders():
    shard = random_shard(dim=50, remainders=True)
    queries = shard.queries(32)
    scores = scored(shard, queries)
    assert_allclose(scores[0], shard.scores(queries[0]), atol=1e-5)


@pytest.mark.parametrize(
    ("dim", "nbits", "lengths"),
    [(128, 1, RAGGED), (128, 2, LONG), (128, 4, RAGGED), (50, 2, RAGGED), (3, 2, [0, 5, 1])],
)
@interpreted
def test_an_estimate_is_within_the_margin_of_the_score(dim, nbits, lengths):
    shard = random_shard(lengths, dim=dim, nbits=nbits)
    queries = [3 * query for query in shard.queries(40, 1)]
    keys, margins, _ = estimated(shard, queries)
    for own, margin, query in zip(keys, margins, queries, strict=True):
        assert_allclose(unpack(own)[1], shard.scores(query), atol=margin, rtol=0)
        assert margin < 0.04 * len(query)


@interpreted
def test_estimates_remember_which_candidates_were_promising():
    shard = random_shard()
    [keys], _, _ = estimated(shard, shard.queries(2), promising=int(keys_of(np.array(4))))
    assert_array_equal(keys & PROMISING.value > 0, np.arange(12) <= 4)
    assert_array_equal(unpack(keys)[0], np.arange(12))


@pytest.mark.parametrize(
    ("k", "surprises", "is_unsure"),
    [
        (1, [19], True),
        (10, [19], True),
        (10, [20], False),
        (40, [0, 39], False),
        (40, [0, 1, 39], True),
    ],
)
@interpreted
def test_a_query_is_unsure_if_the_gather_ranked_its_best_estimates_low(k, surprises, is_unsure):
    places = np.arange(50)
    keys = ((50 - places) << 32) + keys_of(places) + ~np.isin(places, surprises) * PROMISING.value
    depths = Depths(*torch.full((len(Depths._fields), 1), 50))._replace(k=torch.tensor([k]))
    survivors, lengths = Ranked(torch.tensor(keys)[None], torch.tensor([50])), torch.ones(50).int()
    assert_array_equal(select(survivors, lengths, torch.zeros(1), depths).is_unsure, [is_unsure])


@interpreted
def test_queries_of_any_length_and_norm_are_rescored():
    shard = random_shard()
    queries, scales = shard.queries(1, 70, 33, 4), np.float32([1e30, 1, 1e-20, 0])
    scaled = [query * scale for query, scale in zip(queries, scales, strict=True)]
    scores = scored(shard, scaled)
    for found, query, scale in zip(scores, queries, scales, strict=True):
        assert_allclose(found, shard.scores(query) * scale, atol=2e-5 * scale)


@pytest.mark.parametrize(
    ("dim", "ncentroids", "ncells"), [(128, 300, 3), (50, 33, 33), (7, 1, 1), (32, 300, 140)]
)
@interpreted
def test_the_probe_opens_each_vectors_nearest_cells(dim, ncentroids, ncells):
    shard = random_shard(dim=dim, ncentroids=ncentroids)
    queries = shard.queries(32, 3)
    scores, opened = probed(shard, queries, ncells)
    for table, cells, used, query in zip(scores.table, *opened[::2], queries, strict=True):
        cells = cells[:, :ncells].numpy()
        expected, count = reference.centroid_scores(shard.codebook, query), len(query)
        assert_allclose(table[:ncentroids, :count] / TABLE_SCALE, expected, atol=5e-4)
        best = -np.sort(-expected.T)[:, :ncells]
        assert_allclose(np.take_along_axis(expected.T, cells[:count], 1), best, atol=5e-4)
        assert all(len(set(lane)) == ncells for lane in cells[:count])
        assert_array_equal(used, [ncells] * count + [0] * (32 - count))


@pytest.mark.parametrize(("lengths", "ncells"), [(RAGGED, 1), (RAGGED * 8, 12), ([0], 2)])
@interpreted
def test_the_gather_sums_each_lanes_best_gain(lengths, ncells):
    with patch("shard_worker.cuda.tables.LOAD_VECTORS", 10):
        shard = random_shard(lengths)
    _, opened = probed(shard, shard.queries(32, 2), ncells)
    with tiled(marking=Tile(64, 4, programs=6)):
        rough = gathered(shard.tables.lists, opened, len(lengths))
    codes, offsets = shard.stored.codes, shard.offsets
    for found, cells, gains, counts in zip(rough, *opened, strict=True):
        cells, gains = (each[counts > 0, :ncells] for each in (cells.long(), gains))
        table = torch.zeros(len(cells), 40, dtype=torch.int32).scatter(1, cells, gains).T.numpy()
        assert_array_equal(found, shard.by_ordinal(reference.prune(table, codes, offsets)))
        _, rows = reference.gather(cells.numpy(), codes, offsets)
        assert_array_equal(np.flatnonzero(found), np.sort(shard.ordinals[rows]))


@pytest.mark.parametrize("threshold", [-0.9, 0.7])
@interpreted
def test_the_prune_drops_documents_with_no_centroid_above_the_threshold(threshold):
    shard = random_shard()
    queries = [2 * query for query in shard.queries(34, 3)]
    keys, _, counts = estimated(shard, queries, threshold)
    for own, count, query in zip(keys, counts, queries, strict=True):
        nearest = reference.centroid_scores(shard.codebook, query).max(1)[shard.stored.codes]
        runs = np.split(nearest, shard.offsets[1:-1])
        is_weak = shard.by_ordinal(np.array([not (run >= threshold).any() for run in runs]))
        assert_array_equal(own == EMPTY.value, is_weak)
        assert_array_equal(count, is_weak.sum())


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
    scores = scored(shard, queries, tables=far)
    assert_allclose(scores[0], shard.scores(queries[0]), atol=1e-5)

    assert_array_equal(*(estimated(shard, queries, tables=each)[0] for each in (near, far)))

    _, opened = probed(shard, queries, 3)
    lists = near.lists._replace(
        offsets=near.lists.offsets + rows, documents=after_zeros(near.lists.documents, rows)
    )
    with tiled(marking=Tile(32, 16, programs=2)):
        assert_array_equal(*(gathered(each, opened, 12) for each in (near.lists, lists)))


@interpreted
def test_centroid_ids_may_pass_24_bits():
    shard, rows = random_shard(dim=128), 2**24
    stored, queries = shard.tables.stored, shard.queries(8)
    far = shard.tables._replace(
        centroids=after_zeros(shard.tables.centroids, rows),
        stored=stored._replace(codes=stored.codes + rows),
    )
    scores = scored(shard, queries, tables=far)
    assert_allclose(scores[0], shard.scores(queries[0]), atol=1e-5)
    assert_array_equal(estimated(shard, queries, tables=far)[0], estimated(shard, queries)[0])


@pytest.mark.parametrize("spread", [1, 5, 2**31 - 2])
@interpreted
def test_ranking_keeps_the_best_with_ties_by_ordinal(spread):
    random, counts = np.random.default_rng(spread), np.array([0, 1, 9, 150, 150, 97])
    wanted = torch.tensor([3, 1, 99, 1, 20, 96])
    ordinals = random.permuted(np.tile([*range(149), 2**31 - 1], (6, 1)), axis=1)
    scores, is_dropped = random.integers(-spread, spread, (6, 150)), random.random((6, 150)) < 0.1
    keys = np.where(is_dropped, EMPTY.value, (scores << 32) + keys_of(ordinals))
    with (
        tiled(ranking=Tile(8, 128), sweeping=Tile(4, 16, programs=12)),
        patch("shard_worker.cuda.kernels.ranking._FEWEST_PEAKS", 4),
    ):
        thinned = thin(Ranked(torch.tensor(keys), torch.tensor(counts)), wanted)
        assert thinned.counts[4] < 50
        kept = keep_best(thinned, wanted)
    for at, (own, count) in enumerate(zip(*kept, strict=True)):
        listed = np.flatnonzero(~is_dropped[at, : counts[at]])
        best = listed[np.lexsort((ordinals[at, listed], -scores[at, listed]))][: wanted[at]]
        assert_array_equal(unpack(-np.sort(-own[:count].numpy()))[0], ordinals[at, best])


@pytest.mark.parametrize(("first", "count"), [(0, 64), (70, 99), (5, 0)])
@interpreted
def test_a_mask_has_the_rows_bits_in_the_order_of_the_ordinals(first, count):
    random = np.random.default_rng(0)
    allowed, rows = random.random(200) < 0.5, first + random.permutation(count)
    mask = make_mask(bitsets.of_mask(allowed), torch.tensor(rows, dtype=torch.int32), first)
    bits = np.unpackbits(mask.numpy().view(np.uint8), bitorder="little")
    assert_array_equal(bits[:count], allowed[rows])
