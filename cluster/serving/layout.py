"""How many shards and replicas serve an index, and the record of it that outlasts a restart."""

import json
from typing import NamedTuple

from latefleet.api.errors import InvalidArgument
from latefleet.api.requests import check_scale
from latefleet.storage.locations import open_store

_FOLDER = "layouts"


class Slot(NamedTuple):
    """Identifies one replica. Layouts with the same number of shards share their replicas."""

    shards: int
    shard: int
    replica: int


class Layout(NamedTuple):
    shards: int = 1
    replicas: int = 1

    def slots(self) -> list[Slot]:
        """Every shard's first replica comes before any second."""
        return [Slot(self.shards, s, r) for r in range(self.replicas) for s in range(self.shards)]

    def changed(self, shards: int | None, replicas: int | None) -> "Layout":
        return Layout(shards or self.shards, replicas or self.replicas)

    def __str__(self) -> str:
        shards = f"{self.shards:,} shard{'s' * (self.shards > 1)}"
        return shards if self.replicas == 1 else f"{shards} with {self.replicas} replicas"


def load_layout(index: str, service: str) -> Layout | None:
    key = f"{_FOLDER}/{service}.json"
    try:
        saved = json.loads(open_store(index).read(key))
        layout = Layout(*(saved[name] or 0 for name in Layout._fields))
        check_scale(*layout, None)
    except FileNotFoundError:
        return None
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise InvalidArgument(
            f"cannot read the saved layout {index}/{key}: {error}; delete it, or give both "
            "--shards and --replicas"
        ) from None
    return layout


def save_layout(index: str, service: str, layout: Layout) -> None:
    open_store(index).write(f"{_FOLDER}/{service}.json", json.dumps(layout._asdict()).encode())
