"""The controller's decisions, with Ray, the actors and the clock faked."""

import shutil
from dataclasses import replace

import pytest

from cluster.measured import RUNTIME_BYTES
from cluster.serving import replicas
from cluster.serving.actors import ServiceSpec
from cluster.serving.controller import Controller
from cluster.serving.layout import Layout, load_layout
from coordinator.actor import CoordinatorPlan
from coordinator.control import ALREADY_CHANGING, ScaleRequest
from coordinator.processes.siblings import Process
from coordinator.server import ServerOptions
from latefleet.api.errors import DamagedIndex, LayoutRefused, Unavailable
from latefleet.index.reader import Index
from tests.support.fake_ray import FakeCoordinator, FakeRay, FakeShard
from tests.support.topics import write_topics

NODE = {"CPU": 2, "memory": 4.5 * RUNTIME_BYTES}  # room for four replicas


class Cluster(FakeRay):
    def __init__(self, monkeypatch, index):
        super().__init__(monkeypatch)
        self.index, self.nodes = index, {"a": NODE, "b": NODE}

    def serve(
        self, shards, replicas, listen=("127.0.0.1", 0), processes=1, encoder=None, **changes
    ):
        options = ServerOptions(listen, process=Process("test", total=processes))
        spec = ServiceSpec(
            name="test",
            prefix="test/",
            detached=True,
            index=self.index,
            layout=Layout(shards, replicas),
            device="auto",
            coordinator=CoordinatorPlan(self.index, encoder, None, options, None, False, {}),
            coordinators=1,
            encoder_threads=1,
            launch_node="a",
            shard_cpus=0,
            gpu_share=0,
            reserves_vectors=False,
            wait_seconds=0,
        )
        self.controller = Controller(replace(spec, **changes))
        self.run(2)
        return self.alive(FakeShard)

    def run(self, seconds):
        end = self.now + seconds
        while self.now < end:
            self.controller.step()

    def ask(self, shards, replicas, wait=None, through=0):
        """Returns a function that gives the refusal, None for success, or "pending"."""
        coordinator = self.alive(FakeCoordinator)[through]
        request = coordinator.request = ScaleRequest(shards, replicas, wait)
        self.run(3)
        return lambda: coordinator.results.get(request.id, "pending")

    @property
    def layout(self):
        return self.controller.service.layout

    def assert_routes_are_to_the_living(self, count):
        names = {shard.name for shard in self.alive(FakeShard)}
        assert len(names) == count
        assert {each.using for each in self.alive(FakeCoordinator)} == {frozenset(names)}


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    return write_topics(tmp_path_factory.mktemp("controller") / "index").index


@pytest.fixture
def cluster(monkeypatch, index, tmp_path, capsys):
    yield Cluster(monkeypatch, str(shutil.copytree(index, tmp_path / "index")))
    assert "controller_failed" not in capsys.readouterr().err  # which `step` only logs


def test_the_first_layout_is_served_with_a_shards_replicas_on_different_nodes(cluster):
    shards = cluster.serve(2, 2)
    assert cluster.layout == load_layout(cluster.index, "test") == Layout(2, 2)
    assert len({(shard.plan.number, shard.node) for shard in shards}) == 4
    cluster.assert_routes_are_to_the_living(4)


def test_a_first_layout_without_room_is_refused_before_any_actor_starts(cluster):
    with pytest.raises(LayoutRefused, match="no node has room for replica 0 of shard 8"):
        cluster.serve(9, 1)
    assert not cluster.actors


def test_a_first_layout_that_cannot_load_raises_the_replicas_error(cluster):
    cluster.load_errors["b"] = DamagedIndex("a file is cut short")
    with pytest.raises(DamagedIndex, match="cut short"):
        cluster.serve(2, 1)


def test_a_supervised_start_keeps_what_has_loaded_when_a_process_is_lost(cluster):
    cluster.load_errors["b"] = Unavailable("its process ended")
    [loaded] = cluster.serve(2, 1, is_supervised=True)
    cluster.run(6)
    assert loaded.alive and cluster.layout == Layout(2, 1)


def test_old_replicas_serve_until_every_coordinator_has_switched(cluster):
    [old] = cluster.serve(1, 1, coordinators=2)
    late = cluster.alive(FakeCoordinator)[1]
    late.switches = False
    result = cluster.ask(3, None)
    assert (result(), cluster.layout, old.alive) == ("pending", Layout(1, 1), True)
    late.switches = True
    cluster.run(1)
    assert (result(), old.alive) == (None, False)
    assert cluster.layout == load_layout(cluster.index, "test") == Layout(3, 1)
    cluster.assert_routes_are_to_the_living(3)


def test_adding_replicas_keeps_those_that_run(cluster):
    before = cluster.serve(2, 1)
    assert cluster.ask(None, 2)() is None
    assert cluster.alive(FakeShard)[:2] == before
    cluster.assert_routes_are_to_the_living(4)


def test_a_second_request_is_refused_and_a_switch_that_stalls_is_undone(cluster):
    [old] = cluster.serve(1, 1, coordinators=2)
    cluster.alive(FakeCoordinator)[1].switches = False
    first, second = cluster.ask(2, None), cluster.ask(3, None, through=1)
    assert (first(), second()) == ("pending", ALREADY_CHANGING)
    cluster.run(60)
    assert "not every coordinator reaches the new replicas" in first()
    assert cluster.alive(FakeShard) == [old]
    cluster.assert_routes_are_to_the_living(1)


@pytest.mark.parametrize(("shards", "cause"), [(8, "no node has room"), (2, "cut short")])
def test_a_layout_that_does_not_fit_or_load_leaves_the_old_one_serving(cluster, shards, cause):
    before = cluster.serve(1, 1)
    cluster.load_errors["b"] = DamagedIndex("a file is cut short")
    refusal = cluster.ask(shards, None)()
    assert cause in refusal and refusal.endswith("Still serving on 1 shard")
    assert cluster.alive(FakeShard) == before
    assert cluster.layout == load_layout(cluster.index, "test") == Layout(1, 1)


@pytest.mark.parametrize("node_joins", [True, False])
def test_a_layout_waits_for_the_autoscaler_as_long_as_it_was_told_to(cluster, node_joins):
    cluster.serve(1, 1)
    result = cluster.ask(8, None, wait=10)
    [waiting] = [shard for shard in cluster.alive(FakeShard) if shard.node is None]
    assert result() == "pending"
    if node_joins:
        cluster.nodes["c"], waiting.node = NODE, "c"
    cluster.run(10)
    assert result() is None if node_joins else "no node has room" in result()
    cluster.assert_routes_are_to_the_living(8 if node_joins else 1)


def test_a_replica_is_replaced_elsewhere_only_when_no_coordinator_reaches_it(cluster):
    [shard] = cluster.serve(1, 1, coordinators=2)
    for coordinator, stays in zip(cluster.alive(FakeCoordinator), [True, False], strict=True):
        coordinator.down[shard.name] = 3.0, "timed out"
        cluster.run(2)
        assert shard.alive == stays
    assert cluster.alive(FakeShard)[0].node != shard.node
    cluster.assert_routes_are_to_the_living(1)


def test_replicas_that_share_a_node_move_apart_when_another_joins(cluster):
    del cluster.nodes["b"]
    cluster.serve(1, 2)
    cluster.nodes["b"] = NODE
    cluster.run(7)
    assert sorted(shard.node for shard in cluster.alive(FakeShard)) == ["a", "b"]
    cluster.assert_routes_are_to_the_living(2)


@pytest.mark.parametrize(("fault", "seconds"), [({"alive": False}, 3), ({"frozen": True}, 23)])
def test_a_dead_or_silent_coordinator_is_restarted_on_its_port(cluster, fault, seconds):
    cluster.serve(2, 1)
    [old], service = cluster.alive(FakeCoordinator), cluster.controller.service
    vars(old).update(fault)
    cluster.run(seconds)
    assert not old.alive
    assert cluster.controller.service == service
    cluster.assert_routes_are_to_the_living(2)


def test_a_coordinators_processes_share_a_node_and_an_address_and_move_together(cluster):
    cluster.nodes["c"] = NODE
    cluster.serve(1, 2, listen=("0.0.0.0", 7000), processes=3)
    first = cluster.alive(FakeCoordinator)
    assert [(each.node, each.port) for each in first] == [("a", 7000)] * 3
    del cluster.nodes["a"]
    for actor in cluster.alive():
        actor.alive = actor.node != "a"
    cluster.run(5)
    moved = [(each.node, each.port) for each in cluster.alive(FakeCoordinator)]
    assert moved == [("b", 7000)] * 3
    assert cluster.controller.service.addresses == ("127.0.0.1:7000",)


def test_a_restarted_controller_adopts_the_actors_and_their_layout(cluster):
    cluster.serve(1, 1)
    cluster.ask(2, 2)
    before = cluster.alive()
    cluster.serve(1, 1)
    assert (cluster.alive(), cluster.layout) == (before, Layout(2, 2))


def test_each_node_that_offers_the_resource_runs_one_coordinator(cluster):
    front = {"front": 1, "memory": 0}
    cluster.nodes |= {"x": front, "y": front}
    options = {"listen": ("0.0.0.0", 7000), "coordinator_resource": "front"}
    cluster.serve(1, 1, **options)
    cluster.nodes |= {"z": front, "w": front}
    del cluster.nodes["x"]
    cluster.alive(FakeCoordinator)[0].alive = False
    cluster.run(5)
    before = cluster.alive()
    places = sorted((each.node, each.port) for each in cluster.alive(FakeCoordinator))
    assert places == [("w", 7000), ("y", 7000), ("z", 7000)]
    cluster.serve(1, 1, **options)
    assert cluster.alive() == before
    cluster.assert_routes_are_to_the_living(1)


def test_a_layout_larger_than_memory_is_served_and_scaled_only_from_disk(cluster, monkeypatch):
    monkeypatch.setattr(Index, "bytes", 100 * RUNTIME_BYTES)
    with pytest.raises(LayoutRefused, match="--from-disk"):
        cluster.serve(4, 1, reserves_vectors=True)
    cluster.serve(4, 1, reserves_vectors=False)
    assert cluster.ask(2, None)() is None
    cluster.assert_routes_are_to_the_living(2)


def test_a_replica_reserves_memory_for_its_documents_too(cluster, monkeypatch):
    monkeypatch.setattr(replicas, "shard_sizes", lambda *_: [(10**7, 12 * 10**7)])
    [shard] = cluster.serve(1, 1)
    segments = Index.open(cluster.index).manifest.segments
    metadata = sum(each.group.arrays["metadata"].shape[0] for each in segments)
    private = 16 * 10**7 + 24 * 10**7 + 80 * 2**19
    assert shard.resources["memory"] == RUNTIME_BYTES + private + 3 * metadata


def test_on_a_cluster_a_replica_that_was_given_a_gpu_must_use_it_even_after_a_restart(cluster):
    cluster.nodes["a"] = NODE | {"GPU": 1}
    lost, _ = cluster.serve(2, 1, requires_gpus=True)
    cluster.load_errors = dict.fromkeys("ab", DamagedIndex("not yet"))
    cluster.alive(FakeCoordinator)[0].down[lost.name] = 3.0, "timed out"
    cluster.run(2)
    cluster.load_errors = {}
    assert [shard.plan.device for shard in cluster.serve(2, 1, requires_gpus=True)] == ["cuda"] * 2


def test_a_service_on_gpus_does_not_scale_onto_cpus(cluster):
    cluster.nodes["a"], cluster.gpu_bytes = NODE | {"GPU": 1}, 3e9
    shards = cluster.serve(2, 1)
    assert [(shard.plan.device, shard.plan.gpu_share) for shard in shards] == [("auto", 0.5)] * 2
    assert "0.5 GPU" in cluster.ask(3, None)()


def test_by_default_a_gpu_has_room_for_a_new_layout_and_each_replica_may_fill_its_part(cluster):
    cluster.nodes["a"] = NODE | {"GPU": 1}
    cluster.serve(1, 1)
    for shards, replicas_, memory in [(2, 1, 0.5), (1, 1, 1), (1, 2, 0.5)]:
        assert cluster.ask(shards, replicas_)() is None
        assert cluster.alive(FakeShard)[-1].plan.gpu_share == memory
        cluster.serve(1, 1)  # a new controller knows the shares too


def test_shards_load_while_the_model_does_and_a_coordinator_with_no_gpu_is_given_up(cluster):
    cluster.nodes["a"], cluster.freezes = NODE | {"GPU": 1}, FakeCoordinator
    [shard] = cluster.serve(1, 1, encoder={"name": "any"})
    assert shard.plan.gpu_share == 0.95
    with pytest.raises(Unavailable, match="Ray found no GPU"):
        cluster.run(125)


@pytest.mark.parametrize(("processes", "share"), [(1, 0.05), (3, 0.0166), (4, 0.0125)])
def test_every_process_of_a_coordinator_encodes_on_the_gpu(cluster, processes, share):
    cluster.nodes["a"] = NODE | {"GPU": 1}
    [shard] = cluster.serve(1, 1, processes=processes, encoder={"name": "any"})
    shares = [each.resources["GPU"] for each in cluster.alive(FakeCoordinator)]
    assert shares == [share] * processes
    assert shard.plan.gpu_share == 0.95
