"""Starts and polls a service's coordinator actors, and restarts a failed one on the same ports.

The actors are either coordinators with an address each, or the processes of one coordinator.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from ipaddress import ip_address
from math import inf
from time import monotonic
from typing import Any

import ray

from cluster.runtime.nodes import Node, survey_nodes
from cluster.runtime.placement import ENCODER_SHARE, PLACEMENT_SECONDS, encoder_share
from cluster.serving.actors import (
    ServiceSpec,
    answers,
    await_all,
    call_result,
    find_actors,
    has_ended,
    start_actor,
)
from coordinator.actor import CoordinatorActor
from coordinator.control import Report, Routes
from coordinator.server import DRAIN_SECONDS
from coordinator.telemetry.logs import Log
from latefleet.api.addresses import join_address, split_address
from latefleet.api.errors import LatefleetError, Unavailable

SILENCE_SECONDS, LOAD_SECONDS = 20.0, 600.0
RETRY_SECONDS = 1.0
_PORTS = ("listen", "metrics", "http")  # the fields of ServerOptions that hold a port
_NO_GPU = (
    f"Ray found no GPU for it within {PLACEMENT_SECONDS} s; `ray status` shows what holds them. "
    "Free them, or use --device cpu"
)
_NO_NODE = (
    "the node that --listen names an address of has gone; stop the service and serve it again, "
    "with --listen 0.0.0.0:PORT to let it move"
)


@dataclass(slots=True)
class _State:
    number: int
    node: str = ""
    node_address: str = ""
    ports: tuple[int, ...] | None = None  # in the order of _PORTS, once it has opened them
    actor: Any = None
    placing: ray.ObjectRef | None = None  # returns once Ray has found a GPU for the actor
    pending: ray.ObjectRef | None = None
    since: float = 0.0  # when the pending call was made, or the actor failed
    report: Report | None = None


class Coordinators:
    def __init__(self, spec: ServiceSpec, log: Log) -> None:
        self._spec, self._log = spec, log
        self._states = [_State(number) for number in range(spec.coordinator_processes)]
        self._are_siblings = spec.coordinator.options.process.total > 1
        self._may_move = ip_address(spec.coordinator.options.listen[0]).is_unspecified
        self._counted_at = 0.0  # when the nodes that offer the spec's resource were last counted

    @property
    def reports(self) -> list[Report]:
        """The latest report of each coordinator that has loaded."""
        return [state.report for state in self._states if state.report]

    def addresses(self, of: str = "address") -> list[str]:
        """Where the coordinators listen. A wildcard host is replaced by the node's address."""
        found = []
        for state in self._states:
            if address := getattr(state.report, of, None):
                host, port = split_address(address)
                everywhere = ip_address(host).is_unspecified
                found.append(join_address(state.node_address, port) if everywhere else address)
        return list(dict.fromkeys(found))

    def adopt(self) -> Routes | None:
        """Takes over an earlier controller's coordinators, and returns their newest routes."""
        nodes, known = survey_nodes(), []
        actors = find_actors(f"{self._spec.prefix}coordinator-")
        for name, (node, routes, report) in answers(actors, "describe").items():
            number = int(name.split("/")[-2].removeprefix("coordinator-"))
            if self._spec.coordinator_resource:
                self._grow(number + 1)
            known += [routes] if routes else []
            if node in nodes and number < len(self._states) and self._states[number].actor is None:
                address, actor = nodes[node].address, actors.pop(name)
                self._states[number] = _State(number, node, address, actor=actor, report=report)
        for actor in actors.values():
            ray.kill(actor)
        return max(known, key=lambda routes: routes.version, default=None)

    def check(self) -> dict[int, LatefleetError]:
        """Collects reports. Ends and returns the coordinators that have failed, by number."""
        failures = {}
        for state in self._states:
            try:
                self._collect(state)
            except LatefleetError as error:
                failures[state.number] = error
                ray.kill(state.actor)
                state.actor = state.pending = state.report = None
                state.since = monotonic()
        return failures

    def send(self, routes: Routes | None, results: Mapping[str, str | None]) -> None:
        if self._spec.coordinator_resource and monotonic() > self._counted_at + RETRY_SECONDS:
            self._counted_at = monotonic()
            self._grow(len(self._offering(survey_nodes())))
        for state in self._states:
            if state.actor is None and monotonic() > state.since + RETRY_SECONDS:
                self._start(state)
            if state.actor is not None and state.pending is None:
                # One that is loading gets no routes, which would be stale by the time it is done.
                is_outdated = routes and state.report and state.report.version != routes.version
                state.pending = state.actor.sync.remote(routes if is_outdated else None, results)
                state.since = monotonic()

    def drain(self) -> None:
        self.check()
        drain([state.actor for state in self._states if state.report], self._log)

    def _grow(self, count: int) -> None:
        self._states += map(_State, range(len(self._states), count))

    def _offering(self, nodes: Mapping[str, Node]) -> list[str]:
        resource = self._spec.coordinator_resource
        return [name for name, node in nodes.items() if resource in node.total]

    def _collect(self, state: _State) -> None:
        if state.pending is None:
            return
        if not has_ended(state.pending):
            is_late = monotonic() > state.since + PLACEMENT_SECONDS
            if is_late and state.placing is not None and not has_ended(state.placing):
                raise Unavailable(_NO_GPU)
            # On its first start a coordinator may be downloading the model, so there is no limit.
            limit = SILENCE_SECONDS if state.report else LOAD_SECONDS if state.ports else inf
            if monotonic() > state.since + limit:
                raise Unavailable(f"it was silent for {limit:g} s")
            return
        report = state.report = call_result(state.pending)
        state.placing = state.pending = None
        for line in report.logs:
            self._log.relay(line)
        if report.address:
            opened = report.address, report.metrics_address, report.http_address
            state.ports = tuple(split_address(each)[1] if each else 0 for each in opened)

    def _start(self, state: _State) -> None:
        spec, nodes = self._spec, survey_nodes()
        taken = [other.node for other in self._states if other.actor is not None]
        node = self._choose_node(state, nodes, taken)
        if node is None and spec.coordinator_resource:  # it waits for another such node
            state.since = monotonic()
            return
        if node is None:
            self._log.write("error", "coordinator_failed", coordinator=state.number, error=_NO_NODE)
            state.since = monotonic() + SILENCE_SECONDS
            return
        options = spec.coordinator.options
        if self._are_siblings:
            options = replace(options, process=options.process._replace(number=state.number))
        for name, port in zip(_PORTS, self._choose_ports(state, node, taken), strict=True):
            if address := getattr(options, name):
                moved: dict[str, Any] = {name: (address[0], port)}
                options = replace(options, **moved)
        total, gpu_share = nodes[node].total, self._gpu_share(node, nodes, taken)
        plan = replace(spec.coordinator, options=options, device=spec.device_for(gpu_share))
        # Ray's count respects a container's limit, but a head may be set to offer none.
        cores = spec.encoder_threads or int(total.get("CPU") or os.cpu_count() or 1)
        _, state.actor = start_actor(
            CoordinatorActor,
            spec,
            f"coordinator-{state.number}",
            plan,
            node=node,
            threads=cores,
            pinned=True,
            num_gpus=gpu_share,
        )
        state.placing = state.actor.__ray_ready__.remote() if gpu_share else None
        state.node, state.node_address = node, nodes[node].address

    def _choose_ports(self, state: _State, node: str, taken: list[str]) -> tuple[int, ...]:
        """A coordinator keeps its ports if it can. Those on one node take consecutive ones."""
        options = self._spec.coordinator.options
        given = [(getattr(options, name) or ("", 0))[1] for name in _PORTS]
        if self._are_siblings:
            return state.ports or tuple(given)
        moves_in = node in taken and node != state.node
        if state.ports and not (moves_in and given[0]):
            return state.ports
        offset = state.number if node in taken or not self._may_move else 0
        return tuple(port and port + offset for port in given)  # port 0 takes any free one

    def _gpu_share(self, node: str, nodes: Mapping[str, Node], taken: list[str]) -> float:
        """A node's first coordinator encodes on a GPU, and its processes divide that share."""
        share = encoder_share(self._spec.coordinator.options.process.total)
        is_first = self._are_siblings or node not in taken
        has_room = is_first and nodes[node].free.get("GPU", 0) >= share
        return share if has_room and self._shards_leave_room(nodes) else 0.0

    def _shards_leave_room(self, nodes: Mapping[str, Node]) -> bool:
        """Whether each GPU has room for an encoder beside its replicas."""
        spec = self._spec
        if spec.device == "cpu" or not spec.coordinator.encoder:
            return False
        if spec.coordinator_resource:  # its nodes are the coordinators' own
            return True
        if spec.gpu_share:
            return ENCODER_SHARE <= round(1 % spec.gpu_share, 4) < round(spec.gpu_share, 4)
        # `divide_gpus` leaves that room if the launch node has a GPU.
        return spec.launch_node in nodes and bool(nodes[spec.launch_node].total.get("GPU"))

    def _choose_node(
        self, state: _State, nodes: Mapping[str, Node], taken: list[str]
    ) -> str | None:
        """A coordinator stays on its node. It can move only if it listens on the wildcard host."""
        launch_node = self._spec.launch_node
        if self._spec.coordinator_resource:
            free = [node for node in self._offering(nodes) if node not in taken]
            return state.node if state.node in free else next(iter(free), None)
        if state.node in nodes:
            return state.node
        if self._are_siblings and (shared := nodes.keys() & {each.node for each in self._states}):
            return shared.pop()
        if not self._may_move:
            return launch_node if launch_node in nodes else None
        return min(nodes, key=lambda node: (taken.count(node), node != launch_node), default=None)


def drain(actors: list[Any], log: Log) -> None:
    for pending in await_all([actor.drain.remote() for actor in actors], DRAIN_SECONDS + 3):
        with suppress(LatefleetError):
            for line in call_result(pending):
                log.relay(line)
