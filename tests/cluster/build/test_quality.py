import numpy as np
import pytest

from cluster.build import quality
from latefleet.index.reader import Index
from tests.support.builds import build
from tests.support.stored_indexes import read_back, unit_vectors, write_vectors_folder


def test_the_report_matches_the_stored_vectors_and_follows_the_bits(tmp_path):
    vectors = unit_vectors([100] * 100, dim=32)
    folder, recalls = write_vectors_folder(tmp_path / "vectors", vectors), []
    for nbits in (1, 4):
        report = build([folder], tmp_path / str(nbits), nbits=nbits)
        lost = np.concatenate(read_back(Index.open(report.index))[1]) - np.concatenate(vectors)
        error = np.square(lost).sum(1).mean()
        assert report.reconstruction_error == pytest.approx(error, rel=0.05, abs=1e-4)
        recalls.append(report.sampled_recall)
    assert 0.3 < recalls[0] < recalls[1] <= 1


def test_recall_is_whole_for_exact_vectors_and_chance_for_unrelated_ones():
    given, other = (np.array(unit_vectors([64] * 230, seed=seed), "f4") for seed in (0, 1))
    assert quality.measure(given, given) == quality.Quality(0, 1)
    assert quality.measure(given, other).sampled_recall < 0.15
    assert quality.measure(given[:9], given[:9]).sampled_recall is None
