"""The mined examples of a run, as its workers read them."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from latefleet.storage.durable import replacing

# A document is named by its row in DOCUMENTS. An example's `documents` are one relevant document
# and then its negatives; a validation query's are its candidates. `grades` go with `relevant`.
DOCUMENTS = "documents.arrow"
VALIDATION = "validation.arrow"
TRAINING = "training.arrow"  # written last
_TEXTS = pa.schema({"text": pa.large_string()})
_ROWS = pa.large_list(pa.int64())
_QUERIES = pa.schema(
    {"query": pa.large_string(), "documents": _ROWS, "relevant": _ROWS, "grades": _ROWS}
    | {"own": pa.int64()}  # the document that is the query itself, if there is one
)
_BATCH_ROWS = 1024

Example = dict[str, Any]


def write_table(path: Path, rows: Iterator[dict[str, Any]]) -> None:
    schema = _TEXTS if path.name == DOCUMENTS else _QUERIES
    with replacing(path) as file, pa.ipc.new_file(file, schema) as writer:
        while batch := list(islice(rows, _BATCH_ROWS)):
            writer.write_batch(pa.RecordBatch.from_pylist(batch, schema))


class Examples:
    """Memory-mapped, so the workers of a node share one copy."""

    def __init__(self, folder: Path) -> None:
        documents, validation, self._training = (
            pa.ipc.open_file(pa.memory_map(str(folder / name))).read_all()
            for name in (DOCUMENTS, VALIDATION, TRAINING)
        )
        self._texts = documents["text"]
        self.validation: list[Example] = validation.to_pylist()

    def __len__(self) -> int:
        return len(self._training)

    def __getitem__(self, number: int) -> Example:
        return self._training.slice(number, 1).to_pylist()[0]

    def text(self, document: int) -> str:
        return self._texts[document].as_py()

    def batch(self, step: int, size: int, seed: int) -> list[int]:
        """The numbers of a step's examples. Each pass over them has an order of its own."""
        places = (divmod(place, len(self)) for place in range(step * size, (step + 1) * size))
        return [int(_order(len(self), seed, epoch)[place]) for epoch, place in places]


@lru_cache(maxsize=2)
def _order(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)
