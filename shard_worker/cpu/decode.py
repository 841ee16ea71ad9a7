"""Scores stored vectors straight from their codes and residuals, in integers or in float32."""

from typing import Any

import numpy as np

from latefleet.codec.codebook import REMAINDER_SCALE
from latefleet.simd.dots import ROW_BIAS, TILE, score_tile
from latefleet.simd.target import inner
from latefleet.simd.vectors import (
    LANES,
    address_of,
    convert,
    load,
    load_first_bytes,
    look_up,
    maximum,
    minimum,
    prefetch,
    read,
    shift_right,
    splat,
    store,
)
from shard_worker.cpu.scratch import CHUNK, Query, Scoring
from shard_worker.cpu.tables import (
    CODES,
    FEW_DIMENSIONS,
    LENGTH,
    RESIDUALS,
    WEIGHTS,
    Documents,
    Pointers,
    code_at,
)


@inner
def prefetch_token(documents: Documents, document: Pointers, token: int) -> None:
    stride = documents.centroid_rows.shape[1]
    code = code_at(document[CODES], token, documents.code_bytes)
    centroid = address_of(documents.centroid_rows) + code * stride
    prefetch(centroid)
    prefetch(centroid + 64)
    prefetch(document[WEIGHTS] + 2 * token)
    prefetch(document[RESIDUALS] + token * documents.residual_bytes)


@inner
def score_tokens(
    documents: Documents,
    document: Pointers,
    tokens: np.ndarray,
    query: Query,
    blocks: int,
    work: Scoring,
    ahead: int,
) -> None:
    """Scores tokens in integers into work.scores (modulo CHUNK), and updates work.best.

    With `ahead`, each token's bytes are prefetched that many tokens early.
    """
    stride, last = work.tile.shape[1], len(tokens) - 1
    nbits, width = documents.nbits, documents.residual_bytes
    # Decoding runs one tile before scoring, so that its stores have settled when they are read.
    for first in range(0, len(tokens) + TILE, TILE):
        if first <= last:
            tile = address_of(work.tile) + (first & TILE) * stride
            for row in range(TILE):
                if ahead:
                    upcoming = tokens[np.uint64(min(first + row + ahead, last))]
                    prefetch_token(documents, document, upcoming)
                token, out = tokens[np.uint64(min(first + row, last))], tile + row * stride
                # With the default nbits and width as constants, LLVM unrolls the loops away.
                if nbits == 2 and width == 32:
                    _decode_row(documents, document, token, out, 2, 32)
                else:
                    _decode_row(documents, document, token, out, nbits, width)
        if not first:
            continue
        tile = address_of(work.tile) + (~first & TILE) * stride
        for block in range(blocks):
            scores = address_of(work.scores[block]) + (first - TILE) % CHUNK * LANES * 2
            score_tile(tile, stride, address_of(query.blocks[block]), documents.dim, scores)
            best = load(address_of(work.best[block]), np.int16)
            for row in range(TILE):
                best = maximum(best, load(scores + row * LANES * 2, np.int16))
            store(address_of(work.best[block]), best)


@inner
def _decode_row(
    documents: Documents, document: Pointers, token: int, out: int, nbits: int, width: int
) -> None:
    """Decodes a token to bytes, a plane at a time: one nbits field of every residual byte.

    A plane's last store may run past its end. The next plane overwrites that.
    """
    centroid, residual, end, of_centroid, of_residual = _locate(documents, document, token)
    weights = address_of(documents.coarse_weights)
    centroid_weight = read(weights + 2 * of_centroid, np.int16)
    residual_weight = read(weights + 2 * (256 + of_residual), np.int16)
    levels = load(address_of(documents.levels), np.int8)
    factors = centroid_weight, residual_weight, load(address_of(documents.dither), np.uint8)
    for shift in range(0, 8, nbits):
        for at in range(0, width, LANES):
            base = load(centroid + at, np.uint8)
            level = look_up(levels, _buckets(residual + at, end, width, shift, nbits))
            if width < FEW_DIMENSIONS and documents.dim < FEW_DIMENSIONS:
                wide = _combine(base, level, factors, np.int32)
                wide = minimum(maximum(wide, splat(0, np.int32)), splat(255, np.int32))
                store(out + at, convert(wide, np.uint8))
            else:  # the sums wrap, harmlessly
                row = _combine(base, level, factors, np.int16)
                store(out + at, convert(row, np.uint8))
        centroid += width
        out += width


@inner
def _combine(base: Any, level: Any, factors: tuple[int, int, Any], dtype: Any) -> Any:
    centroid_weight, residual_weight, dither = factors
    # The offset removes ROW_BIAS from the centroid, adds it to the result, and rounds.
    offset = splat(ROW_BIAS * (256 - centroid_weight), dtype) + convert(dither, dtype)
    row = convert(base, dtype) * splat(centroid_weight, dtype) + offset
    return shift_right(row + convert(level, dtype) * splat(residual_weight, dtype), 8)


@inner
def decode_vector(documents: Documents, document: Pointers, token: int, out: int) -> None:
    if documents.nbits == 2 and documents.residual_bytes == 32:
        _decode_vector(documents, document, token, out, 2, 32)
    else:
        _decode_vector(documents, document, token, out, documents.nbits, documents.residual_bytes)
    if len(documents.remainder_rows):
        _add_remainder(documents, document, token, out)


@inner
def _decode_vector(
    documents: Documents, document: Pointers, token: int, out: int, nbits: int, width: int
) -> None:
    """Writes the stored vector, still rotated, as float32. The padding after it is finite."""
    centroid, residual, end, of_centroid, of_residual = _locate(documents, document, token)
    centroid_weight = splat(documents.fine_weights[0, of_centroid], np.float32)
    residual_weight = splat(documents.fine_weights[1, of_residual], np.float32)
    high = load(address_of(documents.levels) + LANES, np.int8)
    low = load(address_of(documents.levels) + 2 * LANES, np.uint8)
    for shift in range(0, 8, nbits):
        for at in range(0, width, LANES):
            buckets = _buckets(residual + at, end, width, shift, nbits)
            level = convert(look_up(high, buckets), np.int16) * splat(256, np.int16)
            level = level + convert(look_up(low, buckets), np.int16)
            base = convert(load(centroid + at, np.uint8), np.int16) - splat(ROW_BIAS, np.int16)
            vector = convert(base, np.float32) * centroid_weight
            store(out + 4 * at, vector + convert(level, np.float32) * residual_weight)
        centroid += width
        out += 4 * width


@inner
def _add_remainder(documents: Documents, document: Pointers, token: int, out: int) -> None:
    centroid, _, _, of_centroid, _ = _locate(documents, document, token)
    row = address_of(documents.remainder_rows) + centroid - address_of(documents.centroid_rows)
    weight = splat(documents.fine_weights[0, of_centroid] / REMAINDER_SCALE, np.float32)
    for at in range(0, documents.dim, LANES):
        remainder = convert(load(row + at, np.uint8), np.int16) - splat(ROW_BIAS, np.int16)
        vector = load(out + 4 * at, np.float32)
        store(out + 4 * at, vector + convert(remainder, np.float32) * weight)


@inner
def _locate(documents: Documents, document: Pointers, token: int) -> tuple[int, int, int, int, int]:
    """Addresses of the centroid, the residual and the document's end; the two weight bytes."""
    code = code_at(document[CODES], token, documents.code_bytes)
    return (  # type: ignore[return-value]
        address_of(documents.centroid_rows) + code * documents.centroid_rows.shape[1],
        document[RESIDUALS] + token * documents.residual_bytes,
        document[RESIDUALS] + document[LENGTH] * documents.residual_bytes,
        np.int64(read(document[WEIGHTS] + 2 * token, np.uint8)),
        np.int64(read(document[WEIGHTS] + 2 * token + 1, np.uint8)),
    )


@inner
def _buckets(address: int, end: int, width: int, shift: int, nbits: int) -> Any:
    if width % LANES == 0 or address + LANES <= end:
        packed = load(address, np.uint8)
    else:  # the mapped file may end here
        packed = load_first_bytes(address, end - address)
    return shift_right(packed, shift) & splat((1 << nbits) - 1, np.uint8)
