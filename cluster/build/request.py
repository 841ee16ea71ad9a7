"""Turns what a user asks for into a corpus, a pinned model and settings, or refuses it."""

from dataclasses import dataclass, replace
from pathlib import Path

from cluster.build.model import PinnedModel, newest_manifest, pin_model, resolve_model
from cluster.build.resume.record import BuildRecord
from cluster.build.scan.corpus import Corpus, Source
from cluster.build.scan.reading import ReadOptions
from cluster.build.sources.stored import StoredDocuments, index_named
from cluster.build.sources.stream import Stream
from latefleet.api.errors import InvalidArgument
from latefleet.corpus.documents import Columns
from latefleet.encoder.spec import DEFAULT_MODEL, EncoderSpec
from latefleet.index.building import IndexSettings, check_replacement, check_target
from latefleet.index.history import find_generation
from latefleet.index.manifest import Manifest, read_manifest
from latefleet.storage.store import Store


@dataclass(frozen=True, slots=True)
class Replacement:
    """What the user allows to happen to an index that is already there."""

    overwrite: bool = False
    since: int | None = None
    discard_writes: bool = False

    def check(self, store: Store, newest: int) -> None:
        """Refuses a rebuild that would lose writes without the user's consent.

        An unfinished rebuild keeps the writes made since it began, and remembers its --since.
        """
        if self.since is None and (earlier := BuildRecord.find(store)) and earlier.since:
            if earlier.since_was_given:
                return
            newest = min(earlier.since, newest)
        check_replacement(store, newest if self.overwrite else 0, self.since, self.discard_writes)


@dataclass(frozen=True, slots=True)
class Request:
    began: int  # the newest generation when the command started, or 0
    corpus: Corpus
    model: PinnedModel
    settings: IndexSettings
    is_in_place: bool  # whether the corpus is the index itself

    @property
    def stored(self) -> StoredDocuments | None:
        return self.corpus.stream if isinstance(self.corpus.stream, StoredDocuments) else None

    @property
    def read_options(self) -> ReadOptions:
        pool = 1 if self.stored else self.settings.pool  # an index's vectors are pooled already
        return ReadOptions(self.corpus.skip_bad_rows, self.model.dim, self.model.encodes, pool)


def resolve_request(
    source: Source,
    store: Store,
    replacement: Replacement,
    *,
    model: str | None,
    nbits: int | None,
    pool: int | None,
    truncate: int | None,
    seed: int,
    columns: Columns | None,
    skip_bad_rows: bool,
) -> Request:
    """`nbits` and `pool` default to those of the index that is read, or else replaced."""
    origin = None if isinstance(source, Stream) else index_named(source)
    began = check_target(store, overwrite=True)
    is_in_place = bool(origin and began and _is_same(origin, store))
    if not is_in_place:
        replacement.check(store, began)
    elif replacement.since is not None:
        raise InvalidArgument("an index that is built from itself keeps every write; drop --since")
    old = read_manifest(origin, find_generation(origin)) if origin else newest_manifest(store)
    nbits = (old.nbits if old else 2) if nbits is None else nbits
    pool = (old.build.get("pool", 1) if old else 1) if pool is None else pool
    settings = IndexSettings(nbits, seed, truncate, pool=pool)
    if origin and old:
        kept = EncoderSpec.from_json(old.encoder) if old.encoder else None
        spec = kept if model is None else resolve_model(model)
        corpus = Corpus(StoredDocuments.newest(origin, spec), columns, skip_bad_rows, True)
    else:
        corpus = Corpus(source, columns, skip_bad_rows, with_vectors=True)
        if model is None and not corpus.dim:
            model = _default_model(store, old)
        spec = None if model is None else resolve_model(model)
    pinned = pin_model(spec, settings, corpus)
    settings = replace(settings, encoder=spec.to_json() if spec else None)
    return Request(began, corpus, pinned, settings, is_in_place)


def _default_model(store: Store, old: Manifest | None) -> str:
    """Refuses a rebuild without --model that would replace another model with the default."""
    if old and (used := (old.encoder or {}).get("name", DEFAULT_MODEL)) != DEFAULT_MODEL:
        raise InvalidArgument(
            f"{store.location} uses the model {used!r}. Name that with --model to keep it, or "
            f"name another, such as {DEFAULT_MODEL}"
        )
    return DEFAULT_MODEL


def _is_same(one: Store, other: Store) -> bool:
    if one.is_local and other.is_local:
        return Path(one.location).samefile(other.location)
    return one.location == other.location
