"""Keeps one shard actor running for each replica of a service, and replaces those that fail."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from time import monotonic, sleep
from typing import Any

import ray

from cluster.runtime.nodes import smallest_gpu_bytes, survey_nodes
from cluster.runtime.placement import PLACEMENT_SECONDS, GpuShare, Running, divide_gpus, free_gpus
from cluster.serving.actors import ServiceSpec, call_result, find_actors, has_ended, start_actor
from cluster.serving.layout import Layout, Slot
from cluster.serving.reservation import replica_gpu_bytes, replica_memory
from cluster.serving.scheduler import ReplicaScheduler, ResourceAmounts
from coordinator.control import Endpoint, Report, Routes
from coordinator.search.budgets import ShardSize
from latefleet.api.errors import InvalidArgument, LatefleetError, LayoutRefused, Unavailable
from latefleet.api.status import LOADING, PENDING, ShardStatus
from latefleet.index.partition import shard_sizes
from latefleet.index.reader import Index
from shard_worker.actor import ShardActor, ShardConfig

REPLACE_SECONDS = 2.0  # a replica that no coordinator has reached for this long is replaced
AVOID_SECONDS = 120.0  # its node is then avoided: Ray can take a minute to notice a dead node
RETRY_SECONDS = 5.0  # after a load that failed
BAD_NODE_SECONDS = 3600.0  # a node on which a load failed is avoided for this long
LOAD_SILENCE_SECONDS, LOAD_SECONDS = 60.0, 7200.0
DRAIN_SECONDS = 600.0


@dataclass(slots=True)
class _Replica:
    name: str
    actor: Any
    node: str | None  # the node that was asked for, and later the one that Ray gave
    deadline: float = 0.0  # for Ray to place it, and then for it to load
    pinged: float = 0.0
    placing: ray.ObjectRef | None = None  # a call that returns once Ray has started the actor
    loading: ray.ObjectRef | None = None
    pinging: ray.ObjectRef | None = None
    endpoint: Endpoint | None = None  # None until it has loaded


class Replicas:
    def __init__(self, spec: ServiceSpec) -> None:
        self._spec, self.index = spec, Index.open(spec.index)
        self._sizes: dict[int, list[ShardSize]] = {}  # by the number of shards
        self._gpu_shares: dict[Slot, GpuShare] = {}
        self._replicas: dict[Slot, _Replica] = {}
        self._draining: dict[str, tuple[Any, int, float]] = {}  # actor, routes version, deadline
        self._errors: dict[Slot, str] = {}
        self._retry_at: dict[Slot, float] = {}
        self._avoided: dict[str, float] = {}  # by node: when that ends

    def adopt(self, routes: Routes | None) -> None:
        """Takes over an earlier controller's replicas if they are in `routes`; ends the others."""
        actors = find_actors(f"{self._spec.prefix}shard")
        if routes is None:
            for actor in actors.values():
                ray.kill(actor)
            if actors:
                sleep(RETRY_SECONDS)  # until Ray counts their resources as free
            return
        for endpoint in routes.endpoints:
            slot = Slot(routes.shards, endpoint.status.shard, endpoint.status.replica)
            self._gpu_shares[slot] = GpuShare(*endpoint.gpu_share)
            if (actor := actors.pop(endpoint.name, None)) is not None:
                replica = _Replica(endpoint.name, actor, endpoint.node_id, endpoint=endpoint)
                self._replicas[slot] = replica
        held = max(
            [GpuShare(self._spec.gpu_share, self._spec.gpu_share), *self._gpu_shares.values()]
        )
        for status in routes.awaited:
            self._gpu_shares[Slot(routes.shards, status.shard, status.replica)] = held
        for name, actor in actors.items():
            self._draining[name] = actor, routes.version, monotonic() + DRAIN_SECONDS

    def read_sizes(self, shards: int) -> None:
        """Rereads the shards' sizes, by which new replicas reserve their memory."""
        newest = self.index.newest()
        sizes = {n: [ShardSize(*s) for s in shard_sizes(newest, n)] for n in {shards, *self._sizes}}
        self.index, self._sizes = newest, sizes

    def share_gpus(self, layout: Layout, serving: Layout | None) -> None:
        """Gives a share to each of the layout's replicas that is new."""
        spec, old = self._spec, set(serving.slots() if serving else ())
        new = [slot for slot in layout.slots() if slot not in old]
        # A service on GPUs stays on GPUs, even if it must wait for more to be added.
        held = max((share.memory for share in self._gpu_shares.values()), default=0.0)
        whole = spec.gpu_share or held or 1.0
        shares = [GpuShare(whole, whole)] * len(new)
        if not spec.gpu_share:
            try:
                shares = self._divide_gpus("cuda" if held else spec.device, len(new), layout)
            except InvalidArgument:
                if not old:
                    raise
        self._gpu_shares |= zip(new, shares, strict=True)

    def check_room(self, layout: Layout) -> None:
        scheduler = self._scheduler()
        for slot in layout.slots():
            if slot not in self._replicas and scheduler.place(slot, self._need(slot)) is None:
                raise LayoutRefused(self._no_room(slot))

    def fill(self, slots: Iterable[Slot], wait_seconds: float) -> None:
        """Starts an actor for each of `slots` that has none."""
        now = monotonic()
        empty = [s for s in slots if s not in self._replicas and not self.failed_to_load(s)]
        if not empty:
            return
        with suppress(LatefleetError, OSError):  # the replica reports it when it loads
            self.read_sizes(empty[0].shards)
        scheduler = self._scheduler()
        for slot in empty:
            need, spec = self._need(slot), self._spec
            node = scheduler.place(slot, need)  # with none, it waits for the autoscaler
            name, actor = start_actor(
                ShardActor,
                spec,
                f"shard-{slot.shard}-of-{slot.shards}",
                node=node,
                max_concurrency=2,  # to answer pings while it loads
                # Asking for some CPU keeps it off a head that offers none.
                num_cpus=need["CPU"] or (0 if node else 0.001),
                num_gpus=need["GPU"],
                memory=need["memory"],
            )
            device, secret = spec.device_for(need["GPU"]), spec.coordinator.secret
            memory = self._gpu_share(slot).memory
            config = ShardConfig(spec.index, slot.shard, slot.shards, device, memory, secret)
            deadline = now + (max(PLACEMENT_SECONDS, wait_seconds) if node else wait_seconds)
            placing, loading = actor.node_id.remote(), actor.load.remote(config)
            self._replicas[slot] = _Replica(name, actor, node, deadline, now, placing, loading)

    def check(self, reports: Collection[Report]) -> dict[Slot, LatefleetError]:
        """Records which replicas have loaded. Ends and returns those that have failed."""
        failures = {}
        for slot, replica in list(self._replicas.items()):
            try:
                if replica.endpoint is None:
                    self._check_loading(slot, replica)
                else:
                    self._check_serving(replica, reports)
            except LatefleetError as error:
                failures[slot] = error
                self._errors[slot] = str(error)
                if replica.endpoint is None:
                    self._retry_at[slot] = monotonic() + RETRY_SECONDS
                    self._avoided[replica.node or ""] = monotonic() + BAD_NODE_SECONDS
                ray.kill(self._replicas.pop(slot).actor)
        return failures

    def failed_to_load(self, slot: Slot) -> bool:
        return monotonic() < self._retry_at.get(slot, 0)

    def unplaced(self, slots: Iterable[Slot], serving: Iterable[Slot]) -> str | None:
        """The reason to give up on `slots`, if one of them can wait for a node no longer."""
        # Whatever room comes free must go to the layout that serves.
        serving_waits = any(each.node is None for each in map(self._replicas.get, serving) if each)
        for slot in slots:
            replica = self._replicas.get(slot)
            if replica is None or replica.placing is None:
                continue
            if monotonic() > replica.deadline or (serving_waits and replica.node is None):
                return self._no_room(slot)
        return None

    def loaded(self, layout: Layout) -> bool:
        return all(each and each.endpoint for each in map(self._replicas.get, layout.slots()))

    def routes(self, layout: Layout, version: int) -> Routes:
        endpoints, awaited = [], []
        for slot in layout.slots():
            replica = self._replicas.get(slot)
            if replica and replica.endpoint:
                endpoints.append(replica.endpoint)
                continue
            state = LOADING if replica and replica.placing is None else PENDING
            size, error = self._size(slot), self._errors.get(slot, "")
            generation = self.index.generation
            awaited.append(ShardStatus(*slot[1:], state, "", 0, "", *size, generation, 0, error))
        return Routes(version, layout.shards, layout.replicas, tuple(endpoints), tuple(awaited))

    def colocated(self, layout: Layout) -> Slot | None:
        """A replica that shares a node with another of its shard, and has somewhere else to go."""
        scheduler = self._scheduler()
        movable = (s for s in layout.slots()[::-1] if scheduler.could_spread(s, self._need(s)))
        return next(movable, None)

    def retire(self, slot: Slot, version: int) -> None:
        """Starts to drain a replica. `version` is that of the first routes without it."""
        replica = self._replicas.pop(slot)
        self._draining[replica.name] = replica.actor, version, monotonic() + DRAIN_SECONDS

    def retire_all_but(self, slots: Collection[Slot], version: int) -> None:
        for slot in self._replicas.keys() - slots:
            self.retire(slot, version)
        for by_slot in (self._gpu_shares, self._errors, self._retry_at):
            for slot in by_slot.keys() - slots:
                del by_slot[slot]

    def end_drained(self, reports: Collection[Report]) -> None:
        """Ends the retired replicas that no coordinator uses."""
        for name, (actor, version, deadline) in list(self._draining.items()):
            used = any(each.version < version or name in each.using for each in reports)
            if not used or monotonic() > deadline:
                ray.kill(actor)
                del self._draining[name]

    def _check_loading(self, slot: Slot, replica: _Replica) -> None:
        assert replica.loading is not None
        now = monotonic()
        if replica.placing is not None:
            if has_ended(replica.placing):
                replica.node, replica.placing = call_result(replica.placing), None
                replica.deadline, replica.pinged = now + LOAD_SECONDS, now
            elif replica.node and now > replica.deadline:
                raise Unavailable("the node chosen for it no longer has room")
        elif not has_ended(replica.loading):
            if now > replica.pinged + 1 and (replica.pinging is None or has_ended(replica.pinging)):
                replica.pinging, replica.pinged = replica.actor.node_id.remote(), now
            if now > min(replica.deadline, replica.pinged + LOAD_SILENCE_SECONDS):
                raise Unavailable("it hung while it was loading; check its node and the storage")
        else:
            address, status, gpu = call_result(replica.loading)
            status = replace(status, replica=slot.replica, last_error=self._errors.get(slot, ""))
            node, gpu_share = replica.node or "", self._gpu_share(slot)
            replica.endpoint = Endpoint(replica.name, address, status, node, gpu_share, gpu)

    def _check_serving(self, replica: _Replica, reports: Collection[Report]) -> None:
        outages = [each.down.get(replica.name) for each in reports if replica.name in each.using]
        if not outages or None in outages:
            replica.pinging = None
            return
        seconds, reason = min(filter(None, outages))
        if replica.pinging is None:
            replica.pinging = replica.actor.node_id.remote()
        elif has_ended(replica.pinging):
            call_result(replica.pinging)  # raises if it is dead
        if seconds > REPLACE_SECONDS:
            self._avoided[replica.node or ""] = monotonic() + AVOID_SECONDS
            assert replica.endpoint is not None
            raise Unavailable(f"no coordinator reaches it at {replica.endpoint.address}: {reason}")

    def _scheduler(self) -> ReplicaScheduler:
        self._avoided = {node: end for node, end in self._avoided.items() if monotonic() < end}
        placed = {slot: replica.node for slot, replica in self._replicas.items() if replica.node}
        scheduler = ReplicaScheduler(survey_nodes(), placed, self._avoided)
        for slot, node in placed.items():
            if self._replicas[slot].placing is not None:  # Ray may not have counted it yet
                scheduler.reserve(node, self._need(slot))
        return scheduler

    def _size(self, slot: Slot) -> ShardSize:
        if slot.shards not in self._sizes:
            self._sizes[slot.shards] = [ShardSize(*s) for s in shard_sizes(self.index, slot.shards)]
        return self._sizes[slot.shards][slot.shard]

    def _divide_gpus(self, device: str, new: int, layout: Layout) -> list[GpuShare]:
        spec, need = self._spec, 0.0
        if device != "cpu":
            need = replica_gpu_bytes(self.index, layout.shards) / smallest_gpu_bytes(survey_nodes())
        running = [
            Running(replica.node, replica.endpoint.gpu, share, slot.shards == layout.shards)
            for slot, replica in self._replicas.items()
            if replica.node and replica.endpoint and (share := self._gpu_share(slot).reserved)
        ]
        encoder_node = spec.launch_node if spec.coordinator.encoder else None
        return divide_gpus(device, new, free_gpus(), encoder_node, need, running)

    def _gpu_share(self, slot: Slot) -> GpuShare:
        return self._gpu_shares.get(slot, GpuShare())

    def _need(self, slot: Slot) -> ResourceAmounts:
        gpus = self._gpu_share(slot).reserved
        maps_files = self._spec.reserves_vectors and not gpus
        memory = replica_memory(self.index, *self._size(slot), maps_files)
        return {"CPU": self._spec.shard_cpus, "GPU": gpus, "memory": memory}

    def _no_room(self, slot: Slot) -> str:
        need = self._need(slot)
        others = [f"{need[name]:g} {name}" for name in ("CPU", "GPU") if need[name]]
        listed = ", ".join([f"{need['memory'] / 1e9:.2f} GB of memory", *others])
        hint = ""
        if need["GPU"]:
            hint = ". The new replicas must fit on the GPUs beside the old ones"
        elif self._spec.reserves_vectors:
            hint = ". With `serve --from-disk`, a shard may be larger than memory"
        return (
            f"no node has room for replica {slot.replica} of shard {slot.shard} of {slot.shards}, "
            f"which needs {listed} beside what already runs; add nodes, or choose another layout"
            f"{hint}"
        )
