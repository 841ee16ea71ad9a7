"""The journal records when each id was last written, so a swap can find the writes to replay."""

from collections.abc import Iterable

from latefleet.index.manifest import ChangesFile
from latefleet.index.reader import Index
from latefleet.index.updates.ingest import deleted_rows
from latefleet.index.wal import read_wal, write_wal


def written_after(index: Index, generation: int) -> dict[str, int]:
    records = (*index.manifest.journal, *index.manifest.changes)
    found = _last_writes(index, (each for each in records if each.generation > generation))
    return {id_: written for id_, written in found.items() if written > generation}


def journal_with_changes(index: Index) -> tuple[ChangesFile, ...]:
    """The journal with the write-ahead log's ids added, for when that log is flushed."""
    kept, joined = list(index.manifest.journal), list(index.manifest.changes)
    if not joined:
        return tuple(kept)
    while kept and kept[-1].rows <= 2 * sum(each.rows for each in joined):
        joined.insert(0, kept.pop())
    rows = deleted_rows(_last_writes(index, joined), index.codebook)
    return (*kept, write_wal(index.store, rows, index.generation))


def _last_writes(index: Index, records: Iterable[ChangesFile]) -> dict[str, int]:
    last: dict[str, int] = {}
    for record in records:
        rows = read_wal(index.store, record, index.codebook)
        for id_, generation in zip(rows.ids, rows["generations"].tolist(), strict=True):
            last[id_] = max(generation, last.get(id_, 0))
    return last
