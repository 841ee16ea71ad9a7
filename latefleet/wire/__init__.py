"""Converts between the package's types and protobuf messages."""

# ruff: noqa: F401

from latefleet.wire.admin import (
    decode_flat,
    decode_status,
    encode_scale,
    encode_status,
    given_fields,
)
from latefleet.wire.documents import (
    decode_documents,
    decode_vectors,
    decode_written,
    encode_documents,
    encode_update,
    encode_upsert,
    fill_vectors,
)
from latefleet.wire.requests import (
    decode_candidates,
    decode_filter,
    decode_query,
    decode_spec,
    encode_batch,
    encode_rerank,
    encode_search,
    refuse_unknown,
)
from latefleet.wire.responses import (
    decode_result,
    decode_verdict,
    encode_verdict,
)
from latefleet.wire.scans import decode_page, decode_scan, encode_scan
from latefleet.wire.shards import (
    decode_matrices,
    decode_selection,
    decode_shard_results,
    encode_shard_results,
    fill_matrices,
    fill_selection,
)
