"""A service that outlives the command that started it, and is found again by its name."""

import threading
import time
import traceback
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from cluster.serving.actors import NAMESPACE, ServiceSpec, answers, call_result, find_actors
from cluster.serving.controller import Controller, Service
from cluster.serving.coordinators import drain
from cluster.serving.layout import load_layout
from coordinator.telemetry.logs import Log
from latefleet.api.errors import InvalidArgument, LatefleetError, Unavailable
from latefleet.index.history import find_generation
from latefleet.storage.locations import open_store

_RETRY_SECONDS = 5.0
_COORDINATOR_SECONDS = 60.0
_CONTROLLER = "controller"


class ControllerActor:
    """Runs a Controller. If it dies Ray restarts it, and it takes over the actors that it finds."""

    def __init__(self, spec: ServiceSpec) -> None:
        self._spec = spec
        self._state: Service | LatefleetError | None = None
        with warnings.catch_warnings(action="ignore"):  # Ray warns of its own deprecated call
            self._restarted = ray.get_runtime_context().was_current_actor_reconstructed
        threading.Thread(target=self._run, name="controller", daemon=True).start()

    def service(self) -> Service | None:
        if isinstance(state := self._state, LatefleetError):
            raise state
        return state

    def _run(self) -> None:
        spec = self._spec
        while True:
            try:
                if self._restarted:
                    self._restarted = False
                    saved = load_layout(spec.index, spec.name)
                    spec = replace(spec, layout=saved or spec.layout)
                controller = Controller(spec)
                while True:
                    controller.step()
                    self._state = controller.service
            except Exception as error:
                Log().write("error", "controller_failed", error=traceback.format_exc())
                own = isinstance(error, LatefleetError)
                self._state = error if own else LatefleetError(repr(error))  # type: ignore[assignment]
                time.sleep(_RETRY_SECONDS)


class ControllerName:
    """Holds a service's name for a controller that runs in a command, and answers `find`."""

    def __init__(self) -> None:
        self._service: Service | None = None

    def publish(self, service: Service | None) -> None:
        self._service = service

    def service(self) -> Service | None:
        return self._service


def take_over(spec: ServiceSpec) -> tuple[ServiceSpec, Callable[[Service | None], None]]:
    """Displaces the service's controller, if it has one, so that this process can be it.

    Returns `spec` with the secret of the actors that still run, and a function to call before
    each step. That raises once the service has been stopped, or taken over again.
    """
    name = spec.prefix + _CONTROLLER
    while (earlier := find_actors(name).get(name)) is not None:
        ray.kill(earlier)
        time.sleep(0.1)
    here = NodeAffinitySchedulingStrategy(spec.launch_node, soft=False)
    options = {"name": name, "namespace": NAMESPACE, "num_cpus": 0, "enable_task_events": False}
    holder: Any = ray.remote(ControllerName).options(scheduling_strategy=here, **options).remote()

    def publish(service: Service | None) -> None:
        try:
            call_result(holder.publish.remote(service))
        except Unavailable:
            raise Unavailable(
                f"{spec.name!r} was stopped or taken over by another command, or Ray has gone"
            ) from None

    plans = answers(find_actors(f"{spec.prefix}coordinator-"), "plan").values()
    if (running := next((each for each in plans if each.index == spec.index), None)) is None:
        for other, actor in find_actors(spec.prefix).items():
            if other != name:
                ray.kill(actor)
        return spec, publish
    server = replace(spec.coordinator.options, process=running.options.process._replace(number=0))
    plan = replace(spec.coordinator, secret=running.secret, options=server)
    return replace(spec, coordinator=plan), publish


def start(spec: ServiceSpec) -> Service:
    """Returns once the service is ready. After a failure or an interrupt, no actor is left."""
    remote = ray.remote(ControllerActor).options(
        name=spec.prefix + _CONTROLLER,
        namespace=NAMESPACE,
        lifetime="detached",
        num_cpus=0,
        max_restarts=-1,
        max_task_retries=-1,
        scheduling_strategy=NodeAffinitySchedulingStrategy(spec.launch_node, soft=True),
    )
    try:
        controller = remote.remote(spec)
    except ValueError:
        raise InvalidArgument(
            f"a service named {spec.name!r} already runs on this Ray cluster; `latefleet find` "
            "shows it and `latefleet stop` ends it, or choose another --name"
        ) from None
    try:
        return _await_service(controller)
    except BaseException:
        _kill_all(spec.prefix)
        raise


def find(name: str) -> Service:
    """Waits if the service is still starting."""
    if (controller := _actors(name).get(prefix_of(name) + _CONTROLLER)) is None:
        raise InvalidArgument(f"{name!r} has no controller; start one with `serve --take-over`")
    service = _await_service(controller)
    return replace(service, generation=find_generation(open_store(service.index)))


def stop(name: str) -> None:
    prefix, actors = prefix_of(name), _actors(name)
    if (controller := actors.get(prefix + _CONTROLLER)) is not None:
        ray.kill(controller)
    drain(list(find_actors(f"{prefix}coordinator-").values()), Log())
    _kill_all(prefix)


def drain_here(name: str) -> None:
    """Ends the coordinators on this node, once they have answered the requests that they hold."""
    node = ray.get_runtime_context().get_node_id()
    actors = find_actors(f"{prefix_of(name)}coordinator-")
    here = [actors[each] for each, (at, *_) in answers(actors, "describe").items() if at == node]
    drain(here, Log())
    for actor in here:
        ray.kill(actor)


def prefix_of(name: str) -> str:
    return f"detached/{name}/"


def _actors(name: str) -> dict[str, Any]:
    if not (actors := find_actors(prefix_of(name))):
        running = sorted({each.split("/")[1] for each in find_actors("detached/")})
        raise InvalidArgument(
            f"no detached service is named {name!r} on this Ray cluster; "
            f"it has {', '.join(running) or 'none'}"
        )
    return actors


def _await_service(controller: Any) -> Service:
    deadline = time.monotonic() + _COORDINATOR_SECONDS
    while not ((service := call_result(controller.service.remote())) and service.addresses):
        if service is None:
            deadline = time.monotonic() + _COORDINATOR_SECONDS
        elif time.monotonic() > deadline:
            raise Unavailable(
                f"{service.name!r} has no coordinator; its controller's log in Ray says why. If "
                "its node has gone, stop the service and serve it again"
            )
        time.sleep(0.05)
    return service


def _kill_all(prefix: str) -> None:
    # This repeats, since the controller may have started another actor just as it was killed.
    for _ in range(3):
        for actor in find_actors(prefix).values():
            ray.kill(actor)
        time.sleep(0.2)
