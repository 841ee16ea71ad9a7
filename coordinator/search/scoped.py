"""The shards as a scoped token sees them: every request to them carries the token's filter."""

from collections.abc import Iterable, Mapping

from coordinator.search.call import Call
from coordinator.search.shards import Finalists, Session, Shards, ShardSearch
from latefleet.api.filters import Filter, within
from latefleet.api.shard_results import Detail, ShardResults
from latefleet.api.specs import FieldSelection, Scope


class ScopedShards:
    def __init__(self, shards: Shards, scope: Filter) -> None:
        self.sizes, self._shards, self._scope = shards.sizes, shards, scope

    def session(self, call: Call, allow_partial: bool = False) -> Session:
        return _ScopedSession(self._shards.session(call, allow_partial), self._scope)


class _ScopedSession:
    """It forwards only the methods that it names, so a new one cannot escape the scope."""

    def __init__(self, session: Session, scope: Filter) -> None:
        self._session, self._scope, self.missing = session, scope, session.missing

    def search(
        self,
        searches: Mapping[int, ShardSearch],
        scope: Scope,
        detail: Detail,
        fields: FieldSelection,
        traced_id: str | None,
    ) -> dict[int, ShardResults]:
        narrowed = Scope(within(scope.filter, self._scope), scope.ids)
        return self._session.search(searches, narrowed, detail, fields, traced_id)

    def rescore(
        self, finalists: Mapping[int, Finalists], filter_: Filter | None, fields: FieldSelection
    ) -> dict[int, ShardResults]:
        return self._session.rescore(finalists, within(filter_, self._scope), fields)

    def get(
        self, ids: Mapping[int, list[str]], filter_: Filter | None, fields: FieldSelection
    ) -> dict[int, ShardResults]:
        return self._session.get(ids, within(filter_, self._scope), fields)

    def scan(
        self, limits: Mapping[int, int], after: str, filter_: Filter | None, fields: FieldSelection
    ) -> dict[int, ShardResults]:
        return self._session.scan(limits, after, within(filter_, self._scope), fields)

    def count(self, shards: Iterable[int], filter_: Filter | None) -> dict[int, int]:
        return self._session.count(shards, within(filter_, self._scope))
