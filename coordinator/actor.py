"""The process that Ray places and restarts for the coordinator."""

import gc
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from coordinator.encoding import QueryEncoding
from coordinator.server import CoordinatorServer
from latefleet.errors import LatefleetError, Unavailable
from latefleet.status import Status


@dataclass(frozen=True, slots=True)
class CoordinatorPlan:
    index: Status
    encoder: dict[str, Any] | None  # as the manifest records it
    model: str | None  # where the checkpoint is now, if it has moved
    device: str  # the encoder's
    gpu_share: float
    shards: tuple[str, ...]  # their actors' names
    host: str
    port: int
    secret: str = field(repr=False)


class CoordinatorActor:
    def __init__(self, plan: CoordinatorPlan) -> None:
        self._plan = plan
        self._server: CoordinatorServer | None = None

    def address(self) -> str:
        """Starts serving on the first call of this process, then says where."""
        if self._server is None:
            plan = self._plan
            encoding = QueryEncoding(plan.index.dim, plan.encoder, plan.model, device=plan.device)
            locators = [partial(locate, ray.get_actor(name)) for name in plan.shards]
            self._server = CoordinatorServer(
                plan.index, encoding, locators, plan.secret, plan.host, plan.port
            )
            gc.freeze()  # or full collections would walk every imported module in mid-search
        return self._server.address


def locate(actor: Any) -> str:
    """A shard's or coordinator's address, once it is loaded."""
    return await_address(actor.address.remote())


def await_address(pending: ray.ObjectRef) -> str:
    try:
        return ray.get(pending)
    except RayTaskError as error:
        if isinstance(error.cause, LatefleetError):
            raise error.cause from None
        raise LatefleetError(f"loading failed: {error}") from None
    except RayError as error:
        raise Unavailable(
            f"its process ended ({type(error).__name__}); if that goes on, check for free memory"
        ) from None
