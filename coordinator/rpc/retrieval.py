"""The public gRPC service that reads. It decodes a request and passes it to a RootSearcher."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import cast

import grpc

from coordinator.diagnostics.audit import Auditor
from coordinator.diagnostics.why import why
from coordinator.routing.remote import RemoteShards
from coordinator.routing.router import Router
from coordinator.rpc import cost
from coordinator.rpc.request_scope import Request, RequestScopes
from coordinator.rpc.responses import fill_response, page_response
from coordinator.scans.generations import OpenScans
from coordinator.scans.pages import read_page
from coordinator.search.answer import Answer
from coordinator.search.call import Call
from coordinator.search.encoding import sum_of_squares
from coordinator.search.fetch import AnswerBudget
from coordinator.search.root import RootSearcher
from coordinator.updates.follower import Follower
from latefleet import wire
from latefleet.api.errors import InvalidArgument
from latefleet.api.requests import (
    MAX_BATCH_QUERIES,
    CheckedQuery,
    check_ids,
    check_queries,
    check_query,
    check_query_maxlen,
)
from latefleet.api.scans import Cursor
from latefleet.api.settings import MAX_K
from latefleet.api.specs import SearchSpec, check_explained
from latefleet.v1 import (
    retrieval_pb2,
    retrieval_pb2_grpc,
)


class RetrievalService(retrieval_pb2_grpc.RetrievalServicer):
    def __init__(
        self,
        router: Router,
        follower: Follower,
        scans: OpenScans,
        requests: RequestScopes,
        auditor: Auditor | None,
    ) -> None:
        self._requests, self._scans = requests, scans
        self._router, self._follower, self._auditor = router, follower, auditor

    def Search(
        self, request: retrieval_pb2.SearchRequest, context: grpc.ServicerContext
    ) -> retrieval_pb2.SearchResponse:
        with self._requests.scope("Search", context) as scope:
            call = scope.call
            query = check_query(wire.decode_query(request), sum_of_squares)
            spec = wire.decode_spec(request)
            cost.classify(call, cost.of_search(query, spec))
            with self._root(spec.min_generation, call) as root:
                scope.answers += self._search(root, [query], spec, call)
        return _response(scope)

    def SearchBatch(
        self, batch: retrieval_pb2.SearchBatchRequest, context: grpc.ServicerContext
    ) -> retrieval_pb2.SearchBatchResponse:
        with self._requests.scope("SearchBatch", context) as scope:
            call = scope.call
            specs = _checked_specs(batch)
            queries = check_queries(map(wire.decode_query, batch.requests), sum_of_squares)
            cost.classify(call, sum(map(cost.of_search, queries, specs)))
            budget = AnswerBudget(batch.allow_fewer)
            least = max((spec.min_generation for spec in specs), default=0)
            with self._root(least, call) as root:
                for _, members in groupby(specs, _grouping_key):
                    alike = list(members)
                    stop = len(scope.answers) + len(alike)
                    some = queries[len(scope.answers) : stop]
                    scope.answers += self._search(root, some, alike[0], call, budget)
                    if len(scope.answers) < stop:
                        break
        response = retrieval_pb2.SearchBatchResponse()
        for answer in scope.answers:
            fill_response(response.responses.add(), answer, scope.id)
        return response

    def Rerank(
        self, request: retrieval_pb2.RerankRequest, context: grpc.ServicerContext
    ) -> retrieval_pb2.SearchResponse:
        with self._requests.scope("Rerank", context) as scope:
            call = scope.call
            query, spec = check_query(wire.decode_query(request)), wire.decode_spec(request)
            given = wire.decode_candidates(request)
            cost.classify(call, cost.of_rerank(query, given, spec))
            with self._root(spec.min_generation, call) as root:
                scope.answers.append(root.rerank(query, given, spec, call))
        return _response(scope)

    def Get(
        self, request: retrieval_pb2.GetRequest, context: grpc.ServicerContext
    ) -> retrieval_pb2.GetResponse:
        with self._requests.scope("Get", context) as scope:
            call = scope.call
            ids = check_ids(request.ids, request.vectors)
            cost.classify(call, cost.of_get(len(ids), request.vectors))
            with self._root(request.min_generation, call) as root:
                documents = root.get(ids, request.vectors, call)
        return retrieval_pb2.GetResponse(documents=wire.encode_documents(request.ids, documents))

    def Count(
        self, request: retrieval_pb2.CountRequest, context: grpc.ServicerContext
    ) -> retrieval_pb2.CountResponse:
        with self._requests.scope("Count", context) as scope:
            call = scope.call
            wire.refuse_unknown(request)
            filter_ = wire.decode_filter(request)
            cost.classify(call, cost.of_filter(filter_))
            with self._root(request.min_generation, call) as root:
                count = root.count(filter_, call)
        return retrieval_pb2.CountResponse(count=count, generation=root.view.generation)

    def Scan(
        self, request: retrieval_pb2.ScanRequest, context: grpc.ServicerContext
    ) -> retrieval_pb2.ScanResponse:
        with self._requests.scope("Scan", context) as scope:
            call, spec = scope.call, wire.decode_scan(request)
            work = cost.of_get(spec.page_size, spec.selection.vectors) + cost.of_filter(spec.filter)
            cost.classify(call, work)
            with self._root(spec.least_generation, call, spec.cursor) as root:
                page = read_page(root, spec, call)
            self._scans.keep(root.view, page.cursor, 0 if page.done else spec.keep_seconds)
        return page_response(page, spec.selection)

    def Encode(
        self, request: retrieval_pb2.EncodeRequest, context: grpc.ServicerContext
    ) -> retrieval_pb2.EncodeResponse:
        response = retrieval_pb2.EncodeResponse()
        with self._requests.scope("Encode", context) as scope:
            call = scope.call
            _check_batch(len(request.queries))
            maxlen = request.query_maxlen if request.HasField("query_maxlen") else None
            check_query_maxlen(maxlen)
            queries = check_queries(request.queries)
            cost.classify(call, cost.of_encoding(request.queries))
            for vectors in self._router.view.encoding.encode(queries, maxlen, call):
                wire.fill_vectors(response.vectors.add(), vectors)
        return response

    def Why(
        self, request: retrieval_pb2.WhyRequest, context: grpc.ServicerContext
    ) -> retrieval_pb2.Verdict:
        with self._requests.scope("Why", context) as scope:
            call = scope.call
            query = check_query(wire.decode_query(request.search))
            spec = wire.decode_spec(request.search)
            call.mark_heavy()
            with self._root(spec.min_generation, call) as root:
                verdict = why(root, query, request.id, spec, call)
        return wire.encode_verdict(verdict)

    def count(self, call: Call) -> int:
        """The documents that the caller may see."""
        with self._root(0, call) as root:
            return root.count(None, call)

    def _search(
        self,
        root: RootSearcher,
        queries: list[CheckedQuery],
        spec: SearchSpec,
        call: Call,
        budget: AnswerBudget | None = None,
    ) -> list[Answer]:
        results = root.search(queries, spec, call, budget)
        if self._auditor:
            self._auditor.offer(queries, spec, call.scope)
        return results

    @contextmanager
    def _root(self, least: int, call: Call, cursor: Cursor | None = None) -> Iterator[RootSearcher]:
        """Every read reaches the shards through here, and so only within its token's scope."""
        self._follower.reach(least, call)
        with self._router.root(call) as root:
            if cursor and (view := self._scans.view_at(root.view, cursor)) is not root.view:
                root = RootSearcher(view, cast(RemoteShards, root.shards).showing(view))
            yield root.within(call.scope)


def _response(scope: Request) -> retrieval_pb2.SearchResponse:
    fill_response(response := retrieval_pb2.SearchResponse(), scope.answers[0], scope.id)
    return response


def _grouping_key(spec: SearchSpec) -> tuple:
    """A filter goes by its JSON, since true and 1 are equal to Python."""
    return spec, spec.scope.filter and spec.scope.filter.json


def _check_batch(queries: int) -> None:
    if queries > MAX_BATCH_QUERIES:
        raise InvalidArgument(
            f"the batch has {queries:,} queries; send at most {MAX_BATCH_QUERIES}"
        )


def _checked_specs(batch: retrieval_pb2.SearchBatchRequest) -> list[SearchSpec]:
    _check_batch(len(batch.requests))
    specs = [wire.decode_spec(request) for request in batch.requests]
    if (hits := sum(spec.depth for spec in specs)) > MAX_K:
        raise InvalidArgument(f"the batch asks for {hits:,} hits; split it into {MAX_K:,} or fewer")
    check_explained(sum(spec.settings.k for spec in specs if spec.explain))
    return specs
