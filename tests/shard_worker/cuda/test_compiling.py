"""Compiles what a search of a 500-million-vector shard would launch, without launching it.

The tensors are torch's meta tensors, which have no values: so a stage that read one back to the
host, which a CUDA graph forbids, would fail here.
"""

from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton
from torch.utils.flop_counter import FlopCounterMode
from triton.backends.compiler import GPUTarget

from shard_worker.cuda.depths import Depths
from shard_worker.cuda.device import Interpreter
from shard_worker.cuda.kernels.masks import make_mask
from shard_worker.cuda.search import CudaSearch, Scored, Shape
from shard_worker.cuda.tables import InvertedLists, StoredVectors, Tables
from shard_worker.plan import Size

pytestmark = [pytest.mark.triton, pytest.mark.parametrize("architecture", [80, 90])]
SIZE = Size(documents=641_000, vectors=500_000_000, ncentroids=2**18, groups=3072)


@pytest.fixture
def compiled(architecture, monkeypatch):
    """The kernels that launches have compiled, by name."""
    kernels, run = defaultdict(set), triton.JITFunction.run

    def compile_only(self, *arguments, grid, warmup, **options):
        assert grid[0] < 2**31 and max(grid[1:], default=1) < 2**16
        kernels[self.__name__].add(run(self, *arguments, grid=grid, warmup=True, **options))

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


def search(nbits, shape, remainders=False, batch=2, size=SIZE):
    documents, vectors, ncentroids = size[:3]
    tables = Tables(
        nbits=nbits,
        rotation=meta(torch.float32, 128, 128),
        centroids=meta(torch.int8, ncentroids, 128),
        levels=meta(torch.float32, 2**nbits),
        level_bytes=meta(torch.int8, 16),
        weight_values=meta(torch.float32, 2, 256),
        starts=meta(torch.int64, documents),
        lengths=meta(torch.int32, documents),
        stored=StoredVectors(
            meta(torch.int32, vectors),
            meta(torch.uint8, vectors, 2),
            meta(torch.uint8, vectors, 16 * nbits),
        ),
        lists=InvertedLists(meta(torch.int64, ncentroids + 1), meta(torch.int32, vectors)),
        usual_length=780,
        fine_centroids=meta(torch.float32, ncentroids, 128) if remainders else None,
    )
    vectors = meta(torch.float32, batch * shape.blocks * 32, 128)
    inputs = [vectors, meta(torch.int64, len(Depths._fields), batch + batch % 2)]
    if shape.scored is Scored.GIVEN:
        inputs.append(meta(torch.int64, batch, shape.room))
    with FlopCounterMode(display=False) as products:
        CudaSearch(tables, Interpreter(), meta(torch.int64, batch, documents), shape, *inputs)
    assert not products.get_total_flops(), "a graph must not call cuBLAS"


def assert_built(kernels, architecture):
    for kernel in set().union(*kernels.values()):
        assert kernel.asm["cubin"]
        assert f".target sm_{architecture}" in kernel.asm["ptx"]
        assert kernel.metadata.shared <= 99 * 1024  # the least that these GPUs offer


def test_every_kernel_compiles_once_for_all_shapes_and_sizes(compiled, architecture):
    for scored in Scored:
        search(2, Shape(scored, 3, 512))
        search(2, Shape(scored, 1, 513), batch=1, size=(1, 7, SIZE.ncentroids))
        search(2, Shape(scored, 16, 4097), batch=48, size=(60_000_000, 4 * 10**9, 3 * 10**6))
    for first, count in ((0, 1), (32, 64), (75, 999)):
        make_mask(np.zeros(20, np.uint64), meta(torch.int32, count), first)
    variants = {name: len(kernels) for name, kernels in compiled.items()}
    assert list(variants.values()) == [1] * 16
    assert_built(compiled, architecture)


@pytest.mark.parametrize(("nbits", "remainders"), [(1, False), (2, False), (4, False), (2, True)])
def test_the_prune_and_the_rescore_use_tensor_cores_and_store_only_scores(
    compiled, architecture, nbits, remainders
):
    search(nbits, Shape(Scored.ESTIMATED, 3, 0), remainders)
    assert_built(compiled, architecture)
    for name in ("_estimate", "_max_sim"):
        [code] = [kernel.asm for kernel in compiled[name]]
        assert "mma" in code["ptx"] and "tf32" not in code["ptx"]
        assert code["ttir"].count("tt.store") == 1
