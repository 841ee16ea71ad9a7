import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from latefleet.api.errors import InvalidArgument
from latefleet.codec.clustering import train_codebook
from latefleet.codec.codebook import Codebook, check_unit_vectors
from latefleet.codec.sampling import centroid_count
from latefleet.index.derived.postings import RowRange, invert
from tests.support.shards import codebook_for, tokens


@pytest.mark.parametrize("dim", [20, 128, 130])
@pytest.mark.parametrize(("nbits", "cosine"), [(1, 0.94), (2, 0.98), (4, 0.998)])
def test_stored_vectors_are_unit_and_close_to_their_source(dim, nbits, cosine):
    codebook, vectors = codebook_for(dim, nbits), tokens(500, dim, 7)
    stored = codebook.compress(vectors)
    restored = codebook.decompress(stored)
    assert stored.residuals.shape == (500, -(-dim * nbits // 8))
    assert np.linalg.norm(restored, axis=1) == pytest.approx(1, abs=0.01)
    assert (restored * vectors).sum(axis=1).mean() > cosine


def test_a_vector_compresses_the_same_whatever_it_is_batched_with():
    codebook, vectors = codebook_for(48, 2), tokens(200, 48, 3).astype(np.float16)
    for whole, part in zip(
        codebook.compress(vectors), codebook.compress(vectors[77:80]), strict=True
    ):
        assert (whole[77:80] == part).all()


def test_a_vector_goes_to_nearly_its_nearest_centroid():
    codebook, vectors = codebook_for(128, 2), tokens(1000, 128, 3)
    scores = vectors @ codebook.rotation @ codebook.centroids.T / 127
    chosen = scores[np.arange(1000), codebook.compress(vectors).codes]
    assert (scores.max(axis=1) - chosen < 0.02).mean() > 0.98


def test_a_seed_gives_one_codebook_on_any_number_of_threads():
    sample = tokens(3000, 32, 1).astype(np.float16)
    one, two = (train_codebook(sample, 3000, 2, 5, threads).arrays() for threads in (1, 2))
    assert all((one[name] == two[name]).all() for name in one)
    assert Codebook(**one).nbits == 2


@pytest.mark.parametrize(
    "sample", [np.eye(1, 8), np.eye(1, 8).repeat(500, 0), np.eye(8), [[1], [-1]] * 9]
)
def test_degenerate_samples_still_reconstruct(sample):
    sample = np.array(sample, np.float32)
    codebook = train_codebook(sample, len(sample), 4, 0, 1)
    restored = codebook.decompress(codebook.compress(sample))
    assert (restored * sample).sum(axis=1) == pytest.approx(1, abs=0.02)


def test_four_billion_vectors_get_more_than_2_to_the_18_centroids():
    assert 2**18 <= centroid_count(4 * 10**9) <= 2**22


@pytest.mark.parametrize(
    ("value", "cause"), [(np.nan, "NaN"), (np.inf, "infinity"), (3, "length 3")]
)
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_bad_vector_is_refused_by_row(value, cause, dtype):
    vectors = np.eye(32, dtype=dtype)
    vectors[5, 5] = value
    with pytest.raises(InvalidArgument, match=f"row 105 .*{cause}"):
        check_unit_vectors(vectors, first_row=100)


@given(st.lists(st.lists(st.integers(0, 9), max_size=8), max_size=12))
def test_a_cells_list_holds_each_of_its_documents_once_in_order(documents):
    codes = np.array([code for document in documents for code in document], np.uint16)
    offsets, entries = invert([RowRange(codes, np.cumsum([0, *map(len, documents)]), 0)], 10)
    for cell in range(10):
        expected = [at for at, document in enumerate(documents) if cell in document]
        assert entries[offsets[cell] : offsets[cell + 1]].tolist() == expected
