"""Pins a build's model to exact weights, and checks that it suits the corpus and the index."""

from contextlib import suppress
from dataclasses import dataclass

from cluster.build.scan.corpus import Corpus
from latefleet.api.errors import DamagedIndex, InvalidArgument
from latefleet.encoder.spec import EncoderSpec
from latefleet.index.building import IndexSettings
from latefleet.index.history import generations
from latefleet.index.manifest import Manifest, read_manifest
from latefleet.storage.checksums import json_digest
from latefleet.storage.store import Store

WORKER_BYTES = 2**29  # a worker's memory, apart from the model
MAX_POOL = 64
MOST_UNKNOWN = 0.2  # the share of a corpus's tokens that may be unknown to the model


@dataclass(frozen=True, slots=True)
class PinnedModel:
    dim: int
    spec: EncoderSpec | None = None
    encodes: bool = False  # the documents that come without vectors
    worker_bytes: int = WORKER_BYTES

    @property
    def identity(self) -> str | None:
        """A name that changes whenever the weights or the encoding settings do."""
        return f"{self.spec.name} ({json_digest(self.spec.to_json(), 12)})" if self.spec else None


def newest_manifest(store: Store) -> Manifest | None:
    """None if there is no index, or if its newest manifest is damaged."""
    with suppress(DamagedIndex):
        if committed := generations(store):
            return read_manifest(store, committed[-1])
    return None


def resolve_model(name: str) -> EncoderSpec:
    from latefleet.encoder.checkpoint import resolve  # a build from vectors does without

    return resolve(name)


def pin_model(spec: EncoderSpec | None, settings: IndexSettings, corpus: Corpus) -> PinnedModel:
    """Checks the settings and the corpus against the model, without loading its weights."""
    if not 1 <= settings.pool <= MAX_POOL:
        raise InvalidArgument(f"--pool must be from 1 to {MAX_POOL}, not {settings.pool}")
    encodes = spec is not None and not (corpus.given or corpus.folders)
    if not encodes and settings.truncate is not None:
        raise InvalidArgument(
            f"--truncate cuts text before it is encoded, but {corpus.name} holds vectors; leave it "
            "out"
        )
    if spec is None:
        return PinnedModel(corpus.dim)

    from latefleet.encoder import checkpoint, hub
    from latefleet.encoder.tokenization import Tokenizer

    files = checkpoint.locate(spec)
    Tokenizer(spec, files).split("", settings.truncate)  # refuses a bad --truncate
    if corpus.dim not in (0, spec.dim):
        raise InvalidArgument(
            f"{corpus.name} has vectors of dimension {corpus.dim}, but model {spec.name!r} makes "
            f"{spec.dim}; name the model that encoded them"
        )
    if not encodes:
        return PinnedModel(spec.dim, spec)
    # Loading holds the stored weights and the converted ones at once.
    weights = 2 * files.file(*hub.WEIGHTS).stat().st_size
    return PinnedModel(spec.dim, spec, True, WORKER_BYTES + weights)


def unknown_share(unknown: float, tokens: float) -> float:
    return round(unknown / tokens, 4) if tokens else 0.0


def check_unknown(share: float | None, is_allowed: bool) -> None:
    if share is not None and share > MOST_UNKNOWN and not is_allowed:
        raise InvalidArgument(
            f"the model does not know {share:.1%} of the corpus's tokens, and no search could find "
            "them; pass --model with one for the corpus's language, or --allow-unknown-tokens "
            "to go on"
        )


def check_encodable(vectors: int) -> None:
    if not vectors:
        raise InvalidArgument(
            "no document has any text that the model can read; check --text-column, or pass "
            "--model with one for the corpus's language"
        )
