from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from cluster.runtime.nodes import Node
from cluster.serving.layout import Layout, Slot
from cluster.serving.scheduler import ReplicaScheduler

NEED = {"CPU": 0, "memory": 1}


def nodes(**memory):
    return {name: Node(name, {"CPU": 1}, {"memory": free}) for name, free in memory.items()}


@given(st.integers(1, 12), st.integers(1, 4), st.integers(0, 4))
def test_replicas_of_a_shard_go_on_different_nodes_and_nodes_fill_evenly(shards, replicas, spare):
    scheduler = ReplicaScheduler(nodes(**{f"n{n}": 99 for n in range(replicas + spare)}), {}, ())
    placed = {slot: scheduler.place(slot, NEED) for slot in Layout(shards, replicas).slots()}
    assert len({(slot.shard, node) for slot, node in placed.items()}) == shards * replicas
    assert max(Counter(placed.values()).values()) <= -(-len(placed) // (replicas + spare)) + 1


def test_a_new_layout_goes_where_its_documents_already_are():
    scheduler = ReplicaScheduler(nodes(a=9, b=9), {Slot(2, 0, 0): "b", Slot(2, 1, 0): "a"}, ())
    assert [scheduler.place(slot, NEED) for slot in Layout(4).slots()] == ["b", "b", "a", "a"]


def test_a_node_without_room_or_cpus_or_under_suspicion_is_passed_over():
    scheduler = ReplicaScheduler(
        nodes(full=0.5, silent=2, good=1) | {"head": Node("", {}, {"memory": 9})}, {}, {"silent"}
    )
    assert [scheduler.place(slot, NEED) for slot in Layout(4).slots()] == [
        "good",
        "silent",
        "silent",
        None,
    ]


def test_replicas_share_a_node_only_until_another_has_room():
    placed = dict.fromkeys(Layout(1, 2).slots(), "a")
    assert not ReplicaScheduler(nodes(a=9, b=0), placed, ()).could_spread(Slot(1, 0, 1), NEED)
    assert ReplicaScheduler(nodes(a=9, b=1), placed, ()).could_spread(Slot(1, 0, 1), NEED)
