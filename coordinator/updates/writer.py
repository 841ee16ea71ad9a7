"""A coordinator's writes to its index. Each returns once this coordinator's searches see it."""

from collections.abc import Iterable, Mapping
from typing import Any

from coordinator.processes.siblings import Siblings
from coordinator.routing.router import Router
from coordinator.search.call import Call
from coordinator.telemetry.logs import Log
from coordinator.updates.compactor import Compactor
from coordinator.updates.follower import Follower
from latefleet.api.filters import Filter
from latefleet.api.results import Compaction, WriteResult
from latefleet.api.writes import NewDocument
from latefleet.index.reader import Index
from latefleet.index.updates import writes
from latefleet.index.updates.commits import Caller
from latefleet.index.updates.editor import Editor
from latefleet.index.updates.policy import AUTO_REENCODE_LIMIT


class IndexWriter:
    def __init__(self, router: Router, follower: Follower, log: Log) -> None:
        view, self._follower = router.view, follower
        self.siblings: Siblings | None = None  # the coordinator's other processes
        writes.warm(view.index)
        self._compactor = Compactor(view.index.store, lambda: router.view.encoding.model, log)
        self._editor = Editor(
            view.index,
            lambda spec: router.view.encoding.encoder(spec),
            lambda: (self.siblings or self).maintain(),
            AUTO_REENCODE_LIMIT,
        )

    def upsert(self, documents: Iterable[NewDocument], caller: Caller, call: Call) -> WriteResult:
        return self._editor.upsert(
            documents, caller, lambda number, index: self._publish(number, call, index), call.scope
        )

    def update(
        self, patches: Iterable[Mapping[str, Any]], caller: Caller, call: Call
    ) -> WriteResult:
        return self._published(self._editor.update(patches, caller, call.scope), call)

    def delete(self, ids: Iterable[str], caller: Caller, call: Call) -> WriteResult:
        return self._published(self._editor.delete(ids, caller, call.scope), call)

    def delete_matching(self, filter_: Filter | None, caller: Caller, call: Call) -> WriteResult:
        return self._published(self._editor.delete_matching(filter_, caller, call.scope), call)

    def set_defaults(self, defaults: Mapping[str, Any], caller: Caller, call: Call) -> None:
        self._publish(self._editor.set_defaults(defaults, caller), call)

    def compact(self, drop_previous: bool, call: Call) -> Compaction:
        result = self._compactor.compact(drop_previous)
        self._publish(result.generation, call)
        return result

    def maintain(self) -> None:
        """Starts the maintenance that is due, and does not wait for it."""
        self._compactor.schedule()

    def close(self) -> None:
        self._compactor.close()

    def _published(self, result: WriteResult, call: Call) -> WriteResult:
        self._publish(result.generation, call, self._editor.index)
        return result

    def _publish(self, generation: int, call: Call, known: Index | None = None) -> None:
        self._follower.publish(generation, call, known)
        if self.siblings:
            self.siblings.publish(generation, call)
