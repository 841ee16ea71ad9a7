"""Projects an index's disk, memory and build time from its document and token counts."""

import re
from dataclasses import dataclass
from math import ceil

from cluster import measured
from latefleet.api.errors import InvalidArgument
from shard_worker.plan import MOST_OUTLIERS

_ID_BYTES = 8
_WHOLE_TOKENS, _PASSAGE_TOKENS = 512, 256  # a longer document is cut into passages
_UNITS = ("", "k", "m", "g", "t")
_SIZE = re.compile(r"(\d{1,18}(?:\.\d+)?) *(?:([kmgt])(i?)b?|b)", re.IGNORECASE | re.ASCII)


@dataclass(frozen=True, slots=True)
class IndexSize:
    documents: int
    vectors: int
    centroids: int
    bytes: int  # on disk
    text_bytes: int  # the part of `bytes` that is text
    codebook_bytes: int  # which every shard holds
    searched_bytes: int  # the mapped files that the shards divide
    residual_bytes: int  # of one vector

    def replica_bytes(self, shards: int = 1, from_disk: bool = False) -> int:
        """The memory that a replica of one of that many shards needs on a CPU."""
        private = private_bytes(ceil(self.documents / shards), ceil(self.vectors / shards))
        mapped = 0 if from_disk else ceil(self.searched_bytes / shards)
        return private + self.codebook_bytes + mapped


def private_bytes(documents: int, vectors: int) -> int:
    """The memory that a replica needs in addition to its mapped files."""
    return (
        measured.RUNTIME_BYTES
        + measured.PRIVATE_BYTES_PER_DOCUMENT * documents
        + measured.PRIVATE_BYTES_PER_VECTOR * vectors
        + measured.BYTES_PER_OUTLIER * min(vectors // 8, MOST_OUTLIERS)
    )


def build_core_seconds(vectors: int, encodes: bool) -> float:
    rate = measured.ENCODED_PER_CORE_SECOND if encodes else measured.COMPRESSED_PER_CORE_SECOND
    return vectors / rate


def index_size(documents: int, tokens: float, nbits: int, dim: int, text_bytes: int) -> IndexSize:
    """`tokens` and `text_bytes` are averages for one document."""
    from latefleet.codec.sampling import centroid_count, group_count
    from latefleet.index.building import keeps_raw
    from latefleet.index.segment import MAX_SEGMENT_DOCUMENTS, MAX_SEGMENT_VECTORS

    vectors = ceil(documents * tokens)
    centroids = centroid_count(vectors)
    segments = ceil(max(vectors / MAX_SEGMENT_VECTORS, documents / MAX_SEGMENT_DOCUMENTS))
    codebook = dim * (centroids + group_count(centroids) + 4 * dim)
    residual = ceil(dim * nbits / 8)
    stored = vectors * ((2 if centroids <= 2**16 else 4) + 2 + residual)
    row = tokens if tokens <= _WHOLE_TOKENS else _PASSAGE_TOKENS
    entry = 2 if vectors / row / segments <= 2**16 else 4
    lists = entry * vectors * _distinct_cells(row) + 4 * centroids * segments
    mapped = ceil(stored + lists + documents * (16 + _ID_BYTES))
    text = documents * (text_bytes + 8) if text_bytes else 0
    total = codebook + mapped + text + (2 * dim * vectors if keeps_raw(vectors) else 0)
    return IndexSize(documents, vectors, centroids, total, text, codebook, mapped, residual)


def parse_size(text: str) -> int:
    """Converts a size such as 500MB, 16GiB or 16Gi to bytes. It must have a unit."""
    if not (match := _SIZE.fullmatch(text.strip())):
        raise InvalidArgument(f"{text!r} is not a size; write one such as 16GB or 16GiB")
    power = _UNITS.index((match[2] or "").lower())
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def _distinct_cells(tokens: float) -> float:
    """A row's distinct cells divided by its vectors. Long texts repeat more words."""
    return min(1.0, max(0.3, 0.5 * (250 / tokens) ** 0.2))
