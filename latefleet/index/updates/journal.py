"""When each id was last written or deleted, which is how a rebuild finds the writes it missed."""

from collections.abc import Iterable

from latefleet.index.manifest import LogRecord
from latefleet.index.reader import Index
from latefleet.index.updates.entries import deleted_rows
from latefleet.index.wal import read_log, write_log


def written_after(index: Index, generation: int) -> dict[str, int]:
    records = (*index.manifest.journal, *index.manifest.changes)
    found = _entries(index, (each for each in records if each.generation > generation))
    return {id_: written for id_, written in found.items() if written > generation}


def journal_with_changes(index: Index) -> tuple[LogRecord, ...]:
    """The journal that is to follow when the index's changes leave its manifest."""
    kept, joined = list(index.manifest.journal), list(index.manifest.changes)
    if not joined:
        return tuple(kept)
    while kept and kept[-1].rows <= 2 * sum(each.rows for each in joined):
        joined.insert(0, kept.pop())
    rows = deleted_rows(_entries(index, joined), index.codebook)
    return (*kept, write_log(index.store, rows, index.generation))


def _entries(index: Index, records: Iterable[LogRecord]) -> dict[str, int]:
    entries: dict[str, int] = {}
    for record in records:
        rows = read_log(index.store, record, index.codebook)
        for id_, generation in zip(rows.ids, rows["generations"].tolist(), strict=True):
            entries[id_] = max(generation, entries.get(id_, 0))
    return entries
