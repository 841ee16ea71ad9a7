"""Pins a build's model and checks it against the corpus, without loading it."""

import json
from collections.abc import Callable
from dataclasses import dataclass

from cluster.build.corpus import Corpus
from latefleet.encoder.spec import DEFAULT_MODEL, EncoderSpec
from latefleet.errors import InvalidArgument
from latefleet.index.checksums import new_hash


@dataclass(frozen=True, slots=True)
class Model:
    dim: int
    spec: EncoderSpec | None = None
    count_vectors: Callable[[str], int] | None = None  # None when the corpus is vectors
    worker_bytes: int = 0  # what loading it adds to a worker

    @property
    def identity(self) -> str | None:
        """Differs when the weights or the conventions do."""
        if self.spec is None:
            return None
        digest = new_hash(json.dumps(self.spec.to_json()).encode()).hexdigest()
        return f"{self.spec.name} ({digest[:12]})"


def pin_model(name: str | None, truncate: int | None, corpus: Corpus) -> Model:
    if corpus.folders and truncate is not None:
        raise InvalidArgument(
            f"--truncate cuts text before it is encoded, but {corpus.folders[0].path} holds "
            "vectors; leave it out"
        )
    if corpus.folders and name is None:
        return Model(corpus.folders[0].dim)

    from latefleet.encoder import checkpoint, hub
    from latefleet.encoder.tokenization import Tokenizer

    spec = checkpoint.resolve(DEFAULT_MODEL if name is None else name)
    if corpus.folders:
        if corpus.folders[0].dim != spec.dim:
            raise InvalidArgument(
                f"{corpus.folders[0].path} has vectors of dimension {corpus.folders[0].dim}, but "
                f"model {spec.name!r} makes {spec.dim}; name the model that encoded them"
            )
        return Model(spec.dim, spec)
    files = checkpoint.locate(spec)
    tokenizer = Tokenizer(spec, files)

    def count_vectors(text: str) -> int:
        return tokenizer.count_vectors([text], truncate)[0]

    count_vectors("")  # refuses a `truncate` that the model cannot use
    # Loading holds the stored weights and the converted ones at once.
    return Model(spec.dim, spec, count_vectors, 2 * files.file(*hub.WEIGHTS).stat().st_size)
