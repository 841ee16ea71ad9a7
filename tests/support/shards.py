"""Small seeded shards, in memory, with clusters as token vectors have."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from latefleet.api.results import Document
from latefleet.api.traces import trace_of
from latefleet.codec.clustering import train_codebook
from latefleet.codec.codebook import Codebook, Compressed
from latefleet.index.derived.postings import RowRange, invert
from latefleet.index.segment import Segment, pack_documents
from shard_worker import reference
from shard_worker.documents.document_map import DocumentMap, SegmentSlice


def trace(found):
    """The trace of a batch of one query."""
    [row] = found.traces.tolist()
    return trace_of(row)


def unit(vectors):
    return (vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)).astype(np.float32)


def tokens(count, dim, seed, noise=0.5):
    words = unit(np.random.default_rng(dim).standard_normal((300, dim)))
    random = np.random.default_rng(seed)
    chosen = words[random.integers(len(words), size=count)]
    return unit(chosen + noise * random.standard_normal((count, dim)) / dim**0.5 + 1e-6)


@cache
def codebook_for(dim, nbits):
    return train_codebook(tokens(4000, dim, 0), 4000, nbits, 0, 1)


@dataclass
class Corpus:
    codebook: Codebook
    ids: list[str]
    offsets: np.ndarray
    stored: Compressed

    def document_map(self, cuts=(), start=0, stop=None):
        """Documents start to stop, out of segments that are cut at `cuts`."""
        stop = len(self.ids) if stop is None else stop
        slices = []
        for first, last in zip([0, *cuts], [*cuts, len(self.ids)], strict=True):
            low, high = max(first, start), min(last, stop)
            if low < high:
                slices.append(SegmentSlice(self._segment(first, last), low - first, high - first))
        return DocumentMap.of(self.codebook, slices)

    def scores(self, query):
        found = reference.rescore(self.codebook, query, self.stored, self.offsets)
        return dict(zip(self.ids, found.tolist(), strict=True))

    def _segment(self, first, last):
        offsets = self.offsets[first : last + 1]
        arrays = pack_documents([Document(id_) for id_ in self.ids[first:last]], np.diff(offsets))
        for name, array in self.stored._asdict().items():
            arrays[name] = array[offsets[0] : offsets[-1]].copy()
        if first % 2 == 0:  # the others are like small segments, which store no lists
            whole = RowRange(arrays["codes"], arrays["offsets"], 0)
            lists = invert([whole], self.codebook.ncentroids)
            arrays["cell_offsets"], arrays["cell_documents"] = lists
        return Segment("segment", arrays)


def corpus(lengths, dim=128, nbits=2, seed=1, vectors=None, codebook=None):
    codebook = codebook or codebook_for(dim, nbits)
    offsets = np.cumsum([0, *lengths])
    vectors = tokens(offsets[-1], dim, seed) if vectors is None else vectors
    ids = [f"d{n}" for n in np.random.default_rng(seed).permutation(len(lengths))]
    return Corpus(codebook, ids, offsets, codebook.compress(vectors))
