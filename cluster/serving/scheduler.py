"""Chooses the node for each replica."""

from collections import Counter
from collections.abc import Container, Mapping
from math import ceil

from cluster.runtime.nodes import Node
from cluster.serving.layout import Slot

ResourceAmounts = Mapping[str, float]  # by Ray's names: CPU, GPU, memory


class ReplicaScheduler:
    """Tracks each node's free resources while replicas are placed one after another."""

    def __init__(
        self, nodes: Mapping[str, Node], placed: Mapping[Slot, str], avoided: Container[str]
    ) -> None:
        # A head that offers no CPU is meant to run no work.
        working = {name: node for name, node in nodes.items() if node.total.get("CPU")}
        self._free = {name: dict(node.free) for name, node in (working or nodes).items()}
        self._placed, self._avoided = dict(placed), avoided

    def reserve(self, node: str, need: ResourceAmounts) -> None:
        if (free := self._free.get(node)) is not None:
            free |= {name: free.get(name, 0.0) - amount for name, amount in need.items()}

    def place(self, slot: Slot, need: ResourceAmounts) -> str | None:
        """Reserves `need` on the best node that has room, and returns that node.

        In order of weight, the best is not avoided, has no other replica of the shard, has no more
        than its fair number of replicas, and already has the shard's files in its cache.
        """
        load = Counter(node for other, node in self._placed.items() if other.shards == slot.shards)
        cached: Counter[str] = Counter()
        for other, node in self._placed.items():
            cached[node] += _overlap(slot, other)  # type: ignore[assignment]
        siblings = self._siblings(slot)
        fair = ceil(slot.shards * (slot.replica + 1) / max(1, len(self._free)))

        def cost(node: str) -> tuple[float, ...]:
            excess = max(0, load[node] + 1 - fair)
            return node in self._avoided, siblings[node], excess, -cached[node], load[node]

        chosen = min(self._with_room(need), key=cost, default=None)
        if chosen is not None:
            self._placed[slot] = chosen
            self.reserve(chosen, need)
        return chosen

    def could_spread(self, slot: Slot, need: ResourceAmounts) -> bool:
        """Whether the replica shares a node with another of its shard, and could move."""
        siblings = self._siblings(slot)
        apart = (n for n in self._with_room(need) if not siblings[n] and n not in self._avoided)
        return siblings[self._placed[slot]] > 0 and any(apart)

    def _siblings(self, slot: Slot) -> Counter[str]:
        placed = self._placed.items()
        return Counter(node for other, node in placed if other[:2] == slot[:2] and other != slot)

    def _with_room(self, need: ResourceAmounts) -> list[str]:
        return [
            node
            for node, free in self._free.items()
            if all(free.get(name, 0.0) + 1e-6 >= amount for name, amount in need.items() if amount)
        ]


def _overlap(one: Slot, other: Slot) -> float:
    """The share of the index that both replicas hold."""
    start = max(slot.shard / slot.shards for slot in (one, other))
    stop = min((slot.shard + 1) / slot.shards for slot in (one, other))
    return max(0.0, stop - start)
