"""Everything that is written once per instruction set. test_instruction_sets.py reruns it."""

import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from latefleet.simd import dots
from latefleet.simd.dots import WORD, lane_scale, put_lane, quantise, score_tile
from latefleet.simd.rotation import Rotation, to_float32
from latefleet.simd.vectors import address_of, load, load_first_bytes, look_up, store


@numba.njit
def score(rows, lanes, block, quantised, out):
    for lane, vector in enumerate(lanes):
        summed = quantise(vector, lane_scale(vector), quantised[lane])
        put_lane(block, lane, quantised[lane].view(WORD), summed)
    score_tile(address_of(rows), rows.shape[1], address_of(block), lanes.shape[1], address_of(out))


@numba.njit
def translate(table, indices, count, out):
    index = load_first_bytes(address_of(indices), count)
    store(address_of(out), look_up(load(address_of(table), np.uint8), index))


@given(st.integers(1, 300), st.sampled_from([0, 1, 6]), st.integers(0, 1000))
def test_integer_scores_never_saturate_however_spiky_the_vectors(dim, spikiness, seed):
    random = np.random.default_rng(seed)
    lanes = random.standard_normal((32, dim)) * random.random((32, dim)) ** (spikiness**3) + 1e-9
    lanes = (lanes / np.linalg.norm(lanes, axis=1, keepdims=True)).astype(np.float32)
    rows = np.rint(np.concatenate([lanes[:4], -lanes[4:8]]) * dots.ROW_SCALE).astype(np.int8)
    quantised, out = np.zeros((32, dots.padded(dim)), np.int8), np.zeros((8, 32), np.int16)
    score(dots.as_rows(rows), lanes, dots.empty_blocks(1, dim)[0], quantised, out)
    assert (out == rows.astype(int) @ quantised[:, :dim].T).all()
    assert (np.diagonal(out)[:4] > 100 * dots.ROW_SCALE).all()


def test_look_up_reads_a_table_of_sixteen():
    table = np.resize(np.arange(200, 216, dtype=np.uint8), 32)
    indices, out = np.arange(32, dtype=np.uint8) * 7 % 16, np.zeros(32, np.uint8)
    translate(table, indices, 29, out)
    assert out.tolist() == [*table[indices[:29]], 200, 200, 200]


def test_every_finite_half_widens_exactly():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    widened, finite = to_float32(halves), np.isfinite(halves)
    assert (widened[finite] == halves[finite]).all()
    assert not (np.abs(widened[~finite]) <= np.finfo(np.float16).max).any()


@given(st.integers(1, 70), st.integers(1, 9))
def test_a_vector_rotates_the_same_alone_and_among_others(dim, count):
    random = np.random.default_rng(dim)
    matrix, vectors = random.standard_normal((dim, dim)), random.standard_normal((count, dim))
    rotated = Rotation(matrix)(vectors)
    assert rotated == pytest.approx(vectors @ matrix, abs=1e-4)
    assert (rotated[-1:] == Rotation(matrix)(vectors[-1:])).all()
