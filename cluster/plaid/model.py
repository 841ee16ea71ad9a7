"""Pins the model of a colbert-ai index, and checks that it and the collection made the vectors."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cluster.plaid.reader import METADATA, PlaidIndex
from latefleet.api.errors import InvalidArgument, LatefleetError
from latefleet.corpus.columns import excerpt
from latefleet.corpus.documents import Row
from latefleet.encoder import checkpoint, colbert_ai
from latefleet.encoder.encoder import Encoder
from latefleet.encoder.spec import EncoderSpec

_CHECKED_TOKENS = 300
_TIE = 0.002  # of a mean cosine
_HUB_CACHE = re.compile(r"(?:^|/)models--([^/]+)/snapshots/([0-9a-f]{40})/?$")
_OTHERWISE = "pass --model with the model that encoded it, or --no-model to search with vectors"


def pin_model(plaid: PlaidIndex, name: str | None) -> EncoderSpec:
    """The model `name` or else the index's own, with the conventions that the index records."""
    spec = _recorded_model(plaid) if name is None else checkpoint.resolve(name)
    if spec.dim != plaid.dim:
        raise InvalidArgument(
            f"{plaid.folder} has vectors of dimension {plaid.dim}, but model {spec.name!r} "
            f"makes {spec.dim}; {_OTHERWISE}"
        )
    conventions: dict[str, Any] = {}
    for theirs, (ours, kind) in colbert_ai.CONVENTIONS.items():
        if (value := plaid.config.get(theirs)) is None:
            continue
        if type(value) is not kind:
            raise InvalidArgument(
                f"{plaid.folder / METADATA} gives {theirs} as {excerpt(value)}; it should be a "
                f"value like {getattr(spec, ours)!r}"
            )
        conventions[ours] = value
    return replace(spec, **conventions)


def _recorded_model(plaid: PlaidIndex) -> EncoderSpec:
    name = plaid.config.get("checkpoint")
    if not isinstance(name, str) or not name:
        raise InvalidArgument(f"{plaid.folder} does not name its model; {_OTHERWISE}")
    if cached := _HUB_CACHE.search(name):  # under its hub name, every machine can find it
        name = f"{cached[1].replace('--', '/')}@{cached[2]}"
    try:
        return checkpoint.resolve(name)
    except LatefleetError as error:
        raise InvalidArgument(
            f"cannot load the model that {plaid.folder} names ({error}); {_OTHERWISE}"
        ) from None


def check_pairing(
    spec: EncoderSpec, truncate: int | None, rows: Sequence[Row], stored: Sequence[np.ndarray]
) -> None:
    """Each row's text, once encoded, should be most like its own stored vectors."""
    encoder = Encoder(spec)
    encoder.warm()  # refuses conventions that no query could be encoded with
    texts = [row.document.text for row in rows]
    cut = min(truncate or _CHECKED_TOKENS, _CHECKED_TOKENS)
    encoded = encoder.encode_documents(texts, cut, keep_unreadable=True)
    wrong = []
    for own, (row, vectors) in enumerate(zip(rows, encoded, strict=True)):
        similarity = [(vectors @ each.T).max(axis=1).mean() for each in stored]
        if similarity[own] < max(similarity) - _TIE:
            wrong.append(row)
    if len(wrong) > len(rows) / 4:
        raise InvalidArgument(
            f"{len(wrong)} of {len(rows)} sampled documents, such as {wrong[0].path} line "
            f"{wrong[0].line}, do not match their vectors; give the collection in the order in "
            f"which it was indexed, and check that {spec.name!r} is the model that encoded it"
        )
