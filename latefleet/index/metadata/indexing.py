"""Makes the arrays of a segment's metadata index."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from latefleet.api.errors import InvalidArgument
from latefleet.index.metadata.runs import Run, index_run

ARRAYS = tuple(f"metadata_{name}" for name in (*Run._fields, "blocks", "bitsets"))
_RUN_DOCUMENTS, _RUN_BYTES = 2**15, 2**22


def index_metadata(
    columns: Mapping[str, np.ndarray], scratch: Path | None = None
) -> dict[str, np.ndarray]:
    """The ARRAYS, from `metadata` and `metadata_offsets`, or nothing if no document has any.

    Large arrays are mapped from temporary files in the folder `scratch`.
    """
    offsets = columns.get("metadata_offsets")
    if offsets is None or offsets[0] == offsets[-1]:
        return {}
    metadata, documents = columns["metadata"], len(offsets) - 1
    assert len(metadata) == offsets[-1] - offsets[0]
    runs = _runs(metadata, offsets)
    if _end_of_run(offsets, 0) == documents:
        run, helps = next(runs), (np.zeros((0, 3), np.int64), np.zeros((0, 1), np.uint64))
    else:
        from latefleet.index.metadata.merging import merged, with_bitsets  # brings in numba

        run = merged(runs, scratch)
        helps = with_bitsets(run, documents, scratch)
    for array in (*run, *helps):
        array.flags.writeable = False  # as when mapped, so that kernels are compiled only once
    return dict(zip(ARRAYS, (*run, *helps), strict=True))


def _runs(metadata: np.ndarray, offsets: np.ndarray) -> Iterator[Run]:
    start, nodes = 0, len(offsets) - 1
    while start < len(offsets) - 1:
        stop = _end_of_run(offsets, start)
        run = index_run(metadata, offsets[start : stop + 1] - offsets[0], start, nodes)
        start, nodes = stop, nodes + len(run.objects)
        if nodes >= 2**32:
            raise InvalidArgument("a segment's metadata holds over 2^32 objects")
        yield run


def _end_of_run(offsets: np.ndarray, start: int) -> int:
    ends = offsets[start + 1 : start + 1 + _RUN_DOCUMENTS]
    return start + max(1, int(np.searchsorted(ends, offsets[start] + _RUN_BYTES, "right")))
