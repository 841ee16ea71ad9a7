"""What a finished build reports."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cluster.build.quality import Quality
from latefleet.corpus.lines import BadRow
from latefleet.index.manifest import Manifest
from latefleet.storage.store import Store


@dataclass(frozen=True, slots=True)
class BuildReport:
    index: str
    generation: int
    documents: int
    vectors: int
    segments: int
    dim: int
    nbits: int
    pool: int
    model: str | None
    bytes: int
    bytes_per_vector: float  # without text and metadata
    reconstruction_error: float | None  # these two are None if nothing was built
    sampled_recall: float | None
    unknown_tokens: float | None  # a share; None if nothing was built or there was no text
    skipped_rows: list[dict[str, Any]]
    resumed: bool
    up_to_date: bool
    seconds: float


def make_report(
    store: Store,
    manifest: Manifest,
    skipped: Sequence[BadRow],
    quality: Quality | None,
    unknown_tokens: float | None,
    resumed: bool,
    seconds: float,
) -> BuildReport:
    size = manifest.size()
    return BuildReport(
        index=store.location,
        generation=manifest.generation,
        documents=manifest.documents,
        vectors=manifest.vectors,
        segments=len(manifest.segments),
        dim=manifest.dim,
        nbits=manifest.nbits,
        pool=manifest.build["pool"],
        model=manifest.encoder["name"] if manifest.encoder else None,
        bytes=size,
        bytes_per_vector=round((size - manifest.text_size()) / max(1, manifest.vectors), 3),
        reconstruction_error=quality.reconstruction_error if quality else None,
        sampled_recall=quality.sampled_recall if quality else None,
        unknown_tokens=unknown_tokens,
        skipped_rows=rows_as_json(skipped),
        resumed=resumed,
        up_to_date=quality is None,
        seconds=round(seconds, 3),
    )


def rows_as_json(rows: Sequence[BadRow]) -> list[dict[str, Any]]:
    return [{"file": str(row.path), "line": row.line, "cause": row.cause} for row in rows]
