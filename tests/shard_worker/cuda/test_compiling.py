"""Compiles what a search of a 500-million-vector shard would launch, without launching it.

The tensors are torch's meta tensors, which have no values: so a stage that read one back to the
host, which a CUDA graph forbids, would fail here.
"""

from types import SimpleNamespace

import pytest
import torch
import triton
from torch.utils.flop_counter import FlopCounterMode
from triton.backends.compiler import GPUTarget

from latefleet.api.settings import SearchSettings
from shard_worker.cascade import cascade
from shard_worker.cuda.device import Interpreter
from shard_worker.cuda.search import CudaSearch
from shard_worker.cuda.tables import InvertedLists, StoredVectors, Tables
from shard_worker.plan import Size, make_plan

pytestmark = [pytest.mark.triton, pytest.mark.parametrize("architecture", [80, 90])]
SIZE = Size(documents=641_000, vectors=500_000_000, ncentroids=2**18, groups=3072)


@pytest.fixture
def compiled(architecture, monkeypatch):
    """The kernels that launches have compiled, by name."""
    kernels, run = {}, triton.JITFunction.run

    def compile_only(self, *arguments, grid, warmup, **options):
        assert grid[0] < 2**31 and max(grid[1:], default=1) < 2**16
        kernels[self.__name__] = run(self, *arguments, grid=grid, warmup=True, **options)

    driver = SimpleNamespace(
        get_current_device=lambda: architecture,  # the key of a kernel's cache
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    return kernels


def meta(dtype, *shape):
    return torch.empty(shape, dtype=dtype, device="meta")


def search(nbits, settings, remainders=False):
    documents, vectors, ncentroids, _ = SIZE
    tables = Tables(
        nbits=nbits,
        rotation=meta(torch.float64, 128, 128),
        centroids=meta(torch.int8, ncentroids, 128),
        levels=meta(torch.float32, 2**nbits),
        weight_values=meta(torch.float32, 2, 256),
        starts=meta(torch.int64, documents),
        lengths=meta(torch.int32, documents),
        stored=StoredVectors(
            meta(torch.int32, vectors),
            meta(torch.uint8, vectors, 2),
            meta(torch.uint8, vectors, 16 * nbits),
        ),
        lists=InvertedLists(meta(torch.int64, ncentroids + 2), meta(torch.int32, vectors)),
        fine_centroids=meta(torch.float32, ncentroids, 128) if remainders else None,
    )
    plan = make_plan(settings, SIZE)
    queries, allowed = meta(torch.float64, 2, 96, 128), meta(torch.bool, documents)
    with FlopCounterMode(display=False) as products:
        cascade(CudaSearch(tables, Interpreter(), plan, queries, allowed), plan)
    assert not products.get_total_flops(), "a graph must not call cuBLAS"


def assert_built(kernels, architecture):
    for kernel in kernels.values():
        assert kernel.asm["cubin"]
        assert f".target sm_{architecture}" in kernel.asm["ptx"]
        assert kernel.metadata.shared <= 99 * 1024  # the least that these GPUs offer


def test_every_kernel_of_the_cascade_compiles(compiled, architecture):
    search(2, SearchSettings(centroid_threshold=0.4))
    assert set(compiled) == {"_score_centroids", "_mark_documents", "_centroid_max_sim", "_max_sim"}
    assert_built(compiled, architecture)


@pytest.mark.parametrize(("nbits", "remainders"), [(1, False), (2, False), (4, False), (2, True)])
def test_the_rescore_uses_tensor_cores_and_stores_only_scores(
    compiled, architecture, nbits, remainders
):
    search(nbits, SearchSettings(exhaustive=True), remainders)
    assert_built(compiled, architecture)
    code = compiled["_max_sim"].asm
    assert "mma" in code["ptx"] and "tf32" not in code["ptx"]
    assert code["ttir"].count("tt.store") == 1
