import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from math import erf

import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from latefleet.encoder.checkpoint import resolve
from latefleet.encoder.cpu import functions, linear
from latefleet.encoder.cpu.products import CHANNELS, GROUP, ROW, integer_product
from latefleet.encoder.encoder import Encoder
from latefleet.simd.target import FEATURES
from latefleet.simd.vectors import LANES, store
from tests.support.tiny_model import write_tiny_model, write_tiny_modernbert

TEXTS = ["a", "the toll bridge, and the water!", "multipart upload error " * 7, "river " * 14]


def apply(function, values):
    @numba.njit
    def run(values, size, out):
        for at in range(0, size, ROW):
            store(out + at, function(functions.row_at(values + at)))

    out = np.empty_like(values)
    run(values.ctypes.data, values.nbytes, out.ctypes.data)
    return out


def test_gelu_and_exp2_match_their_definitions():
    x = np.linspace(-60, 60, 400 * LANES, dtype=np.float32)
    expected = [value * (1 + erf(value / 2**0.5)) / 2 for value in x.tolist()]
    np.testing.assert_allclose(apply(functions.gelu, x), expected, rtol=1e-6, atol=5e-6)
    np.testing.assert_allclose(apply(functions.exp2, -abs(x)), np.exp2(-abs(x)), rtol=4e-6)


@numba.njit
def round_and_multiply(features, tile, rounded, block, sums):
    linear.quantise(tile, features, rounded)
    groups = (features + GROUP - 1) // GROUP
    integer_product(rounded + ROW, block, groups, LANES, sums)


@given(features=st.integers(1, 400), spread=st.sampled_from([0, 3, 8]), seed=st.integers(0, 99))
def test_integer_products_are_exact_even_for_outliers_and_parallel_vectors(features, spread, seed):
    rng = np.random.default_rng(seed)
    tile = np.zeros((features + GROUP, LANES), np.float32)
    tile[:features] = rng.normal(size=(features, LANES)) * rng.lognormal(0, spread, (features, 1))
    tile[:, 0] = 0
    weight = tile[:features, :CHANNELS].T.copy()
    packed = linear.pack(weight, np.zeros(CHANNELS, np.float32))
    rounded = np.zeros((linear.quantised_rows(features), LANES), np.int32)
    sums = np.zeros((CHANNELS, LANES), np.int32)
    round_and_multiply(features, *(a.ctypes.data for a in (tile, rounded, packed.blocks, sums)))

    tokens, channels = (
        words.T.copy().view(np.int16).astype(np.int64)
        for words in (rounded[2:], packed.blocks[0, 1:])
    )
    np.testing.assert_array_equal(sums, channels @ tokens.T)
    scale = np.outer(packed.scales, rounded[0].view(np.float32)).astype(np.float64)
    error = abs(sums * scale - weight.astype(np.float64) @ tile[:features])
    lengths = np.linalg.norm(tile.astype(np.float64), axis=0)
    assert (error <= 2e-4 * np.outer(lengths[:CHANNELS], lengths)).all()


@pytest.mark.parametrize(
    "shape",
    [
        {},
        {"hidden": 8, "heads": 1, "dim": 11, "layers": 1, "intermediate_size": 13},
        {"hidden": 120, "heads": 3, "dim": 100, "max_tokens": 45, "layer_norm_eps": 0.1},
    ],
)
def test_the_kernels_match_transformers(tmp_path, shape):
    spec = resolve(write_tiny_model(tmp_path, **shape))
    fast, reference = Encoder(spec), Encoder(spec, precision="fp32")
    assert fast.precision == "int16"
    for method, length in [("encode_documents", None), ("encode_queries", 40)]:
        ours, theirs = (getattr(encoder, method)(TEXTS, length) for encoder in (fast, reference))
        np.testing.assert_allclose(np.concatenate(ours), np.concatenate(theirs), atol=5e-4)


@pytest.mark.parametrize("threads", [1, 5])
def test_the_number_of_threads_changes_no_bit(tiny_spec, tiny_encoder, threads):
    ours = Encoder(tiny_spec, threads=threads).encode_documents(TEXTS * 20)
    theirs = tiny_encoder.encode_documents(TEXTS * 20)
    np.testing.assert_array_equal(np.concatenate(ours), np.concatenate(theirs))


def test_passes_that_interrupt_one_another_change_no_bit(tiny_encoder):
    jobs = [TEXTS * 8, TEXTS[:1], TEXTS[1:]] * 30
    expected = [np.concatenate(tiny_encoder.encode_documents(job)) for job in jobs]
    with ThreadPoolExecutor(6) as pool:
        for ours, theirs in zip(
            pool.map(tiny_encoder.encode_documents, jobs), expected, strict=True
        ):
            np.testing.assert_array_equal(np.concatenate(ours), theirs)


@pytest.mark.parametrize(
    "settings",
    [
        {"local_attention": 16},
        {"local_attention": 7, "global_attn_every_n_layers": 2, "global_rope_theta": 50.0},
        {"attention_bias": True, "mlp_bias": True, "norm_bias": True, "norm_eps": 0.1},
    ],
)
def test_modernbert_matches_transformers_past_its_local_window_and_in_any_batch(tmp_path, settings):
    spec = resolve(write_tiny_modernbert(tmp_path, **settings))
    fast, reference = Encoder(spec), Encoder(spec, precision="fp32")
    assert fast.precision == "int16"
    for method, length in [("encode_documents", None), ("encode_queries", 40)]:
        ours, theirs = (getattr(encoder, method)(TEXTS, length) for encoder in (fast, reference))
        np.testing.assert_allclose(np.concatenate(ours), np.concatenate(theirs), atol=2e-3)
        np.testing.assert_array_equal(ours[2], getattr(fast, method)(TEXTS[2:3], length)[0])


AVX2 = "+avx,+avx2,+fma"
AVX512 = AVX2 + ",+avx512f,+avx512bw,+avx512vl,+avx512dq"


@pytest.mark.parametrize("features", ["", AVX2, AVX512, AVX512 + ",+avx512vnni"])
def test_other_instruction_sets_give_the_same_vectors(tiny_spec, tiny_encoder, tmp_path, features):
    if platform.machine() != "x86_64" or not set(features.replace("+", "").split(",")) <= {
        "",
        *FEATURES,
    }:
        pytest.skip("this CPU cannot run that instruction set")
    program = (
        "import sys, numpy; from latefleet.encoder import checkpoint, encoder;"
        "vectors = encoder.Encoder(checkpoint.resolve(sys.argv[1])).encode_documents(sys.argv[3:]);"
        "numpy.save(sys.argv[2], numpy.concatenate(vectors))"
    )
    subprocess.run(
        [sys.executable, "-c", program, tiny_spec.name, tmp_path / "out.npy", *TEXTS],
        env=os.environ | {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features},
        check=True,
    )
    expected = np.concatenate(tiny_encoder.encode_documents(TEXTS))
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), expected, atol=1e-4)
