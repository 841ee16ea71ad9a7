"""Memory tiers, and shards that fit neither."""

import re
import tempfile
from unittest.mock import patch

import pytest
from numpy.testing import assert_allclose, assert_equal

from latefleet.api.errors import InvalidArgument
from latefleet.api.settings import SearchSettings
from latefleet.index.partition import split
from latefleet.index.reader import Index
from shard_worker.cuda import backend
from shard_worker.cuda.device import Interpreter
from shard_worker.cuda.memory import Extent, Tier, device_bytes, plan_memory
from shard_worker.shard import Shard
from tests.support.gpu_shards import random_codebook
from tests.support.interpreter import interpreted
from tests.support.topics import write_topics

pytestmark = pytest.mark.triton
GB = 10**9
INDEX = Extent(5_000_000, 4 * GB)
CODEBOOK = random_codebook(dim=128)


def memory_plan(shards, free, host_free):
    shard = Extent(-(-INDEX.documents // shards), -(-INDEX.vectors // shards))
    return plan_memory(CODEBOOK, shard, INDEX, free, host_free)


@pytest.mark.parametrize(
    ("shards", "free", "tier"),
    [(8, 80, Tier.DEVICE), (8, 23, Tier.DEVICE), (8, 16, Tier.HOST), (1, 80, Tier.HOST)],
)
def test_the_fastest_tier_that_fits_is_chosen(shards, free, tier):
    chosen = memory_plan(shards, free * GB, 200 * GB)
    vector_bytes = 42 if tier is Tier.DEVICE else 10
    assert chosen.tier is tier
    assert INDEX.vectors // shards * vector_bytes + 2 * chosen.workspace < free * GB


@pytest.mark.parametrize(("free", "host_free"), [(16, 200), (24, 30), (80, 1)])
def test_a_refusal_names_the_fewest_shards_that_fit(free, host_free):
    memory = free * GB, host_free * GB
    with pytest.raises(InvalidArgument, match="4,000,000,000 vectors") as refusal:
        memory_plan(1, *memory)
    fewest, on_device = map(int, re.findall(r"(?:--shards |fit \()(\d+)", str(refusal.value)))
    assert memory_plan(on_device, *memory).tier is Tier.DEVICE
    assert fewest == on_device or memory_plan(on_device - 1, *memory).tier is Tier.HOST
    assert memory_plan(fewest, *memory).workspace > 0
    with pytest.raises(InvalidArgument):
        memory_plan(fewest - 1, *memory)


def test_a_gpu_too_small_for_any_shard_is_told_so():
    with pytest.raises(InvalidArgument, match="no number of shards"):
        memory_plan(8, GB // 2, 200 * GB)


@interpreted
def test_a_stored_shard_shows_its_tier_and_answers_alike_in_both():
    def on_gpu(memory):
        device = Interpreter(memory)
        with (
            patch("shard_worker.backends.choose_device", return_value="cuda"),
            patch("shard_worker.cuda.device.Gpu", return_value=device),
            patch("shard_worker.cuda.loading.LOAD_VECTORS", 17),
            patch.object(device, "host_bytes", wraps=device.host_bytes) as host_bytes,
        ):
            return Shard(index, ranges, "cuda"), host_bytes.call_count

    with tempfile.TemporaryDirectory() as folder:
        query = write_topics(folder, documents=40).query(15)
        index = Index.open(folder)
        ranges = split(index, 2)[1]
        cpu = Shard(index, ranges)
        expected = cpu.search(query, SearchSettings(k=5, exhaustive=True))
        needs = [device_bytes(index.codebook, Extent(cpu.documents, cpu.vectors), t) for t in Tier]
        for tier, memory in zip(Tier, needs, strict=True):
            shard, host_arrays = on_gpu(memory)
            assert_equal((shard.device, host_arrays), (f"cuda ({tier.value})", tier is Tier.HOST))
            with patch.multiple(backend, _GRAPH_BATCHES=(1,), _GRAPH_BLOCKS=(1,)):
                shard.warm()
            found = shard.search(query, SearchSettings(k=5))
            assert_equal(found.ids, expected.ids)
            assert_allclose(found.scores, expected.scores, atol=0.001)
        with pytest.raises(InvalidArgument, match="--shards 3 would fit"):
            on_gpu(needs[1] - 1)


def test_without_a_compiler_for_triton_auto_uses_the_cpu_and_cuda_is_refused(tmp_path, caplog):
    write_topics(tmp_path, documents=40)
    index = Index.open(tmp_path)
    with (
        patch("shard_worker.backends.choose_device", return_value="cuda"),
        patch("shard_worker.cuda.device.Gpu", side_effect=InvalidArgument("needs a C compiler")),
    ):
        assert Shard(index, split(index, 1)[0], "auto").device == "cpu"
        assert "needs a C compiler" in caplog.text
        with pytest.raises(InvalidArgument, match="needs a C compiler"):
            Shard(index, split(index, 1)[0], "cuda")
