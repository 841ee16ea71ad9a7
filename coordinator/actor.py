"""The process that Ray places for a coordinator."""

import gc
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import ray

from coordinator.control import Report, Routes
from coordinator.search.encoding import QueryEncoding
from coordinator.search.view import IndexView
from coordinator.server import CoordinatorServer, ServerOptions
from coordinator.telemetry.logs import Log
from latefleet.index.manifest import model_identity
from latefleet.index.reader import Index
from shard_worker.rpc.secret import Secret


@dataclass(frozen=True, slots=True)
class CoordinatorPlan:
    index: str
    encoder: dict[str, Any] | None  # as the manifest recorded it when the service began
    model: str | None  # where that checkpoint is now, if it has moved
    options: ServerOptions
    secret: Secret
    hold_log: bool  # the controller prints the log, since Ray would put a prefix on each line
    # OpenTelemetry's variables may hold keys, and Ray's dashboard would show a runtime_env.
    environment: Mapping[str, str] = field(repr=False)
    device: str = "cpu"  # the encoder's


class CoordinatorActor:
    def __init__(self, plan: CoordinatorPlan) -> None:
        self._plan = plan
        self._server: CoordinatorServer | None = None

    def sync(self, routes: Routes | None, scale_results: Mapping[str, str | None]) -> Report:
        """The first call loads the model: Ray would report an error in `__init__` as a death."""
        if self._server is None:
            plan = self._plan
            os.environ.update(plan.environment)
            index, log = Index.open(plan.index), Log(plan.hold_log)
            is_same = model_identity(index.encoder) == model_identity(plan.encoder)
            model = plan.model if is_same else None
            view = IndexView.of(
                index, QueryEncoding(index.dim, index.encoder, model, device=plan.device)
            )
            self._server = CoordinatorServer(view, plan.secret, plan.options, log)
            gc.freeze()  # or full collections would walk every imported module in mid-search
        return self._server.sync(routes, scale_results)

    def describe(self) -> tuple[str, Routes | None, Report]:
        """For a controller that has restarted: this node's id, and the newest routes."""
        report = self.sync(None, {})
        assert self._server is not None
        return ray.get_runtime_context().get_node_id(), self._server.routes, report

    def plan(self) -> CoordinatorPlan:
        """For a controller that takes over: the replicas hold this plan's secret."""
        return self._plan

    def drain(self) -> tuple[str, ...]:
        return self._server.drain() if self._server else ()
