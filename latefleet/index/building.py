"""What every build shares: its settings, the checks of its target, and its commit."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from latefleet.api.errors import InvalidArgument
from latefleet.api.settings import NBITS
from latefleet.encoder.spec import EncoderSpec
from latefleet.index.history import commit, generations
from latefleet.index.leases import staging_folder
from latefleet.index.manifest import CODEBOOKS, MANIFESTS, SEGMENTS, Manifest, SegmentRecord
from latefleet.index.segment_writer import SegmentWriter
from latefleet.index.updates.carry_over import check_writes, keeping_defaults, with_since
from latefleet.storage.groups import ZarrGroup
from latefleet.storage.locations import open_store
from latefleet.storage.store import Store

MAX_SEED = 2**31 - 1
_MAX_RAW_VECTORS = 2**16
# What an unfinished build leaves: groups named by a digest, or the draft of a manifest.
_LEFTOVER = re.compile(rf"({CODEBOOKS}|{SEGMENTS})/[0-9a-f-]{{32,}}/|{MANIFESTS}/[0-9]{{20}}\.")


@dataclass(frozen=True, slots=True)
class IndexSettings:
    """These settings and the documents determine every byte of an index."""

    nbits: int = 2
    seed: int = 0
    truncate: int | None = None
    encoder: dict[str, Any] | None = None
    pool: int = 1
    source: str | None = None  # a digest of what it was built from

    def __post_init__(self) -> None:
        if self.nbits not in NBITS:
            raise InvalidArgument(f"nbits must be 1, 2 or 4, not {self.nbits!r}")
        if not 0 <= self.seed <= MAX_SEED:
            raise InvalidArgument(f"seed must be from 0 to {MAX_SEED:,}, not {self.seed!r}")


def keeps_raw(vectors: int) -> bool:
    """Whether a build is small enough to keep float16 vectors, for retraining as it grows."""
    return vectors <= _MAX_RAW_VECTORS


def check_target(store: Store, overwrite: bool) -> int:
    """Refuses a location that a build must not use. Returns its newest generation, or 0."""
    root = store.location
    if committed := generations(store):
        if not overwrite:
            raise InvalidArgument(
                f"{root} already holds an index; pass --overwrite to replace it, or choose "
                "another folder"
            )
        return committed[-1]
    if store.is_local and store.folder.is_file():
        raise InvalidArgument(f"{root} is a file; name a new or empty folder for the index")
    if store.is_local:
        names = os.listdir(root) if store.folder.exists() else []
    else:
        names = [key.partition("/")[0] for key in store.list()]
    kinds = {MANIFESTS, CODEBOOKS, SEGMENTS}
    names += [key for kind in kinds for key in store.list(kind) if not _LEFTOVER.match(key)]
    for name in sorted(names):
        if name not in (*kinds, "lost+found") and not name.startswith("."):
            raise InvalidArgument(
                f"{root} is not an index and holds other files, such as {name!r}; name a new or "
                "empty folder"
            )
    return 0


def check_replacement(store: Store, newest: int, since: int | None, discard_writes: bool) -> int:
    """Returns the `since` for `commit_build`. `newest` is the generation to overwrite, or 0."""
    if newest:
        return check_writes(store, newest, since, discard_writes)
    if since is not None:
        raise InvalidArgument(
            "--since keeps an index's later writes; it needs one, and --overwrite"
        )
    return 0


def commit_build(
    store: Store,
    since: int,
    settings: IndexSettings,
    dim: int,
    codebook: ZarrGroup,
    segments: Iterable[SegmentRecord],
    discard_writes: bool = False,
    came_with_writes: bool = False,
) -> Manifest:
    """Commit published groups, with whatever was written to the index after generation `since`.

    `came_with_writes` says that they hold upserts or deletes which a later corpus may lack.
    """
    segments = tuple(segments)
    vectors = sum(segment.vectors for segment in segments)
    manifest = Manifest(
        generation=1,
        dim=dim,
        nbits=settings.nbits,
        encoder=settings.encoder,
        build={name: getattr(settings, name) for name in ("seed", "truncate", "pool", "source")},
        codebook=codebook,
        segments=segments,
        documents=sum(segment.documents for segment in segments),
        vectors=vectors,
        trained_on=vectors,
        epoch=1,
        base=1,
        folded=0,
    )
    if since or came_with_writes:
        manifest = with_since(manifest, since, came_with_writes)
    if since:
        from latefleet.index.updates.swap import Replay, commit_rebuild

        with keeping_defaults(store, manifest) as content:
            return commit_rebuild(store, content, Replay(since, discard_writes))
    if generations(store) or not commit(store, manifest):
        raise InvalidArgument(
            f"another writer committed generation 1 of {store.location} first, and its index "
            "stands; to replace it, build again with --overwrite"
        )
    return manifest


def create_index(location: str | Path, settings: IndexSettings, dim: int) -> Manifest:
    """Creates an empty index. The first write replaces its codebook with a trained one."""
    from latefleet.codec.clustering import train_codebook

    store = open_store(location)
    check_target(store, False)
    check_encoder(settings.encoder, dim)
    codebook = train_codebook(np.zeros((0, dim), np.float16), 0, settings.nbits, settings.seed, 1)
    with staging_folder(store, 0) as staging:
        group = SegmentWriter(store, staging, codebook, is_build=True).write_codebook()
    return commit_build(store, 0, settings, dim, group, ())


def check_encoder(record: dict[str, Any] | None, dim: int) -> None:
    if record is None:
        return
    try:
        spec = EncoderSpec.from_json(record)
    except (TypeError, AttributeError):
        raise InvalidArgument(
            f"encoder must be a model's hub name or folder, or an index's whole record of its "
            f"model, not {record!r:.60}"
        ) from None
    if spec.dim != dim:
        raise InvalidArgument(
            f"the vectors have dimension {dim}, but model {spec.name!r} makes {spec.dim}; name "
            "the model that encoded them"
        )
