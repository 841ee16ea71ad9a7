"""A corpus that is to be upserted: read once to check all of it, and again in batches."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from latefleet.corpus.documents import Columns, read_documents
from latefleet.corpus.files import as_file
from latefleet.corpus.lines import BadRow, place, refuse
from latefleet.corpus.vectors import VectorsFolder, is_vectors_folder
from latefleet.errors import InvalidArgument
from latefleet.index.codec import check_unit_vectors
from latefleet.results import Document
from latefleet.writes import MAX_WRITE_BYTES, check_document, size_of


class NewCorpus:
    def __init__(self, paths: Sequence[str], columns: Columns) -> None:
        self._columns = columns
        self._tables = [path for path in paths if not is_vectors_folder(as_file(path))]
        self._folders = [VectorsFolder.open(path) for path in paths if path not in self._tables]
        for folder in self._folders:
            if not (folder.path / "ids.txt").is_file():
                raise InvalidArgument(
                    f"{folder.path} has no ids.txt, so its documents would replace those "
                    'numbered from "0"; write one id a line'
                )

    def check(self, on_bad_row: Callable[[BadRow], None] | None) -> int:
        """Returns the number of documents."""
        seen: set[str] = set()
        dim = None
        for where, document in self._read(on_bad_row or refuse):
            try:
                if (vectors := check_document(document).vectors) is not None:
                    check_unit_vectors(vectors)
                    if vectors.shape[1] != (dim := dim or vectors.shape[1]):
                        raise InvalidArgument(
                            f"its vectors have dimension {vectors.shape[1]}, and earlier ones {dim}"
                        )
                if size_of(document) > MAX_WRITE_BYTES:
                    raise InvalidArgument(f"it is over {MAX_WRITE_BYTES // 2**20} MiB; split it")
                if document.id in seen:
                    raise InvalidArgument(f"duplicate id {document.id!r}")
            except InvalidArgument as error:
                raise InvalidArgument(f"{where}: {error}; nothing was upserted") from None
            seen.add(document.id)
        if not seen:
            raise InvalidArgument("the corpus holds no documents")
        return len(seen)

    def batches(self, most: int) -> Iterator[list[Document]]:
        batch: list[Document] = []
        size = 0
        for _, document in self._read(lambda row: None):
            if batch and (len(batch) == most or size + size_of(document) > MAX_WRITE_BYTES):
                yield batch
                batch, size = [], 0
            batch.append(document)
            size += size_of(document)
        yield batch

    def _read(self, on_bad_row: Callable[[BadRow], None]) -> Iterator[tuple[str, Document]]:
        if self._tables:
            for row in read_documents(self._tables, self._columns, on_bad_row, with_vectors=True):
                yield place(row.path, row.line), row.document
        for folder in self._folders:
            for at, id_ in enumerate(folder.ids()):
                vectors = np.asarray(folder.vectors[folder.offsets[at] : folder.offsets[at + 1]])
                yield f"{folder.path}, document {at}", Document(id_, vectors=vectors)
