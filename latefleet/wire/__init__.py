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
    decode_upsert,
    decode_vectors,
    encode_documents,
    encode_upsert,
    fill_vectors,
)
from latefleet.wire.requests import (
    decode_candidates,
    decode_query,
    decode_selection,
    decode_spec,
    encode_batch,
    encode_rerank,
    encode_search,
    fill_selection,
)
from latefleet.wire.responses import (
    decode_result,
    decode_shard_results,
    decode_verdict,
    encode_result,
    encode_shard_results,
    encode_verdict,
)
