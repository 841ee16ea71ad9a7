"""Synthetic streams, stitched from real token vectors. No two documents are the same."""

import time
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import numpy as np
from bench.synthetic import MEAN_LENGTH, long_lengths, stitch

from cluster.build.driver import build_index
from cluster.build.sources.stream import VectorStream
from latefleet import Document
from latefleet.corpus.vectors import VectorsFolder
from latefleet.index.history import generations

PART_VECTORS = 2**19
TENANTS, TAGS = 5_000, 200
LARGE_TENANT_SHARE = 0.1  # of all documents, which tenant 0 has
SECONDS = 10 * 365 * 86_400  # that the timestamps span
_SHORT_LENGTHS = range(6, 19)
_FIRST_DAY = datetime(2015, 1, 1, tzinfo=UTC)


class _Synthetic(VectorStream):
    per_part: int

    def __init__(self, real: Path, documents: int) -> None:
        self.real, self.count = real.resolve(), documents
        self.name, self.dim = f"{type(self).__name__}-{documents}", VectorsFolder.open(real).dim
        self.parts = -(-documents // self.per_part)

    def numbers(self, part: int) -> range:
        return range(self.count)[part * self.per_part :][: self.per_part]

    def vectors(self, part: int) -> Any:
        return stitch(self.real, np.asarray(self.lengths(part)), np.random.default_rng([0, part]))


class LongDocuments(_Synthetic):
    """About 780 vectors each, with a long tail, and neither text nor metadata."""

    per_part = PART_VECTORS // MEAN_LENGTH

    def documents(self, part: int) -> Iterator[Document]:
        return (Document(str(number)) for number in self.numbers(part))

    def lengths(self, part: int) -> np.ndarray:
        return long_lengths(np.random.default_rng([1, part]), len(self.numbers(part)))


class ShortDocuments(_Synthetic):
    """About 12 vectors each, with URLs for ids, and a tenant, tags, a timestamp and a URL."""

    per_part = PART_VECTORS // 12

    def documents(self, part: int) -> Iterator[Document]:
        numbers, random = self.numbers(part), np.random.default_rng([2, part])
        tenants = random.integers(1, TENANTS, len(numbers))
        tenants[random.random(len(numbers)) < LARGE_TENANT_SHARE] = 0
        tags = (TAGS * random.random((len(numbers), 3)) ** 3).astype(int).tolist()
        seconds = random.integers(SECONDS, size=len(numbers)).tolist()
        for number, owner, own, at in zip(numbers, tenants.tolist(), tags, seconds, strict=True):
            metadata = {
                "tenant": tenant(owner),
                "tags": [tag(each) for each in sorted(set(own))],
                "time": timestamp(at),
                "url": url(number),
            }
            yield Document(f"{url(number)}#section-{number % 7}", "", metadata)

    def lengths(self, part: int) -> np.ndarray:
        return np.random.default_rng([1, part]).choice(_SHORT_LENGTHS, len(self.numbers(part)))


def tenant(number: int) -> str:
    return f"tenant-{number:04}"


def tag(number: int) -> str:
    return f"tag-{number}"


def timestamp(second: int) -> str:
    return (_FIRST_DAY + timedelta(seconds=second)).isoformat()


def url(number: int) -> str:
    """Unique, and in no order."""
    page = number * 0x9E3779B97F4A7C15 % 2**64
    return f"https://docs.example.com/site-{page % 997}/pages/{page:016x}"


def build_once(source: VectorStream | list[Path], index: Path, nbits: int = 2) -> dict[str, Any]:
    """Builds, or resumes. An index that is already there is kept, and gives no figures."""
    if generations(index):
        return {}
    report = build_index(source, index, nbits=nbits)
    time.sleep(2)  # a file's check is remembered only once the file is this old
    names = "seconds", "resumed", "segments", "bytes", "bytes_per_vector", "reconstruction_error"
    return {"build": {name: getattr(report, name) for name in names}}
