"""Starts a coordinator and its shards on Ray, and keeps them serving."""

import secrets
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import ray

from cluster.placement import (
    assign_seats,
    await_placement,
    free_gpus,
    place_coordinator,
    place_shard,
)
from coordinator.actor import CoordinatorPlan, await_address, locate
from latefleet.errors import Unavailable
from latefleet.index.layout import split
from latefleet.index.reader import Index
from latefleet.status import Status
from shard_worker.actor import ShardPlan

_POLL_SECONDS = 0.5


class Deployment:
    """The actors that serve one generation. They end when this process leaves Ray."""

    def __init__(
        self, index: Index, shards: int, device: str, model: str | None, host: str, port: int
    ) -> None:
        secret = secrets.token_hex(32)
        location = str(index.root.resolve())
        if model is not None and Path(model).exists():
            model = str(Path(model).resolve())  # workers may have another working folder
        encoder_node = ray.get_runtime_context().get_node_id() if index.encoder else None
        encoder, seats = assign_seats(device, shards, free_gpus(), encoder_node)
        # Names last through the coordinator's restarts, and are private to this Ray job.
        names = tuple(f"shard-{number}" for number in range(shards))
        # Ray starts only a few workers at once, and the model takes longest to load.
        status = Status.of_index(index)
        self._coordinator = place_coordinator(
            CoordinatorPlan(status, index.encoder, model, *encoder, names, host, port, secret)
        )
        if encoder.gpu_share:  # before the shards, which could leave no room on its node
            await_placement([self._coordinator])
        self._shards = []
        for number, ranges in enumerate(split(index, shards)):
            seat = seats[number]
            shard = ShardPlan(location, index.generation, number, tuple(ranges), *seat, secret)
            self._shards.append(place_shard(shard, names[number]))
        if on_gpus := [a for a, seat in zip(self._shards, seats, strict=True) if seat.gpu_share]:
            await_placement(on_gpus)

    def addresses(self) -> Iterator[str]:
        """Yields the public address once it is ready, and again if it changes. Never ends.

        Asking is what loads a coordinator that Ray has restarted, as it does for its shards.
        """
        address = self._wait_until_ready()
        yield address
        while True:
            time.sleep(_POLL_SECONDS)
            earlier = address
            with suppress(Unavailable):
                address = locate(self._coordinator)
            if address != earlier:
                yield address

    def _wait_until_ready(self) -> str:
        """Loads the shards and the model side by side, and fails as soon as one of them does."""
        names = {shard.address.remote(): f"shard {n}" for n, shard in enumerate(self._shards)}
        public = self._coordinator.address.remote()
        names[public] = "the coordinator"
        pending = list(names)
        while pending:
            (done,), pending = ray.wait(pending)
            try:
                await_address(done)
            except Unavailable as error:
                raise Unavailable(f"{names[done]} did not start: {error}") from None
        return await_address(public)
