import json
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from cluster import measured
from cluster.capacity import Worker, gpu_bytes, order
from cluster.cli import app
from cluster.sizing import index_size
from latefleet import InvalidArgument

MISSION = ("--documents", "5000000", "--tokens-per-document", "780")


def plan(*flags):
    result = CliRunner().invoke(app, ["plan", *MISSION, "--json", *flags], catch_exceptions=False)
    return json.loads(result.stdout)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.integers(1, 10**7),
    st.floats(1, 1000),
    st.integers(16 * 10**9, 10**12),
    st.sampled_from([(0, False), (0, True), (24 * 10**9, False)]),
    st.integers(0, 200),
)
def test_an_order_has_room_for_two_layouts_and_meets_the_rate(
    documents, tokens, memory, tier, rate
):
    size, worker = index_size(documents, tokens, 2, 128, 0), Worker(memory, 16, *tier)
    ordered = order(size, worker, rate, 2, text_queries=True)
    assert 2 * ordered.shard_memory_bytes < ordered.worker_memory_bytes <= memory
    assert 2 * ordered.shard_gpu_bytes <= worker.gpu_memory
    held = ordered.shard_gpu_bytes or ordered.shard_memory_bytes
    assert worker.from_disk or held * ordered.shards >= size.vectors * size.residual_bytes
    assert ordered.queries_per_second >= rate and ordered.replicas >= 2


def test_a_measured_size_takes_its_measured_time():
    vectors, ms = measured.CPU_SEARCH_MS[-1]
    size = index_size(int(vectors / 100), 100, 2, 128, 0)
    assert order(size, Worker(10**12, 1), 0, 1, False).shard_search_ms == pytest.approx(ms)


def test_the_projected_gpu_memory_covers_what_a_shard_asks_for():
    from shard_worker.cuda.memory import Extent, Tier, device_bytes

    size = index_size(10**7, 100, 2, 128, 0)
    codebook = SimpleNamespace(
        nbits=2, residual_bytes=32, ncentroids=size.centroids, centroid_remainders=None
    )
    asked = device_bytes(codebook, Extent(size.documents, size.vectors), Tier.DEVICE)
    assert asked <= gpu_bytes(size, 1) <= 1.05 * asked


def test_each_thing_that_an_order_depends_on_changes_it():
    plain = plan()
    assert plain["text_bytes"] > 10**10 and plain["workers"] == 2 * plain["shards"]
    pooled = plan("--pool", "2")
    assert pooled["vectors"] == plain["vectors"] // 2 and pooled["shards"] < plain["shards"]
    assert pooled["build_hours"] == plain["build_hours"]
    disk = plan("--from-disk")
    assert disk["worker_memory_bytes"] * disk["shards"] < disk["bytes"]
    assert disk["queries_per_second"] < plain["queries_per_second"]
    on_gpus = plan("--device", "cuda")
    assert (plain["gpus"], on_gpus["gpus"]) == (0, on_gpus["workers"])
    busy = plan("--queries-per-second", "10000")
    assert busy["replicas"] > 2 and busy["queries_per_second"] >= 10000
    vectors = plan("--queries-per-second", "10000", "--vector-queries")
    assert 2 < vectors["coordinators"] < busy["coordinators"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--shard-memory 32", "not a size"),
        ("--shard-memory 1GB", "even 1,024 shards need"),
        ("--device cuda --gpu-memory 0GB", "--gpu-memory of"),
        ("--queries-per-second 10000000", "at most 64"),
        ("--device cuda --from-disk", "on CPUs"),
    ],
)
def test_what_cannot_be_ordered_is_refused(flags, cause):
    with pytest.raises(InvalidArgument, match=cause):
        plan(*flags.split())
