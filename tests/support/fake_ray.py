"""Stands in for Ray, its actors and the clock, so that a test can step the real controller."""

from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace

import ray

from cluster.runtime import placement
from cluster.runtime.nodes import Node
from cluster.serving import actors, controller, coordinators, replicas
from coordinator.control import Report
from latefleet.api.errors import Unavailable
from latefleet.api.status import ShardStatus
from shard_worker.actor import ShardActor


@dataclass(eq=False)
class FakeActor:
    """A call to it is a pair of the actor and a function that gives the result."""

    name: str
    node: str | None  # None while no node has room
    resources: dict
    alive: bool = True
    frozen: bool = False

    def __getattr__(self, method):
        run = object.__getattribute__(self, f"_{method.strip('_')}")
        return SimpleNamespace(remote=lambda *arguments: (self, partial(run, *arguments)))


@dataclass(eq=False)
class FakeShard(FakeActor):
    load_error: Exception | None = None
    plan: object = None

    def _node_id(self):
        return self.node

    def _load(self, plan):
        if self.load_error:
            raise self.load_error
        self.plan = plan
        status = ShardStatus(plan.number, 0, "ready", self.node, 1, plan.device, *[1] * 4)
        return self.name, status, "0"


@dataclass(eq=False)
class FakeCoordinator(FakeActor):
    port: int = 0
    switches: bool = True  # whether it moves its searches to new routes
    routes: object = None
    using: frozenset = frozenset()
    down: dict = field(default_factory=dict)
    request: object = None
    results: dict = field(default_factory=dict)

    def _sync(self, routes, scale_results):
        self.routes = routes or self.routes
        if self.routes and self.switches:
            self.using = frozenset(endpoint.name for endpoint in self.routes.endpoints)
        if self.request and self.request.id in scale_results:
            self.results[self.request.id], self.request = scale_results[self.request.id], None
        address = f"127.0.0.1:{self.port}" if self.routes else None
        version = self.routes.version if self.routes else 0
        down = {name: outage for name, outage in self.down.items() if name in self.using}
        return Report(address, None, None, version, self.switches, self.using, down, self.request)

    def _ray_ready(self):
        return True

    def _describe(self):
        return self.node, self.routes, self._sync(None, {})


class FakeRay:
    def __init__(self, monkeypatch):
        self.now = 1000.0
        self.nodes = {}  # each one's total resources
        self.actors = []
        self.load_errors = {}  # by node
        self.gpu_bytes, self.freezes = 80e9, None  # the kind of actor that is frozen at its start
        stand_ins = {
            "monotonic": lambda: self.now,
            "sleep": self.sleep,
            "survey_nodes": self.survey_nodes,
            "smallest_gpu_bytes": lambda nodes: self.gpu_bytes,
            "start_actor": self.start_actor,
            "find_actors": self.find_actors,
            "call_result": self.call_result,
        }
        for module in (actors, controller, coordinators, replicas, placement):
            for name in stand_ins.keys() & vars(module).keys():
                monkeypatch.setattr(module, name, stand_ins[name])
        monkeypatch.setattr(ray, "wait", self.wait)
        monkeypatch.setattr(ray, "kill", lambda actor: setattr(actor, "alive", False))

    def alive(self, kind=FakeActor):
        return [actor for actor in self.actors if actor.alive and isinstance(actor, kind)]

    def sleep(self, seconds):
        self.now += seconds

    def survey_nodes(self):
        def free(node, name):
            used = sum(each.resources.get(name, 0) for each in self.alive() if each.node == node)
            return self.nodes[node][name] - used

        return {
            node: Node("127.0.0.1", total, {name: free(node, name) for name in total})
            for node, total in self.nodes.items()
        }

    def start_actor(self, kind, spec, role, *arguments, node, memory=0, num_gpus=0, **_):
        name = f"{spec.prefix}{role}/{len(self.actors)}"
        known = name, node, {"memory": memory, "GPU": num_gpus}
        if kind is ShardActor:
            actor = FakeShard(*known, load_error=self.load_errors.get(node))
        else:  # port 0 gets a new one each time
            port = arguments[0].options.listen[1] or 5000 + len(self.actors)
            actor = FakeCoordinator(*known, port=port)
        actor.frozen = type(actor) is self.freezes
        self.actors.append(actor)
        return name, actor

    def find_actors(self, prefix):
        return {actor.name: actor for actor in self.alive() if actor.name.startswith(prefix)}

    def wait(self, calls, **_):
        ended = [call for call in calls if call[0].node and not call[0].frozen]
        return ended, [call for call in calls if call not in ended]

    def call_result(self, call):
        actor, run = call
        if not actor.alive:
            raise Unavailable("its process ended")
        return run()
