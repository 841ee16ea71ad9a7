"""Counts the written vectors that the codebook does not suit, as when a corpus gains new topics.

A vector's *fit* is the square of its weight along its centroid. A document *strays* if its vectors
fit much worse than those that the codebook was trained on. Searches find such documents less often.
"""

from dataclasses import replace

import numpy as np

from latefleet.codec.codebook import Codebook, Compressed
from latefleet.index.manifest import Manifest
from latefleet.index.reader import Index
from latefleet.index.rows import Rows
from latefleet.index.segment import VECTOR_COLUMNS
from latefleet.index.updates.policy import has_drifted

_STRAY_FIT = 0.77  # of the usual fit; it best divides SciFact's abstracts from Cranfield's
_USUAL_STRAYS = 0.15  # the share that may stray by chance, which is not counted
_PLACES, _DOCUMENTS, _VECTORS = 8, 32, 2**13  # the sample: runs of at most this size


def measured(manifest: Manifest, head: Index, rows: Rows) -> Manifest:
    """`manifest`, after these newly compressed rows are written to `head`."""
    if not len(rows["codes"]) or not manifest.trained_on or has_drifted(manifest):
        return manifest
    usual = manifest.fit or head.once(manifest.codebook.path, "fit", lambda: _usual_fit(head))
    sums = np.cumulative_sum(_fits(head.codebook, rows["weights"]), include_initial=True)
    lengths = np.diff(rows["offsets"])
    strays = lengths[np.diff(sums[rows["offsets"]]) < _STRAY_FIT * usual * lengths].sum()
    total = manifest.strays + round(strays - _USUAL_STRAYS * lengths.sum())
    return replace(manifest, fit=usual, strays=max(0, total))


def _usual_fit(index: Index) -> float:
    """The mean fit of a sample. It is compressed again, as an import's weights mean otherwise."""
    segments, codebook = index.manifest.segments, index.codebook
    fits = [np.zeros(0)]
    for place in (np.arange(_PLACES) + 0.5) * len(segments) / _PLACES if segments else ():
        segment = segments[int(place)]
        start = int(place % 1 * segment.documents)
        stop = min(start + _DOCUMENTS, segment.documents)
        run = index.some_rows(segment, np.arange(start, stop), ["offsets"]).run(start, stop)
        vectors = codebook.decompress(Compressed(*(run[n][:_VECTORS] for n in VECTOR_COLUMNS)))
        fits.append(_fits(codebook, codebook.compress(vectors).weights))
    sample = np.concatenate(fits)
    return round(float(sample.mean()), 4) if len(sample) else 0.0


def _fits(codebook: Codebook, weights: np.ndarray) -> np.ndarray:
    return np.square(codebook.weights[0, weights[:, 0]], dtype=np.float64)
