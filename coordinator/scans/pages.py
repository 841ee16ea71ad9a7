"""Reads one page of a scan from the shards."""

import secrets
from collections import Counter
from typing import NamedTuple

import numpy as np

from coordinator.search.call import Call
from coordinator.search.fetch import Fetch
from coordinator.search.merge import Hits, Reply
from coordinator.search.root import RootSearcher
from coordinator.search.shards import nonempty
from latefleet.api.scans import PAGE_BYTES, Cursor, ScanSpec
from latefleet.api.shard_results import ShardResults
from latefleet.api.specs import NO_FIELDS

_DOCUMENT_BYTES = 24  # what a message adds to a document's fields


class StoredPage(NamedTuple):
    hits: Hits  # in the order of ids, with their contents
    cursor: Cursor
    done: bool


def read_page(root: RootSearcher, spec: ScanSpec, call: Call) -> StoredPage:
    """`root` must be of the cursor's generation."""
    view, session = root.view, root.shards.session(call)
    cursor = spec.cursor or Cursor(
        view.generation, view.key.checksum, secrets.randbits(64), spec.after
    )
    limits = dict.fromkeys(nonempty(root.shards), spec.page_size)
    # Any one shard may hold the whole page, so several are first asked only for ids.
    fields = spec.selection if len(limits) == 1 else NO_FIELDS
    hits = _first(session.scan(limits, cursor.after, spec.filter, fields), spec.page_size)
    if fields != spec.selection:
        limits = Counter(hits.shards.tolist())
        hits = _first(
            session.scan(limits, cursor.after, spec.filter, spec.selection), spec.page_size
        )
    fetch, done = Fetch(session, spec.selection, call), len(hits.ids) < spec.page_size
    sizes = fetch.measure(hits) + [len(id_.encode()) + _DOCUMENT_BYTES for id_ in hits.ids]
    if (fitting := max(1, int(sizes.cumsum().searchsorted(PAGE_BYTES)))) < len(hits.ids):
        hits, done = hits.take(np.arange(fitting)), False
    fetch.read_checked(hits)
    return StoredPage(hits, cursor._replace(after=hits.ids[-1]) if hits.ids else cursor, done)


def _first(results: dict[int, ShardResults], count: int) -> Hits:
    hits = Hits.of(Reply(shard, np.arange(1), own) for shard, own in results.items())
    if len(results) == 1:
        return hits
    order = sorted(range(len(hits.ids)), key=hits.ids.__getitem__)
    return hits.take(np.array(order[:count], np.int64))
