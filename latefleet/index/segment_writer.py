"""Stores rows as new segments, and positions as a segment's deletions."""

import shutil
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import numpy as np

from latefleet.codec.codebook import Codebook
from latefleet.index.manifest import DELETIONS, SEGMENTS, SegmentRecord
from latefleet.index.rows import Rows, Run
from latefleet.index.segment import MAX_SEGMENT_VECTORS, stage_segment
from latefleet.index.writer import SegmentCutter
from latefleet.storage.groups import ZarrGroup, publish_group, stage_group
from latefleet.storage.store import Store


def store_segments(
    store: Store,
    staging: Path,
    runs: Iterable[Run],
    codebook: Codebook,
    raw: bool,
    max_vectors: int = MAX_SEGMENT_VECTORS,
) -> list[SegmentRecord]:
    """`runs` is read one segment at a time."""
    cutter, records = SegmentCutter(max_vectors=max_vectors), []

    def pieces() -> Iterator[tuple[int, Run]]:
        for run in runs:
            start = 0
            for number, members in groupby(map(cutter.place, np.diff(run["offsets"]).tolist())):
                stop = start + len(list(members))
                is_whole = stop - start == len(run["given"])
                yield number, run if is_whole else _cut(run, start, stop, codebook)
                start = stop

    for _, members in groupby(pieces(), key=lambda piece: piece[0]):
        parts = [run for _, run in members]
        given = any(run["given"].any() for run in parts) or not any(len(r["text"]) for r in parts)
        staged = stage_segment(staging, new_name(), parts, codebook.ncentroids, raw, given)
        records.append(replace(staged, group=publish(store, staging, staged.group, SEGMENTS)))
    return records


def store_deletions(store: Store, staging: Path, positions: np.ndarray) -> ZarrGroup:
    staged = stage_group(staging, new_name(), {"positions": [positions.astype(np.uint16)]})
    return publish(store, staging, staged, DELETIONS)


def publish(store: Store, staging: Path, staged: ZarrGroup, kind: str) -> ZarrGroup:
    group = publish_group(staging, staged, store, kind, staged.path)
    shutil.rmtree(staging / staged.path)
    return group


def new_name() -> str:
    """Never a digest: clean-up could be removing an older group of the same content."""
    return str(uuid.uuid4())


def _cut(run: Run, start: int, stop: int, codebook: Codebook) -> Run:
    rebased = {name: a - a[0] if name.endswith("offsets") else a for name, a in run.items()}
    return Rows(rebased, codebook).run(start, stop)
