"""A distributed late-interaction retrieval cluster.

The clients load on first use, so that the codec and the kernels import without gRPC.
"""

from importlib import import_module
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


def __getattr__(name: str) -> Any:
    if name not in ("AsyncClient", "Client"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("latefleet.client.clients"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
