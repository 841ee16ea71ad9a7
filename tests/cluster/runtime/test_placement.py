from contextlib import closing
from math import inf

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cluster.build.pool_size import start_pool
from cluster.runtime.nodes import smallest_gpu_bytes, survey_nodes
from cluster.runtime.placement import ENCODER_SHARE, Running, divide_gpus, free_gpus
from cluster.runtime.startup import connect
from latefleet import Client
from latefleet.api.errors import InvalidArgument
from tests.support.serving import Serve
from tests.support.topics import write_topics
from tests.support.waiting import eventually


@pytest.mark.parametrize(
    ("device", "free", "encoder_node", "shares"),
    [
        ("auto", {"a": 0}, "a", [0, 0]),
        ("cpu", {"a": 8}, "a", [0, 0]),
        ("auto", {"a": 2, "b": 1}, None, [1, 1, 1]),
        ("auto", {"a": 1}, "a", [0.95]),
        ("cuda", {"a": 0, "b": 2}, "a", [0.5, 0.5, 0.5]),
        ("auto", {"a": 1.5}, None, [0.5, 0.5, 0.5]),
        ("auto", {"a": 0.3}, None, [0.3, 0]),
        ("auto", {"a": 0.1}, None, [0]),
        ("auto", {"a": 1}, None, [0.25] * 4 + [0, 0]),
        ("cuda", {"a": 1}, None, [0.1666] * 6),
    ],
)
def test_shards_get_whole_or_equal_shares_of_gpus_and_the_rest_get_cpus(
    device, free, encoder_node, shares
):
    assert divide_gpus(device, len(shares), free, encoder_node, need=1) == [(s, s) for s in shares]


@pytest.mark.parametrize(
    ("gpus", "need", "running", "replicas", "share"),
    [
        (1, 0.02, [], 1, (0.5001, 1)),
        (1, 0.7, [], 1, (0.7, 1)),
        (1, 0.02, [], 2, (0.3334, 0.5)),
        (8, 0.02, [], 8, (0.5001, 1)),  # any less, and Ray would put two on one GPU
        (1, 0.02, [(0.5001, False)], 2, (0.1667, 0.5)),
        (2, 0.02, [(0.5001, False)], 2, (0.25, 1)),  # one beside the old, and one on the other GPU
        (2, 0.02, [(0.5001, True)], 1, (0.5, 1)),  # a second replica keeps away from the first
        (1, 0.02, [(0.5001, True)], 1, (0.25, 0.5)),
        (2, 0.4, [(0.8, False)], 2, (0.4, 0.5)),
    ],
)
def test_replicas_reserve_only_what_they_need_to_fit_and_to_spread(
    gpus, need, running, replicas, share
):
    free = {"a": gpus - sum(reserved for reserved, _ in running)}
    running = [Running("a", "0", *each) for each in running]
    assert divide_gpus("cuda", replicas, free, None, need, running) == [share] * replicas


@given(st.integers(1, 8), st.lists(st.integers(1, 8), min_size=2, max_size=5))
def test_a_small_index_scales_again_and_again_where_ray_packs_it(gpus, layouts):
    rooms, old = [10_000] * gpus, []

    def take(share):
        gpu = min((room, n) for n, room in enumerate(rooms) if room >= round(share * 10_000))[1]
        rooms[gpu] -= round(share * 10_000)
        return gpu, share

    for shards in layouts:
        running, free = (
            [Running("a", str(gpu), share, False) for gpu, share in old],
            {"a": sum(rooms) / 10_000},
        )
        shares = divide_gpus("cuda", shards, free, "a", 0.005, running)
        if not old:
            take(ENCODER_SHARE)
        new = [take(share.reserved) for share in shares]
        assert min(share.memory for share in shares) >= 0.89 / shards
        for gpu, share in old:
            rooms[gpu] += round(share * 10_000)
        old = new


@given(st.lists(st.sampled_from([0, 0.1, 0.5, 1, 2.25, 8]), min_size=1), st.integers(1, 64))
def test_every_share_fits_on_one_gpu(nodes, shards):
    nodes = [1, *nodes]
    shares = divide_gpus("cuda", shards, dict(enumerate(nodes)), 0, need=1)
    rooms = [room for gpus in nodes for room in [1] * int(gpus) + [gpus % 1]]
    rooms[0] -= ENCODER_SHARE
    for share, _ in shares:
        rooms[rooms.index(max(rooms))] -= share
    assert min(rooms) > -1e-9
    assert min(shares).reserved > 0


@pytest.mark.parametrize(("gpus", "cause"), [(0, "none free"), (0.0002, "among 3 shards")])
def test_cuda_without_gpus_enough_is_refused(gpus, cause):
    with pytest.raises(InvalidArgument, match=cause):
        divide_gpus("cuda", 3, {"a": gpus}, "a", need=1)


@pytest.mark.ray
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a GPU that only Ray believes in")
def test_auto_reserves_rays_gpus_and_falls_back_where_torch_cannot_use_them(tmp_path, monkeypatch):
    topics = write_topics(tmp_path / "index")
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 1}')
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with connect():
        with closing(start_pool("auto", 4, 2**20, False, True, print)) as workers:
            assert workers.device == "cpu"
        eventually(lambda: sum(free_gpus().values()) == 1)
        # A node by another name is asked through a task. Neither finds a driver here.
        [(name, node)] = survey_nodes().items()
        assert smallest_gpu_bytes({name: node, name[::-1]: node}) == inf

    with Serve(topics.index, "--shards", "2") as server, Client(server.address()) as client:
        assert [shard.device for shard in client.status().shards] == ["cpu", "cpu"]
        assert client.search(topics.query(3)).hits[0].text.startswith("topic 3 ")
        client.scale(shards=3)
        assert len(client.status().shards) == 3
