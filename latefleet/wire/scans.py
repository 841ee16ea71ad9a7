"""Converts a scan's requests and pages."""

from latefleet.api.scans import KEEP_SECONDS, PAGE_DOCUMENTS, Cursor, Page, ScanSpec, scan_spec
from latefleet.v1 import retrieval_pb2
from latefleet.wire.documents import decode_documents
from latefleet.wire.requests import decode_filter, refuse_unknown


def encode_scan(spec: ScanSpec) -> retrieval_pb2.ScanRequest:
    selection = spec.selection
    return retrieval_pb2.ScanRequest(
        filter_json=spec.filter.json if spec.filter else "",
        fields=None if selection.fields is None else retrieval_pb2.Strings(values=selection.fields),
        vectors=selection.vectors and not selection.only_given,
        given_vectors=selection.only_given,
        cursor=str(spec.cursor or ""),
        after=spec.after,
        limit=spec.page_size,
        keep_seconds=spec.keep_seconds,
        min_generation=spec.min_generation,
    )


def decode_scan(request: retrieval_pb2.ScanRequest) -> ScanSpec:
    refuse_unknown(request)
    return scan_spec(
        decode_filter(request),
        request.fields.values if request.HasField("fields") else None,
        request.vectors or ("given" if request.given_vectors else False),
        request.cursor,
        request.after,
        request.limit if request.HasField("limit") else PAGE_DOCUMENTS,
        request.keep_seconds if request.HasField("keep_seconds") else KEEP_SECONDS,
        request.min_generation,
    )


def decode_page(response: retrieval_pb2.ScanResponse) -> Page:
    documents = list(filter(None, decode_documents(response.documents)))
    return Page(documents, Cursor.parse(response.cursor), response.done)
