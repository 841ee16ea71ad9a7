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
    decode_spec,
    encode_batch,
    encode_rerank,
    encode_search,
)
from latefleet.wire.responses import (
    decode_result,
    decode_verdict,
    encode_verdict,
)
from latefleet.wire.shards import (
    decode_matrices,
    decode_selection,
    decode_shard_results,
    encode_shard_results,
    fill_matrices,
    fill_selection,
)
