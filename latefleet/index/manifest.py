"""Numbered manifests. Each is one generation of an index, and creating the next is the commit."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, NamedTuple

from latefleet.api.errors import InvalidArgument, LatefleetError, Unavailable
from latefleet.storage.checksums import DamagedFile, FileRecord, new_hash
from latefleet.storage.groups import ZarrGroup, check_key
from latefleet.storage.store import Store

FORMAT_VERSION = 2  # which only adds to version 1, so the same code reads both
# A feature is anything that a reader would give wrong answers by ignoring.
KNOWN_FEATURES = frozenset({"changes", "deletions", "centroid_remainders"})

MANIFESTS, CODEBOOKS, SEGMENTS = "manifests", "codebooks", "segments"
DELETIONS, CHANGES, LEASES = "deletions", "changes", "leases"
FOLDERS = (MANIFESTS, CODEBOOKS, SEGMENTS, DELETIONS, CHANGES, LEASES)
WORK = ".latefleet-build"  # an unfinished build; hidden, so that corpus readers pass over it
_HEADER = re.compile(
    rb'{"checksum":"(\w{32})",\n(?:.*?"origin":"(\w*)","parent":"(\w*)","committed":([0-9.]+))?'
)
_HEADER_BYTES = 512
_CATALOG_KEYS = ("codebook", "segments")


class Header(NamedTuple):
    """The first bytes of a manifest, which link it to the index's history."""

    generation: int
    checksum: str = ""  # identifies this generation, even among those of other indexes
    origin: str = ""  # the index's identity: the checksum of its first manifest
    parent: str = ""  # the checksum of the generation before
    committed: float = 0.0  # Unix time, by the writer's clock

    @classmethod
    def parse(cls, generation: int, content: bytes) -> "Header":
        """Fields that a damaged or older manifest lacks are left empty."""
        if (match := _HEADER.match(content[:_HEADER_BYTES])) is None:
            return cls(generation)
        checksum, origin, parent, committed = (each.decode() for each in match.groups(b""))
        origin = checksum if generation == 1 else origin
        return cls(generation, checksum, origin, parent, float(committed or 0))


@dataclass(frozen=True, slots=True)
class SegmentRecord:
    documents: int  # `documents` and `vectors` include deleted documents
    vectors: int
    group: ZarrGroup
    deletions: ZarrGroup | None = None

    @property
    def name(self) -> str:
        return self.group.name

    @property
    def path(self) -> str:
        return self.group.path


@dataclass(frozen=True, slots=True)
class ChangesFile:
    """A file in changes/: of the write-ahead log or the journal, a catalog, or an old manifest."""

    path: str
    file: FileRecord
    generation: int  # the newest generation whose writes it holds
    rows: int = 0
    vectors: int = 0


@dataclass(frozen=True, kw_only=True)
class Manifest:
    generation: int
    # As in Header. Generation 1 leaves these empty, so that a build is reproducible.
    origin: str = ""
    parent: str = ""
    committed: float = 0.0
    dim: int
    nbits: int
    encoder: dict[str, Any] | None
    build: dict[str, Any]  # the settings that documents added later must share
    search_defaults: dict[str, Any] = field(default_factory=dict)
    codebook: ZarrGroup
    segments: tuple[SegmentRecord, ...]
    catalog: ChangesFile | None = None  # if there is one, it stores those two, and not the manifest
    documents: int  # `documents` and `vectors` exclude deleted documents
    vectors: int
    trained_on: int  # the number of vectors in the index when its codebook was trained
    fit: float = 0.0  # how near those vectors are to their centroids; the first upsert measures it
    strays: int = 0  # the vectors written since that are much further from theirs
    epoch: int  # the generation of the last build, swap or retraining
    base: int  # the generation that last changed the segments
    folded: int  # the segments hold the writes up to this generation, and `changes` the rest
    changes: tuple[ChangesFile, ...] = ()  # the write-ahead log, oldest first
    unchanged: tuple[ChangesFile, ...] = ()  # likewise, the ids of upserts that changed nothing
    journal: tuple[ChangesFile, ...] = ()  # when each id was last written, up to `folded`
    forgotten: int = 0  # the journal may lack the writes up to this generation
    previous: ChangesFile | None = None  # the manifest that the last rebuild or switch replaced
    abandoned: dict[str, float] = field(default_factory=dict)  # write ids to refuse, and since when
    reserved: float = 0.0  # seconds that writers leave for this one's writer to commit the next
    snapshot_of: str = ""  # the checksum of the manifest that this one is a copy of

    @cached_property
    def header(self) -> Header:
        return Header.parse(self.generation, self.content)

    @cached_property
    def base_digest(self) -> int:
        """Identifies this set of segments, even among those of other indexes."""
        paths = " ".join(group.path for group in self.groups)
        return new_hash(f"{self.base} {self.folded} {paths}".encode()).intdigest() >> 64

    @property
    def model(self) -> tuple[int, dict[str, Any]]:
        """Equal for indexes whose vectors are comparable."""
        return self.dim, model_identity(self.encoder)

    @property
    def groups(self) -> list[ZarrGroup]:
        parts = (group for each in self.segments for group in (each.group, each.deletions))
        return [self.codebook, *filter(None, parts)]

    @property
    def records(self) -> list[SegmentRecord | ChangesFile]:
        """The files that hold documents, oldest first."""
        return [*self.segments, *self.changes]

    @property
    def logs(self) -> list[ChangesFile]:
        """The files that tell of the writes since `folded`."""
        return [*self.changes, *self.unchanged]

    @property
    def wal_files(self) -> list[ChangesFile]:
        return [*self.logs, *self.journal, *filter(None, [self.catalog, self.previous])]

    @property
    def paths(self) -> list[str]:
        return [group.path for group in self.groups] + [wal.path for wal in self.wal_files]

    def files(self) -> dict[str, FileRecord]:
        """Every file of this generation but the manifest itself, by key."""
        files = {each.path: each.file for each in self.wal_files}
        for group in self.groups:
            files |= group.keyed_files()
        return files

    def size(self) -> int:
        """The bytes of this generation's files, the manifest among them."""
        return sum(file.size for file in self.files().values()) + len(self.content)

    def text_size(self) -> int:
        """The part of `size` that no search reads: text, metadata and uncompressed vectors."""
        files = [segment.group.files for segment in self.segments]
        keys = ("text/c/0", "metadata/c/0", "raw/c/0/0")
        return sum(each[key].size for each in files for key in keys if key in each)

    @cached_property
    def content(self) -> bytes:
        features = KNOWN_FEATURES & self.codebook.arrays.keys()
        features |= {"changes"} if self.changes else set()
        features |= {"deletions" for segment in self.segments if segment.deletions}
        head = {"format": "latefleet-index", "format_version": FORMAT_VERSION}
        stored = {**head, "features": sorted(features), **_members(self)}
        for key in _CATALOG_KEYS if self.catalog else ():
            del stored[key]
        return seal(_to_json(stored).removeprefix(b"{") + b"\n")

    def catalog_content(self) -> bytes:
        return _to_json({key: getattr(self, key) for key in _CATALOG_KEYS})


def model_identity(record: Mapping[str, Any] | None) -> dict[str, Any]:
    """A manifest's record of its model, without the keys that say where the checkpoint is."""
    return {key: value for key, value in (record or {}).items() if key not in ("name", "revision")}


def _to_json(stored: dict[str, Any]) -> bytes:
    return json.dumps(stored, separators=(",", ":"), allow_nan=False, default=_members).encode()


def _members(record: Any) -> dict[str, Any]:
    return {name: getattr(record, name) for name in record.__dataclass_fields__}


def seal(body: bytes) -> bytes:
    """Put before `body` the line that opens a manifest, which holds the checksum of the rest."""
    return b'{"checksum":"%s",\n%s' % (new_hash(body).hexdigest().encode(), body)


def manifest_key(generation: int) -> str:
    return f"{MANIFESTS}/{generation:020d}.json"


def unreadable(location: str, error: OSError) -> LatefleetError:
    is_mistake = isinstance(error, PermissionError | FileNotFoundError)
    kind = InvalidArgument if is_mistake else Unavailable
    return kind(f"cannot read {location}: {error.strerror}")


def read_manifest(
    store: Store, generation: int, key: str | None = None, known: Manifest | None = None
) -> Manifest:
    """If `known` has the same catalog, that is not read again."""
    key = key or manifest_key(generation)
    path, content = f"{store.location}/{key}", _read(store, key)
    if content != seal(content.partition(b"\n")[2]):
        raise DamagedFile(path, "does not match its checksum")
    try:
        stored = json.loads(content)
        _refuse_unknown(path, stored)
        manifest = _from_json(store, stored, known)
    except InvalidArgument:
        raise
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise DamagedFile(path, f"is not a valid manifest ({error!r})") from None
    if manifest.generation != generation:
        raise DamagedFile(path, f"holds generation {manifest.generation}")
    vars(manifest)["content"] = content
    return manifest


def _read(store: Store, key: str) -> bytes:
    try:
        return store.read(key)
    except (FileNotFoundError, NotADirectoryError):
        raise DamagedFile(f"{store.location}/{key}", "is missing") from None
    except OSError as error:
        raise unreadable(f"{store.location}/{key}", error) from None


def _refuse_unknown(path: str, stored: dict[str, Any]) -> None:
    if stored["format_version"] not in range(1, FORMAT_VERSION + 1):
        raise InvalidArgument(
            f"{path} has format version {stored['format_version']!r}, but this release reads "
            f"up to version {FORMAT_VERSION}; upgrade latefleet"
        )
    if unknown := sorted(set(stored["features"]) - KNOWN_FEATURES):
        raise InvalidArgument(
            f"{path} needs features that this release lacks ({', '.join(map(repr, unknown))}); "
            "upgrade latefleet"
        )


def _from_json(store: Store, stored: dict[str, Any], known: Manifest | None) -> Manifest:
    def wal(each: dict[str, Any]) -> ChangesFile:
        path, file = check_key(each["path"]), FileRecord(**each["file"])
        return ChangesFile(path, file, each["generation"], each["rows"], each["vectors"])

    values = {each.name: stored[each.name] for each in fields(Manifest) if each.name in stored}
    for name in ("changes", "unchanged", "journal"):
        values[name] = tuple(map(wal, stored.get(name, ())))
    for name in ("catalog", "previous"):
        values[name] = stored.get(name) and wal(stored[name])
    if (catalog := values["catalog"]) and known and known.catalog == catalog:
        values |= {key: getattr(known, key) for key in _CATALOG_KEYS}
    else:
        listed = _read_catalog(store, catalog) if catalog else stored
        values["codebook"] = ZarrGroup.from_json(listed["codebook"])
        values["segments"] = tuple(map(_segment, listed["segments"]))
    # What holds of an index that was built and never written to, whose manifest may omit them.
    built: dict[str, Any] = {"documents": sum(each.documents for each in values["segments"])}
    built |= dict.fromkeys(("vectors", "trained_on"), sum(s.vectors for s in values["segments"]))
    built |= dict.fromkeys(("epoch", "base", "folded"), stored["generation"])
    return Manifest(**built | values)


def _read_catalog(store: Store, record: ChangesFile) -> dict[str, Any]:
    if FileRecord.of(content := _read(store, record.path)) != record.file:
        raise DamagedFile(f"{store.location}/{record.path}", "does not match its checksum")
    return json.loads(content)


def _segment(stored: dict[str, Any]) -> SegmentRecord:
    deletions = stored["deletions"] and ZarrGroup.from_json(stored["deletions"])
    group = ZarrGroup.from_json(stored["group"])
    return SegmentRecord(stored["documents"], stored["vectors"], group, deletions)
