"""Opens one generation of a stored index."""

import resource
import threading
from pathlib import Path

import numpy as np

from latefleet.errors import LatefleetError
from latefleet.index.checksums import check_size
from latefleet.index.codec import Codebook
from latefleet.index.manifest import (
    Manifest,
    find_generation,
    index_root,
    read_manifest,
)
from latefleet.index.segment import Segment

_OTHER_FILES = 512


class Index:
    """One generation, which never changes. Reading it writes nothing to the index's folder."""

    def __init__(self, root: Path, manifest: Manifest) -> None:
        for path, record in manifest.located_files(root).items():
            check_size(path, record)
        _allow_open_files(sum(len(segment.group.arrays) for segment in manifest.segments))
        self.root = root
        self.manifest = manifest
        self.generation = manifest.generation
        self.dim = manifest.dim
        self.nbits = manifest.nbits
        self.encoder = manifest.encoder
        self.documents = sum(segment.documents for segment in manifest.segments)
        self.vectors = sum(segment.vectors for segment in manifest.segments)
        self.bytes = manifest.size(root)
        self.codebook = Codebook(**manifest.codebook.map_arrays(root))
        self._groups = {segment.name: segment.group for segment in manifest.segments}
        self._segments: dict[str, Segment] = {}
        self._loading = threading.Lock()

    @classmethod
    def open(cls, location: str | Path, generation: int | None = None) -> "Index":
        """Open the newest generation, or the one given, checking that its files are all there."""
        root = index_root(location)
        return cls(root, read_manifest(root, find_generation(root, generation)))

    def segment(self, name: str) -> Segment:
        """A segment, checksummed and mapped on first use."""
        with self._loading:
            if name not in self._segments:
                self._segments[name] = Segment(name, self._groups[name].map_arrays(self.root))
            return self._segments[name]

    def offsets(self, name: str) -> np.ndarray:
        """A segment's document offsets, without the cost of checksumming the rest of it."""
        return self._groups[name].map_array(self.root, "offsets")


def _allow_open_files(arrays: int) -> None:
    """Each mapped array holds a descriptor, so the usual limit is about 90 segments."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * arrays + _OTHER_FILES
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return
    allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    if allowed < arrays + _OTHER_FILES // 8:
        raise LatefleetError(
            f"this index maps {arrays:,} files, and the process may open only {hard:,}; "
            "raise the limit with `ulimit -n`"
        )
    resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
