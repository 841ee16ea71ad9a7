"""A non-blocking reconcile loop that keeps a service's coordinators and replicas running.

Starting and scaling are both a change of layout. The controller loads the new layout beside the
old, routes to it once all of it is warm, and retires the old when every coordinator has switched.
"""

import traceback
from dataclasses import dataclass, replace
from time import monotonic, sleep

from cluster.serving.actors import ServiceSpec
from cluster.serving.coordinators import Coordinators
from cluster.serving.layout import Layout, save_layout
from cluster.serving.replicas import Replicas
from coordinator.control import ALREADY_CHANGING, ScaleRequest
from coordinator.telemetry.logs import Log
from latefleet.api.errors import LatefleetError, LayoutRefused, Unavailable

_BUSY_PAUSE, _IDLE_PAUSE, _FAILED_PAUSE = 0.03, 0.25, 5.0
_SPREAD_SECONDS = 5.0  # between looks for replicas of one shard that share a node
_SWITCH_SECONDS = 60.0  # for every coordinator to switch to a layout that has loaded
_SETTLE_SECONDS = 2.0  # for Ray to free the old layout's resources before the next change


@dataclass(slots=True)
class _LayoutChange:
    layout: Layout
    wait_seconds: float
    request: str | None  # the scale request's id; None for the first layout
    routed_at: float = 0.0  # when all of its replicas had loaded; 0 until then


@dataclass(frozen=True, slots=True)
class Service:
    name: str
    index: str
    generation: int
    layout: Layout
    addresses: tuple[str, ...]
    metrics: tuple[str, ...]
    http: tuple[str, ...]  # URLs


class Controller:
    def __init__(self, spec: ServiceSpec) -> None:
        self._spec, self._log = spec, Log()
        self._replicas = Replicas(spec)
        self._coordinators = Coordinators(spec, self._log)
        self._results: dict[str, str | None] = {}  # of scale requests; see PendingScale.answer
        self._spread_at = self._settled_at = 0.0
        self._change: _LayoutChange | None = None
        self._serving: Layout | None = None
        self._routes = routes = self._coordinators.adopt() if spec.detached else None
        if spec.detached:
            self._replicas.adopt(routes)
        if routes is None:
            self._start()
        else:
            self._serving = Layout(routes.shards, routes.replicas)

    @property
    def service(self) -> Service | None:
        """None until the first layout serves."""
        if self._serving is None:
            return None
        spec, find = self._spec, self._coordinators.addresses
        scheme = "https" if spec.coordinator.options.access.certificate else "http"
        urls = tuple(f"{scheme}://{address}" for address in find("http_address"))
        addresses = tuple(find()), tuple(find("metrics_address")), urls
        generation = self._replicas.index.generation
        return Service(spec.name, spec.index, generation, self._serving, *addresses)

    def step(self) -> None:
        """Reconciles once and pauses. Raises only if the first layout cannot be served."""
        try:
            self._reconcile()
        except Exception:
            if self._serving is None:
                raise
            self._log.write("error", "controller_failed", error=traceback.format_exc())
            sleep(_FAILED_PAUSE)
        sleep(_BUSY_PAUSE if self._change or self._results else _IDLE_PAUSE)

    def drain(self) -> None:
        self._coordinators.drain()

    def _reconcile(self) -> None:
        self._check()
        self._take_requests()
        if self._change:
            self._advance(self._change)
        elif self._serving:
            self._spread(self._serving)
        change, serving = self._change, self._serving
        layouts = [each for each in (serving, change and change.layout) if each]
        wanted = dict.fromkeys(slot for layout in layouts for slot in layout.slots())
        self._replicas.fill(wanted, change.wait_seconds if change else 0.0)
        if routed := change.layout if change and change.routed_at else serving:
            routes = self._replicas.routes(routed, self._version)
            if routes != self._routes:
                self._routes = replace(routes, version=self._version + 1)
        self._replicas.retire_all_but(wanted.keys(), self._version)
        self._replicas.end_drained(self._coordinators.reports)
        self._coordinators.send(self._routes, self._results)

    @property
    def _version(self) -> int:
        return self._routes.version if self._routes else 0

    def _start(self) -> None:
        self._prepare(_LayoutChange(self._spec.layout, self._spec.wait_seconds, None))
        # Coordinators go first: Ray starts few workers at once, and the model is slowest to load.
        self._coordinators.send(None, {})

    def _check(self) -> None:
        for number, error in self._coordinators.check().items():
            if self._ends_the_start(error):
                raise _startup_error("the coordinator", error)
            self._log.write("error", "coordinator_failed", coordinator=number, error=str(error))
        for slot, error in self._replicas.check(self._coordinators.reports).items():
            named = _startup_error(f"shard {slot.shard}", error)
            if self._ends_the_start(error):
                raise named
            self._log.write("error", "replica_failed", **slot._asdict(), error=str(error))
            if self._serving and (change := self._change) and slot in change.layout.slots():
                is_new = slot not in self._serving.slots()
                if is_new or self._replicas.failed_to_load(slot):
                    self._end(change, str(named))

    def _ends_the_start(self, error: LatefleetError) -> bool:
        is_retried = self._spec.is_supervised and isinstance(error, Unavailable)
        return self._serving is None and not is_retried

    def _take_requests(self) -> None:
        requests = {each.scale.id: each.scale for each in self._coordinators.reports if each.scale}
        self._results = {id_: why for id_, why in self._results.items() if id_ in requests}
        for id_, request in requests.items():
            if id_ in self._results or (self._change and self._change.request == id_):
                continue
            if self._change and self._serving:
                self._results[id_] = ALREADY_CHANGING
            elif self._serving and monotonic() > self._settled_at:
                self._begin(request)

    def _begin(self, request: ScaleRequest) -> None:
        assert self._serving is not None
        layout = self._serving.changed(request.shards, request.replicas)
        wait = self._spec.wait_seconds if request.wait_seconds is None else request.wait_seconds
        change = _LayoutChange(layout, wait, request.id)
        self._log.write("info", "scale_began", **layout._asdict())
        try:
            self._replicas.read_sizes(layout.shards)
            self._prepare(change)
        except (LatefleetError, OSError) as error:
            self._end(change, str(error))

    def _prepare(self, change: _LayoutChange) -> None:
        """Gives the new replicas their GPUs, and checks for room unless the change may wait."""
        self._replicas.share_gpus(change.layout, self._serving)
        if not change.wait_seconds:
            self._replicas.check_room(change.layout)
        self._change = change

    def _advance(self, change: _LayoutChange) -> None:
        """A change waits for nodes, then for its replicas to load, then for the coordinators."""
        reports, routes = self._coordinators.reports, self._routes
        serving = self._serving.slots() if self._serving else []
        if refusal := self._replicas.unplaced(change.layout.slots(), serving):
            self._end(change, refusal)
        elif not change.routed_at:
            change.routed_at = monotonic() if self._replicas.loaded(change.layout) else 0.0
        elif serving and monotonic() > change.routed_at + _SWITCH_SECONDS:
            self._end(change, "not every coordinator reaches the new replicas; check the network")
        elif routes and len(reports) >= (1 if self._serving else self._spec.coordinator_processes):
            names = {endpoint.name for endpoint in routes.endpoints}
            switched = all(each.version == routes.version and each.switched for each in reports)
            if switched and any(names.isdisjoint(each.down) for each in reports):
                self._end(change, None)

    def _end(self, change: _LayoutChange, refusal: str | None) -> None:
        self._change = None
        if refusal is None:
            self._serving = change.layout
        if change.request is None:
            if refusal:
                raise LayoutRefused(refusal)
            if self._spec.detached:
                self._save(change.layout)
        elif refusal:
            self._results[change.request] = f"{refusal}. Still serving on {self._serving}"
            self._log.write("error", "scale_refused", **change.layout._asdict(), error=refusal)
        else:
            self._save(change.layout)
            self._results[change.request] = None
            self._settled_at = monotonic() + _SETTLE_SECONDS
            self._log.write("info", "scale_ended", **change.layout._asdict())

    def _save(self, layout: Layout) -> None:
        try:
            save_layout(self._spec.index, self._spec.name, layout)
        except OSError as error:
            self._log.write("warning", "layout_not_saved", error=str(error))

    def _spread(self, layout: Layout) -> None:
        """Moves a shard's replicas onto separate nodes, one at a time, while all are healthy."""
        if layout.replicas == 1 or monotonic() < self._spread_at:
            return
        self._spread_at = monotonic() + _SPREAD_SECONDS
        if any(each.down for each in self._coordinators.reports):
            return
        if self._replicas.loaded(layout) and (slot := self._replicas.colocated(layout)):
            self._log.write("info", "replica_moved", **slot._asdict())
            self._replicas.retire(slot, self._version + 1)


def _startup_error(what: str, error: LatefleetError) -> LatefleetError:
    if isinstance(error, Unavailable):
        return Unavailable(f"{what} did not start: {error}")
    return error
