"""The memory that Ray sets aside for a replica, on its node and on its GPU."""

from cluster.capacity import gpu_bytes
from cluster.sizing import index_size, private_bytes
from latefleet.index.manifest import SegmentRecord
from latefleet.index.reader import Index

# Five ordinary fields gave an index of 1.3 times their bytes, and one distinct number 3.2 times.
_INDEX_BYTES_PER_METADATA_BYTE = 3
_MOST_INDEX_BYTES_PER_DOCUMENT = 512  # since long text is listed by its digest


def replica_memory(index: Index, documents: int, vectors: int, maps_files: bool) -> int:
    """For a shard of that size. With `maps_files`, it has room for the files that it searches."""
    manifest = index.manifest
    whole, divided = private_bytes(documents, vectors), sum(map(_unstored, manifest.segments))
    if maps_files:
        codebook = sum(file.size for file in manifest.codebook.files.values())
        whole += codebook
        divided += index.bytes - manifest.text_size() - codebook
    return whole + divided * vectors // max(1, index.vectors, vectors)


def replica_gpu_bytes(index: Index, shards: int) -> int:
    documents = max(1, index.documents)
    tokens = max(1, index.vectors / documents)
    return gpu_bytes(index_size(documents, tokens, index.nbits, index.dim, 0), shards)


def _unstored(segment: SegmentRecord) -> int:
    """The first filter makes a metadata index in memory if none is stored, as in format 1."""
    arrays = segment.group.arrays
    if "metadata" not in arrays or "metadata_terms" in arrays:
        return 0
    expected = _INDEX_BYTES_PER_METADATA_BYTE * arrays["metadata"].shape[0]
    return min(expected, _MOST_INDEX_BYTES_PER_DOCUMENT * segment.documents)
