"""The coordinator actors of a service: kept in touch, and replaced on their ports."""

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
from cluster.runtime.placement import ENCODER_SHARE, ON_CPU, Seat
from cluster.serving.actors import find_actors, has_ended, outcome, start_actor
from cluster.serving.spec import ServiceSpec
from coordinator.actor import CoordinatorActor
from coordinator.control import Report, Routes
from coordinator.server import DRAIN_SECONDS
from coordinator.telemetry.logs import Log
from latefleet.api.addresses import join_address, split_address
from latefleet.api.errors import LatefleetError, Unavailable

SILENCE_SECONDS, LOAD_SECONDS = 20.0, 600.0
RETRY_SECONDS = 1.0
_RECALL_SECONDS = 10.0
_PORTS = ("listen", "metrics", "http")  # of ServerOptions
_NO_NODE = (
    "the node that --listen names an address of has gone; stop the service and serve it again, "
    "with --listen 0.0.0.0:PORT to let it move"
)


@dataclass(slots=True)
class _Post:
    number: int
    node: str = ""
    node_address: str = ""
    ports: tuple[int, ...] | None = None  # as in _PORTS, once it has had them
    actor: Any = None
    pending: ray.ObjectRef | None = None
    since: float = 0.0  # when that was asked, or the actor failed
    report: Report | None = None


class Coordinators:
    def __init__(self, spec: ServiceSpec, log: Log) -> None:
        self._spec, self._log = spec, log
        self._posts = [_Post(number) for number in range(spec.coordinators)]
        self._spread = ip_address(spec.coordinator.options.listen[0]).is_unspecified
        self.use_gpus = False

    @property
    def actors(self) -> list[Any]:
        return [post.actor for post in self._posts if post.actor is not None]

    @property
    def reports(self) -> list[Report]:
        """The latest of each that has loaded."""
        return [post.report for post in self._posts if post.report]

    def addresses(self, of: str = "address") -> list[str]:
        """Of those that serve. One that listens everywhere is given by its node's address."""
        found = []
        for post in self._posts:
            if address := getattr(post.report, of, None):
                host, port = split_address(address)
                everywhere = ip_address(host).is_unspecified
                found.append(join_address(post.node_address, port) if everywhere else address)
        return found

    def adopt(self) -> Routes | None:
        """Takes over what an earlier controller left, and returns the newest routes they have."""
        nodes, known = survey_nodes(), []
        actors = find_actors(f"{self._spec.prefix}coordinator-")
        asked = {name: actor.recall.remote() for name, actor in actors.items()}
        answered = _await_all(list(asked.values()), _RECALL_SECONDS)
        for name, pending in asked.items():
            post = self._posts[int(name.split("/")[-2].removeprefix("coordinator-"))]
            with suppress(LatefleetError, KeyError):
                if pending in answered and post.actor is None:
                    post.node, routes, post.report = outcome(pending)
                    post.node_address, post.actor = nodes[post.node].address, actors.pop(name)
                    known += [routes] if routes else []
        for actor in actors.values():
            ray.kill(actor)
        return max(known, key=lambda routes: routes.version, default=None)

    def check(self) -> dict[int, LatefleetError]:
        """Collects reports. Ends and returns the coordinators that have failed, by number."""
        failures = {}
        for post in self._posts:
            try:
                self._collect(post)
            except LatefleetError as error:
                failures[post.number] = error
                ray.kill(post.actor)
                post.actor = post.pending = post.report = None
                post.since = monotonic()
        return failures

    def send(self, routes: Routes | None, refusals: Mapping[str, str | None]) -> None:
        for post in self._posts:
            if post.actor is None and monotonic() > post.since + RETRY_SECONDS:
                self._start(post)
            if post.actor is not None and post.pending is None:
                # One that is loading gets no routes, which would be stale by the time it is done.
                is_news = routes and post.report and post.report.version != routes.version
                post.pending = post.actor.sync.remote(routes if is_news else None, refusals)
                post.since = monotonic()

    def drain(self) -> None:
        self.check()
        drain([post.actor for post in self._posts if post.report], self._log)

    def _collect(self, post: _Post) -> None:
        if post.pending is None:
            return
        if not has_ended(post.pending):
            # The very first may be downloading the model.
            limit = SILENCE_SECONDS if post.report else LOAD_SECONDS if post.ports else inf
            if monotonic() > post.since + limit:
                raise Unavailable(f"it was silent for {limit:g} s")
            return
        report = post.report = outcome(post.pending)
        post.pending = None
        for line in report.logs:
            self._log.relay(line)
        if report.address:
            opened = report.address, report.metrics_address, report.http_address
            post.ports = tuple(split_address(each)[1] if each else 0 for each in opened)

    def _start(self, post: _Post) -> None:
        spec, nodes = self._spec, survey_nodes()
        taken = [other.node for other in self._posts if other.actor is not None]
        if (node := self._choose_node(post, nodes, taken)) is None:
            self._log.write("error", "coordinator_failed", coordinator=post.number, error=_NO_NODE)
            post.since = monotonic() + SILENCE_SECONDS
            return
        options = spec.coordinator.options
        for name, port in zip(_PORTS, self._choose_ports(post, node, taken), strict=True):
            if address := getattr(options, name):
                moved: dict[str, Any] = {name: (address[0], port)}
                options = replace(options, **moved)
        total, seat = nodes[node].total, ON_CPU
        has_room = nodes[node].free.get("GPU", 0) >= ENCODER_SHARE and node not in taken
        if has_room and self._shards_leave_room(nodes):
            seat, self.use_gpus = Seat(spec.device, ENCODER_SHARE), True
        plan = replace(spec.coordinator, options=options, device=seat.device)
        # Ray's count respects a container's limit, but a head may be set to offer none.
        cores = spec.encoder_threads or int(total.get("CPU") or os.cpu_count() or 1)
        _, post.actor = start_actor(
            CoordinatorActor,
            spec,
            f"coordinator-{post.number}",
            plan,
            node=node,
            threads=cores,
            insist=True,
            num_gpus=seat.gpu_share,
        )
        post.node, post.node_address = node, nodes[node].address

    def _choose_ports(self, post: _Post, node: str, taken: list[str]) -> tuple[int, ...]:
        """Its own, unless it moves in beside another. Those on one node take the next ones."""
        options = self._spec.coordinator.options
        given = [(getattr(options, name) or ("", 0))[1] for name in _PORTS]
        moves_in = node in taken and node != post.node
        if post.ports and not (moves_in and given[0]):
            return post.ports
        offset = post.number if node in taken or not self._spread else 0
        return tuple(port and port + offset for port in given)  # 0 takes any

    def _shards_leave_room(self, nodes: Mapping[str, Node]) -> bool:
        """For an encoder on each GPU. `assign_seats` does if the home node has a GPU."""
        spec = self._spec
        if spec.device == "cpu" or not spec.coordinator.encoder:
            return False
        if spec.gpu_share:
            return ENCODER_SHARE <= round(1 % spec.gpu_share, 4) < round(spec.gpu_share, 4)
        return spec.home in nodes and bool(nodes[spec.home].total.get("GPU"))

    def _choose_node(self, post: _Post, nodes: Mapping[str, Node], taken: list[str]) -> str | None:
        """Its own while that lives. An address other than the wildcard belongs to one node."""
        home = self._spec.home
        if post.node in nodes:
            return post.node
        if not self._spread:
            return home if home in nodes else None
        return min(nodes, key=lambda node: (taken.count(node), node != home), default=None)


def drain(actors: list[Any], log: Log) -> None:
    for pending in _await_all([actor.drain.remote() for actor in actors], DRAIN_SECONDS + 3):
        with suppress(LatefleetError):
            for line in outcome(pending):
                log.relay(line)


def _await_all(pending: list[ray.ObjectRef], seconds: float) -> list[ray.ObjectRef]:
    return ray.wait(pending, num_returns=len(pending), timeout=seconds)[0] if pending else []
