"""A distributed late-interaction retrieval cluster.

The clients, `build` and `Searcher` load on first use. So the kernels import without gRPC, and the
clients without the packages above this one, which the distribution latefleet-client lacks.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from latefleet.api.errors import (
    DamagedIndex,
    DeadlineExceeded,
    InvalidArgument,
    LatefleetError,
    LayoutRefused,
    Overloaded,
    PermissionDenied,
    Unauthenticated,
    Unavailable,
)
from latefleet.api.explanations import Match, Verdict
from latefleet.api.results import (
    Compaction,
    Document,
    Hit,
    Passage,
    RetrievalTrace,
    SearchResult,
    WriteResult,
)
from latefleet.api.settings import SearchSettings
from latefleet.api.status import ShardStatus, Status

if TYPE_CHECKING:
    from latefleet.client.clients import AsyncClient, Client

__all__ = [
    "AsyncClient",
    "Client",
    "Compaction",
    "DamagedIndex",
    "DeadlineExceeded",
    "Document",
    "Hit",
    "InvalidArgument",
    "LatefleetError",
    "LayoutRefused",
    "Match",
    "Overloaded",
    "Passage",
    "PermissionDenied",
    "RetrievalTrace",
    "SearchResult",
    "SearchSettings",
    "ShardStatus",
    "Status",
    "Unauthenticated",
    "Unavailable",
    "Verdict",
    "WriteResult",
]

_CLIENT_MODULES = dict.fromkeys(("AsyncClient", "Client"), "latefleet.client.clients")
_ENGINE_MODULES = {
    "Searcher": "coordinator.searcher",
    "Stream": "cluster.build.sources.stream",
    "VectorStream": "cluster.build.sources.stream",
    "build": "cluster.build.notebook",
}
_HAS_ENGINE = find_spec("latefleet.index") is not None
if _HAS_ENGINE:
    __all__ += list(_ENGINE_MODULES)


def __getattr__(name: str) -> Any:
    if name in _ENGINE_MODULES and not _HAS_ENGINE:
        raise ImportError(
            f"latefleet.{name} needs the whole of latefleet, and latefleet-client has only the "
            "clients; uninstall it and run `pip install .` in a clone, or call a server with "
            "latefleet.Client"
        )
    if (module := (_CLIENT_MODULES | _ENGINE_MODULES).get(name)) is None:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(module), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
