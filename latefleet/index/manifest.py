"""Numbered manifests. Each is one generation of an index, and creating the next is the commit."""

import json
import os
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from latefleet.errors import InvalidArgument
from latefleet.index.checksums import DamagedFile, FileRecord, new_hash
from latefleet.index.durable import replacing, sync
from latefleet.index.groups import Group

FORMAT_VERSION = 1
# A feature is anything that a reader would give wrong answers by ignoring.
KNOWN_FEATURES: frozenset[str] = frozenset()

MANIFESTS, CODEBOOKS, SEGMENTS = "manifests", "codebooks", "segments"
WORK = ".latefleet-build"  # an unfinished build; hidden, so that corpus readers pass over it
_MANIFEST_NAME = re.compile(r"[0-9]{20}\.json")


@dataclass(frozen=True, slots=True)
class SegmentRecord:
    documents: int
    vectors: int
    group: Group
    deletions: Group | None = None

    @property
    def name(self) -> str:
        return self.group.name


@dataclass(frozen=True, slots=True, kw_only=True)
class Manifest:
    features: tuple[str, ...] = ()
    generation: int
    dim: int
    nbits: int
    encoder: dict[str, Any] | None
    build: dict[str, Any]  # the settings that documents added later must share
    search_defaults: dict[str, Any] = field(default_factory=dict)
    codebook: Group
    segments: tuple[SegmentRecord, ...]

    def located_files(self, root: Path) -> dict[Path, FileRecord]:
        """Every file of this generation but the manifest itself."""
        files = self.codebook.located_files(root)
        for segment in self.segments:
            files |= segment.group.located_files(root)
        return files

    def size(self, root: Path) -> int:
        """The bytes of this generation's files, the manifest among them."""
        files = self.located_files(root).values()
        return (
            sum(file.size for file in files) + manifest_path(root, self.generation).stat().st_size
        )

    def text_size(self) -> int:
        """The part of `size` that is the documents' own text and metadata."""
        files = [segment.group.files for segment in self.segments]
        keys = ("text/c/0", "metadata/c/0")
        return sum(each[key].size for each in files for key in keys if key in each)

    def to_bytes(self) -> bytes:
        fields = {"format": "latefleet-index", "format_version": FORMAT_VERSION, **asdict(self)}
        body = json.dumps(fields, separators=(",", ":"), allow_nan=False).removeprefix("{")
        return seal(f"{body}\n".encode())


def seal(body: bytes) -> bytes:
    """Put before `body` the line that opens a manifest, which holds the checksum of the rest."""
    return b'{"checksum":"%s",\n%s' % (new_hash(body).hexdigest().encode(), body)


def index_root(location: str | Path) -> Path:
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]*://", str(location)):
        raise InvalidArgument(f"{location} is a URL, but an index must be in a folder")
    return Path(location).absolute()


def manifest_path(root: Path, generation: int) -> Path:
    return root / MANIFESTS / f"{generation:020d}.json"


def generations(root: Path) -> list[int]:
    """The committed generations, oldest first."""
    try:
        names = os.listdir(root / MANIFESTS)
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise InvalidArgument(f"cannot read {root / MANIFESTS}: {error.strerror}") from None
    return sorted(int(name[:20]) for name in names if _MANIFEST_NAME.fullmatch(name))


def find_generation(root: Path, wanted: int | None = None) -> int:
    """The newest generation, or `wanted` if the index has it."""
    committed = generations(root)
    if wanted is None and committed:
        return committed[-1]
    if wanted is not None and wanted in committed:
        return wanted
    if committed:
        raise InvalidArgument(f"{root} has no generation {wanted}; its newest is {committed[-1]}")
    if (root / WORK).is_dir():
        raise InvalidArgument(
            f"the build of {root} has not finished; wait for it, or run it again to resume"
        )
    if (root / CODEBOOKS).is_dir() and (root / SEGMENTS).is_dir():
        raise DamagedFile(manifest_path(root, wanted or 1), "is missing")
    raise InvalidArgument(f"there is no index at {root}; create one with `latefleet build`")


def read_manifest(root: Path, generation: int) -> Manifest:
    path = manifest_path(root, generation)
    try:
        content = path.read_bytes()
    except OSError as error:
        raise DamagedFile(path, f"cannot be read ({error.strerror})") from None
    if content != seal(content.partition(b"\n")[2]):
        raise DamagedFile(path, "does not match its checksum")
    try:
        stored = json.loads(content)
        _refuse_unknown(path, stored)
        manifest = _from_json(stored)
    except InvalidArgument:
        raise
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise DamagedFile(path, f"is not a valid manifest ({error!r})") from None
    if manifest.generation != generation:
        raise DamagedFile(path, f"holds generation {manifest.generation}")
    return manifest


def _refuse_unknown(path: Path, stored: dict[str, Any]) -> None:
    if stored["format_version"] != FORMAT_VERSION:
        raise InvalidArgument(
            f"{path} has format version {stored['format_version']!r}, but this release reads "
            f"version {FORMAT_VERSION}; upgrade latefleet"
        )
    features = set(stored["features"])
    if any(segment["deletions"] for segment in stored["segments"]):
        features.add("deletions")
    if unknown := sorted(features - KNOWN_FEATURES):
        raise InvalidArgument(
            f"{path} needs features that this release lacks ({', '.join(map(repr, unknown))}); "
            "upgrade latefleet"
        )


def _from_json(stored: dict[str, Any]) -> Manifest:
    return Manifest(
        features=tuple(stored["features"]),
        generation=stored["generation"],
        dim=stored["dim"],
        nbits=stored["nbits"],
        encoder=stored["encoder"],
        build=stored["build"],
        search_defaults=stored["search_defaults"],
        codebook=Group.from_json(stored["codebook"]),
        segments=tuple(
            SegmentRecord(each["documents"], each["vectors"], Group.from_json(each["group"]))
            for each in stored["segments"]
        ),
    )


def commit(root: Path, manifest: Manifest, draft: Path) -> None:
    """Make `manifest`, whose files are already synced, a generation unless its number is taken.

    It is written to `draft` and then linked: unlike a rename, a link never replaces a file.
    """
    with replacing(draft) as file:
        file.write(manifest.to_bytes())
    (root / MANIFESTS).mkdir(exist_ok=True)
    try:
        os.link(draft, manifest_path(root, manifest.generation))
    except FileExistsError:
        raise InvalidArgument(
            f"another writer committed generation {manifest.generation} of {root} first, and its "
            "index stands; to replace it, build again with --overwrite"
        ) from None
    for folder in (root / MANIFESTS, root):
        sync(folder)
