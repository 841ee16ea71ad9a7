"""An index of documents with several passages each, made without a model."""

from functools import cache
from itertools import count

import numpy as np

from latefleet.api.results import Document
from latefleet.index import building
from latefleet.index.leases import staging_folder
from latefleet.index.partition import split
from latefleet.index.reader import Index
from latefleet.index.rows import Rows
from latefleet.index.segment import NO_PASSAGES, pack_documents
from latefleet.index.segment_writer import DocumentBatch, SegmentCutter, SegmentWriter
from latefleet.storage.locations import open_store
from shard_worker.shard import Shard
from tests.support.shards import codebook_for, tokens

DIM, PASSAGE_VECTORS = 48, 9


class Library:
    """Document `dN` has `counts[N]` passages, which are all the same if `alike`."""

    def __init__(self, folder, counts, alike=False):
        self.codebook, self.stored, self.texts = codebook_for(DIM, 2), {}, {}
        self._seeds, self._alike = count(), alike
        rows, store = (
            self.rows({f"d{n}": each for n, each in enumerate(counts)}),
            open_store(folder),
        )
        with staging_folder(store, building.check_target(store, False)) as staging:
            writer = SegmentWriter(store, staging, self.codebook, is_build=True)
            batch = DocumentBatch.of(rows, 0, rows.count)
            segments = list(writer.write_segments([batch], False, SegmentCutter(41)))
            settings, group = building.IndexSettings(2, 0), writer.write_codebook()
            building.commit_build(store, None, settings, DIM, group, segments, False)
        self.index, self.shard = Index.open(folder), cache(self._shard)

    def _shard(self, number=0, shards=1, device="cpu"):
        return Shard(self.index, split(self.index, shards)[number], device)

    def rows(self, counts, deleted=()):
        """A write of documents with so many passages each. `stored` and `texts` follow it."""
        documents, vectors, tables = [], [], []
        for n, (id_, passages) in enumerate(counts.items()):
            own = tokens(passages * PASSAGE_VECTORS, DIM, next(self._seeds))
            own = np.tile(own[:PASSAGE_VECTORS], (passages, 1)) if self._alike else own
            table = np.array([[PASSAGE_VECTORS, 6 * at, 6 * at + 5] for at in range(passages)])
            table = table.astype(np.int32) if passages > 1 else NO_PASSAGES
            self.texts[id_] = " ".join(f"é{at:04}" for at in range(passages))
            self.stored[id_] = self.codebook.compress(own), table
            documents.append(Document(id_, self.texts[id_], {"n": n}))
            vectors.append(own)
            tables.append(table)
        for id_ in deleted:
            del self.stored[id_]
        arrays = pack_documents(
            [*documents, *map(Document, deleted)],
            [*map(len, vectors), *[0] * len(deleted)],
            [*tables, *[NO_PASSAGES] * len(deleted)],
        )
        arrays["deleted"] = np.array([0] * len(documents) + [1] * len(deleted), np.uint8)
        return Rows(
            arrays | self.codebook.compress(np.concatenate(vectors))._asdict(), self.codebook
        )
