"""A segment's cell lists: for each centroid, the documents that have a vector there."""

import numpy as np

from latefleet.simd.target import kernel

MAX_SEGMENT_DOCUMENTS = 2**16  # so that a list entry is two bytes


def invert(
    codes: np.ndarray, offsets: np.ndarray, ncentroids: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns cell_offsets uint32 [ncentroids + 1] and cell_documents uint16, sorted by cell."""
    assert len(offsets) - 1 <= MAX_SEGMENT_DOCUMENTS
    assert offsets[-1] == len(codes) < 2**32
    assert codes.max(initial=0) < ncentroids
    return _invert(np.asarray(codes), np.array(offsets, np.int64), ncentroids)


@kernel
def _invert(
    codes: np.ndarray, offsets: np.ndarray, ncentroids: int
) -> tuple[np.ndarray, np.ndarray]:
    last_seen = np.full(ncentroids, -1, np.int32)
    cursors = np.zeros(ncentroids + 2, np.uint32)
    for document in range(len(offsets) - 1):
        for code in codes[offsets[document] : offsets[document + 1]]:
            cursors[code + 2] += last_seen[code] != document
            last_seen[code] = document
    for cell in range(ncentroids):
        cursors[cell + 2] += cursors[cell + 1]

    last_seen[:] = -1
    cell_documents = np.empty(cursors[-1], np.uint16)
    for document in range(len(offsets) - 1):
        for code in codes[offsets[document] : offsets[document + 1]]:
            if last_seen[code] != document:
                last_seen[code] = document
                cell_documents[cursors[code + 1]] = document
                cursors[code + 1] += 1
    return cursors[:-1].copy(), cell_documents
