import pytest
import ray
import torch
from hypothesis import given
from hypothesis import strategies as st

from cluster.build.pool_size import choose_pool_size
from cluster.runtime import placement
from cluster.runtime.placement import ENCODER_SHARE, divide_gpus, free_gpus
from cluster.runtime.startup import connect
from latefleet import Client
from latefleet.api.errors import InvalidArgument, LayoutRefused, Unavailable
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
    assert divide_gpus(device, len(shares), free, encoder_node) == shares


@given(st.lists(st.sampled_from([0, 0.1, 0.5, 1, 2.25, 8]), min_size=1), st.integers(1, 64))
def test_every_share_fits_on_one_gpu(nodes, shards):
    nodes = [1, *nodes]
    shares = divide_gpus("cuda", shards, dict(enumerate(nodes)), 0)
    rooms = [room for gpus in nodes for room in [1] * int(gpus) + [gpus % 1]]
    rooms[0] -= ENCODER_SHARE
    for share in shares:
        rooms[rooms.index(max(rooms))] -= share
    assert min(rooms) > -1e-9
    assert min(shares) > 0


@pytest.mark.parametrize(("gpus", "cause"), [(0, "none free"), (0.0002, "among 3 shards")])
def test_cuda_without_gpus_enough_is_refused(gpus, cause):
    with pytest.raises(InvalidArgument, match=cause):
        divide_gpus("cuda", 3, {"a": gpus}, "a")


@pytest.mark.ray
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a GPU that only Ray believes in")
def test_auto_reserves_rays_gpus_and_falls_back_where_torch_cannot_use_them(tmp_path, monkeypatch):
    topics = write_topics(tmp_path / "index")
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 1}')
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with connect():
        assert choose_pool_size("auto", 4, 2**20, False, print).gpus == 0
        eventually(lambda: sum(free_gpus().values()) == 1)
        late = ray.remote(num_gpus=2)(type("Late", (), {})).remote()
        monkeypatch.setattr(placement, "PLACEMENT_SECONDS", 0.2)
        with pytest.raises(Unavailable, match="no GPU"):
            placement.await_placement([late])

    with Serve(topics.index, "--shards", "2") as server, Client(server.address()) as client:
        assert [shard.device for shard in client.status().shards] == ["cpu", "cpu"]
        assert client.search(topics.query(3)).hits[0].text.startswith("topic 3 ")
        with pytest.raises(LayoutRefused, match=r"0\.5 GPU .* Still serving on 2 shards"):
            client.scale(shards=3)
