"""Works out the rows that an upsert, an update or a delete adds to a given generation.

A `scope` is a filter. A write neither touches a document outside it, nor puts one there.
"""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from latefleet.api.errors import InvalidArgument, PermissionDenied, Unavailable
from latefleet.api.filters import Filter
from latefleet.api.results import Document
from latefleet.api.writes import MAX_WRITE_BYTES
from latefleet.encoder.cache import LoadEncoder
from latefleet.index.lookup import StoredDocument, locate, matching, rows_holding
from latefleet.index.manifest import Manifest
from latefleet.index.metadata.matching import MetadataIndex
from latefleet.index.reader import Index
from latefleet.index.rows import Rows, Run
from latefleet.index.segment import VECTOR_COLUMNS, Strings, pack_strings, stored_fields
from latefleet.index.updates import ingest
from latefleet.index.updates.policy import has_all_raw, may_replay

_CONTENT = ("text_offsets", "metadata_offsets")


@dataclass(frozen=True)
class Change:
    """What a write does to `index`."""

    index: Index
    rows: Rows
    found: Mapping[str, StoredDocument]  # the documents that it replaces, deletes or leaves as is
    asked: Collection[str]  # the ids that it looked for
    filter: Filter | None = None  # what else it looked for
    unchanged: Sequence[str] = ()  # those of `found` that it leaves as they are
    warnings: Sequence[str] = ()
    compressed: Rows | None = None  # those of `rows` whose vectors are new

    @cached_property
    def growth(self) -> tuple[int, int]:
        """The documents and the vectors that the index gains."""
        replaced = [self.found[id_].vectors for id_ in self.found.keys() - set(self.unchanged)]
        added = self.rows.count - int(self.rows["deleted"].sum())
        return added - len(replaced), len(self.rows["codes"]) - sum(replaced)

    def holds_for(self, head: Index) -> bool:
        """Whether nothing that this was worked out from has changed by that later generation."""
        own = self.index
        if head.history is not own.history or head.manifest.base != own.manifest.base:
            return False
        return head.generation >= own.generation and not any(
            any(map(self.asked.__contains__, rows.ids))
            or (self.filter is not None and _passes(self.filter, rows.arrays).any())
            for rows in head.changes_after(own.generation)
        )


class Upsert:
    """Encodes only the texts that the index lacks, and each once, however often it plans."""

    def __init__(
        self, documents: Sequence[Document], load: LoadEncoder, scope: Filter | None
    ) -> None:
        """`documents` are checked, and have distinct ids."""
        self._load, self._scope = load, scope
        self._documents = {each.id: each for each in documents}
        self._fields = {each.id: stored_fields(each) for each in documents}
        self._encoded_for: Manifest | None = None
        self._encoded: dict[str, ingest.PendingDocument] = {}
        _check_within(scope, {id_: metadata for id_, (*_, metadata) in self._fields.items()})

    def __call__(self, head: Index) -> Change:
        documents, places = self._documents, locate(head, list(self._documents))
        # Before anything is compared, or the answer could tell of another's document.
        if taken := places.keys() - _within(self._scope, head, places).keys():
            raise PermissionDenied(f"the id {min(taken)!r} is in use outside this token's scope")
        same = self._with_same_text(head, places)
        rows = self._compressed(head, [id_ for id_ in documents if id_ not in same])
        patched = {id_: self._fields[id_][2] for id_, is_same in same.items() if not is_same}
        unchanged = [id_ for id_, is_same in same.items() if is_same]
        is_stored = self._are_stored(head, rows, places)
        unchanged += [id_ for id_, stored in zip(rows.ids, is_stored, strict=True) if stored]
        new = rows.take(~is_stored)
        rows = Rows.join([new.run(), *with_metadata(head, places, patched)], head.codebook)
        return Change(head, rows, places, documents, None, unchanged, self._warnings(), new)

    def _with_same_text(self, head: Index, places: Mapping[str, StoredDocument]) -> dict[str, bool]:
        """The ids whose stored vectors can stay, and whether their metadata is the same too."""
        texts = {id_: at for id_, at in places.items() if self._documents[id_].vectors is None}
        same = {}
        for id_, (rows, at) in rows_holding(head, texts, _CONTENT).items():
            _, text, metadata = self._fields[id_]
            if _stored(rows, "text", at) != text:
                continue
            if not rows["given"][at]:
                same[id_] = _stored(rows, "metadata", at) == metadata
            elif places[id_].vectors:  # it was probably fetched, edited and sent back
                raise InvalidArgument(
                    f"document {id_!r} was stored with vectors of its own, which this upsert would "
                    "lose. Send them too, from `get` with vectors, or use `update` for its "
                    "metadata. To have its text encoded, delete it first"
                )
        return same

    def _compressed(self, head: Index, ids: list[str]) -> Rows:
        manifest, documents = head.manifest, self._documents
        last, self._encoded_for = self._encoded_for or manifest, manifest
        if manifest.model != last.model and any(each.given for each in self._encoded.values()):
            raise Unavailable("the index changed its model during the write, which was not made")
        if (manifest.model, manifest.build) != (last.model, last.build):
            self._encoded = {}
        new = [ingest.from_request(documents[i], manifest) for i in ids if i not in self._encoded]
        for pending in ingest.with_vectors(new, manifest, self._load):
            self._encoded[pending.document.id] = pending
        batch = [self._encoded[id_] for id_ in ids]
        return ingest.make_rows(batch, head.codebook, has_all_raw(manifest))

    def _are_stored(
        self, head: Index, rows: Rows, places: Mapping[str, StoredDocument]
    ) -> np.ndarray:
        """Which rows of given vectors the index has already."""
        given = {id_: at for at, id_ in enumerate(rows.ids) if rows["given"][at] and id_ in places}
        held = rows_holding(head, {id_: places[id_] for id_ in given}, _CONTENT)
        alike = {
            id_: places[id_]
            for id_, (old, at) in held.items()
            if old["given"][at]
            and (_stored(old, "text", at), _stored(old, "metadata", at)) == self._fields[id_][1:]
        }
        needs_raw = bool(alike) and may_replay(head.store, head.manifest)
        is_stored = np.zeros(rows.count, bool)
        for id_, (old, at) in rows_holding(head, alike).items():
            before, after = old.run(at, at + 1), rows.run(given[id_], given[id_] + 1)
            columns = ("raw",) if needs_raw or len(before["raw"]) else VECTOR_COLUMNS
            is_stored[given[id_]] = all(np.array_equal(before[c], after[c]) for c in columns)
        return is_stored

    def _warnings(self) -> list[str]:
        encoded = [each for each in self._encoded.values() if not each.given]
        empty = [e.document.id for e in encoded if e.encoded and not len(e.encoded.vectors)]
        if not empty:
            return []
        return [
            f"{len(empty):,} of {len(self._documents):,} documents, such as {empty[0]!r}, got no "
            "vectors and will match no query: their text is empty, or the index's model cannot "
            "read it"
        ]


def update(patches: Sequence[Document], scope: Filter | None, head: Index) -> Change:
    """Each document's metadata is a JSON merge patch. The stored vectors are copied as they are."""
    by_id = {each.id: each.metadata for each in patches}
    places, patched = _within(scope, head, locate(head, list(by_id))), {}
    for id_, (rows, at) in rows_holding(head, places, ("metadata_offsets",)).items():
        before = _stored(rows, "metadata", at)
        merged = merge_patch(json.loads(before or b"{}"), by_id[id_])
        if (after := stored_fields(Document(id_, "", merged))[2]) != before:
            patched[id_] = after
    _check_within(scope, patched)
    runs = with_metadata(head, places, patched)
    if sum(array.nbytes for run in runs for array in run.values()) > 2 * MAX_WRITE_BYTES:
        raise InvalidArgument(
            f"the batch's documents take over {MAX_WRITE_BYTES // 2**19} MiB as stored; split it"
        )
    warnings = []
    if unknown := [id_ for id_ in by_id if id_ not in places]:
        warnings = [
            f"{len(unknown):,} of {len(by_id):,} ids, such as {unknown[0]!r}, were not found"
        ]
    unchanged = [id_ for id_ in places if id_ not in patched]
    return Change(head, Rows.join(runs, head.codebook), places, by_id, None, unchanged, warnings)


def delete(ids: Sequence[str], scope: Filter | None, head: Index) -> Change:
    """With no scope, an unknown id is recorded too, since a rebuild under way may hold it."""
    places = _within(scope, head, locate(head, ids))
    rows = ingest.id_rows(dict.fromkeys(places if scope else ids, 0), head.codebook)
    return Change(head, rows, places, set(ids))


def delete_matching(filter_: Filter, head: Index) -> Change:
    places = matching(head, filter_)
    rows = ingest.id_rows(dict.fromkeys(places, 0), head.codebook)
    return Change(head, rows, places, places, filter_)


def merge_patch(target: Any, patch: Any) -> Any:
    """As RFC 7396 has it: objects are merged, null removes a key, and anything else replaces."""
    if not isinstance(patch, dict):
        return patch
    merged = dict(target) if isinstance(target, dict) else {}
    for key, value in patch.items():
        if value is None:
            merged.pop(key, None)
        else:
            merged[key] = merge_patch(merged.get(key), value)
    return merged


def with_metadata(
    index: Index, places: Mapping[str, StoredDocument], metadata: Mapping[str, bytes]
) -> list[Run]:
    """The stored row of each id of `metadata`, as a new write that has that JSON."""
    runs = []
    for id_, (rows, at) in rows_holding(index, {id_: places[id_] for id_ in metadata}).items():
        runs.append(rows.run(at, at + 1) | _column([metadata[id_]]))
        runs[-1]["generations"] = np.zeros(1, np.int64)
    return runs


def _within(
    scope: Filter | None, index: Index, places: dict[str, StoredDocument]
) -> dict[str, StoredDocument]:
    if scope is None or not places:
        return places
    held = rows_holding(index, places, ("metadata_offsets",))
    passes = _passes(scope, _column(_stored(rows, "metadata", at) for rows, at in held.values()))
    return {id_: places[id_] for id_, passed in zip(held, passes, strict=True) if passed}


def _check_within(scope: Filter | None, metadata: Mapping[str, bytes]) -> None:
    if scope and metadata and not (passes := _passes(scope, _column(metadata.values()))).all():
        raise PermissionDenied(
            f"the metadata of document {list(metadata)[passes.argmin()]!r} would put it outside "
            f"this token's scope, {scope.json:.200}"
        )


def _passes(filter_: Filter, columns: Mapping[str, np.ndarray]) -> np.ndarray:
    mask = np.zeros(len(columns["metadata_offsets"]) - 1, bool)
    mask[MetadataIndex(columns).positions(filter_, 0, len(mask))] = True
    return mask


def _column(metadata: Iterable[bytes]) -> Run:
    return dict(zip(("metadata", "metadata_offsets"), pack_strings(list(metadata)), strict=True))


def _stored(rows: Rows, column: str, position: int) -> bytes:
    return bytes(Strings(rows, column).stored(position))
