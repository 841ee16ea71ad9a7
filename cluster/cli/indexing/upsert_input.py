"""A corpus that is to be upserted: read once to check all of it, and again in batches."""

import logging
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

import numpy as np

from latefleet.api.errors import InvalidArgument
from latefleet.api.results import Document
from latefleet.api.writes import MAX_WRITE_BYTES, size_of
from latefleet.corpus.documents import Columns, read_folder, read_source
from latefleet.corpus.files import File, as_file
from latefleet.corpus.lines import BadRow, Scan, describe_line, refuse
from latefleet.corpus.sources import CorpusFile, find_sources
from latefleet.corpus.vectors import VectorsFolder, is_vectors_folder

_IDS_AT_ONCE = 256

log = logging.getLogger(__name__)


class NewCorpus:
    def __init__(self, paths: Sequence[str], columns: Columns) -> None:
        self._columns, self._dim = columns, 0
        tables = [path for path in paths if not is_vectors_folder(as_file(path))]
        self._sources = find_sources(tables)
        self._texts = [source for source in self._sources if source.is_text]
        self._folders = [
            VectorsFolder.open(path, columns.normalize) for path in paths if path not in tables
        ]
        for folder in self._folders:
            if not (folder.has_ids or folder.tables):
                raise InvalidArgument(
                    f"{folder.path} has no ids.txt, so its documents would replace those "
                    'numbered from "0"; write one id a line'
                )

    def check(self, on_bad_row: Callable[[BadRow], None] | None) -> int:
        """Returns the number of documents."""
        seen: set[str] = set()
        for where, document in self._read(on_bad_row or refuse):
            try:
                if (vectors := document.vectors) is not None and len(vectors):
                    self._dim = dim = self._dim or vectors.shape[1]
                    if vectors.shape[1] != dim:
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

    def check_names(self, held: Callable[[list[str]], Collection[str]]) -> None:
        """Catches text files that would duplicate or replace a document by accident.

        A text file's id is its path below the folder that was named, so naming another folder
        changes it. `held` returns those of some ids that the index has.
        """
        for start in range(0, len(self._texts), _IDS_AT_ONCE):
            longer: dict[str, tuple[CorpusFile, File]] = {}
            namesakes: dict[str, tuple[File, File]] = {}
            for source in self._texts[start : start + _IDS_AT_ONCE]:
                root = source.path
                for _ in PurePosixPath(source.name).parts:
                    root = root.parent
                folder = root = root.resolve()
                while folder != (folder := folder.parent):
                    id_ = f"{root.relative_to(folder)}/{source.name}"  # type: ignore[arg-type]
                    is_unicode = id_ == id_.encode(errors="replace").decode()
                    if is_unicode and not _is_local_file(root / id_):
                        longer[id_] = source, folder
                    if _is_local_file(folder / source.name):
                        namesakes[source.name] = source.path, folder / source.name
            if found := held(list(longer)):
                source, folder = longer[id_ := min(found)]
                raise InvalidArgument(
                    f"{source.path} would get the id {source.name!r}, but the index has it as "
                    f"{id_!r}; nothing was upserted. Upsert the folder {folder} instead, or "
                    f"delete {id_!r} first to change its id"
                )
            for id_ in sorted(held(list(namesakes))):
                path, namesake = namesakes[id_]
                log.warning(
                    "%s replaces the document %r, which may have come from %s; if it did, upsert "
                    "the folder that holds both",
                    path,
                    id_,
                    namesake,
                )

    def batches(self, most: int) -> Iterator[list[Document]]:
        batch: list[Document] = []
        size = 0
        for _, document in self._read(lambda row: None):
            if document.vectors is not None and not len(document.vectors):
                vectors = np.zeros((0, self._dim), np.float32) if self._dim else None
                document = replace(document, vectors=vectors)
            if batch and (len(batch) == most or size + size_of(document) > MAX_WRITE_BYTES):
                yield batch
                batch, size = [], 0
            batch.append(document)
            size += size_of(document)
        yield batch

    def _read(self, on_bad_row: Callable[[BadRow], None]) -> Iterator[tuple[str, Document]]:
        for source in self._sources:
            for row in read_source(source, self._columns, Scan(on_bad_row), with_vectors=True):
                yield describe_line(row.path, row.line), row.document
        for folder in self._folders:
            columns = (
                self._columns
                if folder.tables or not self._sources
                else Columns(normalize=self._columns.normalize)
            )
            for at, row in enumerate(read_folder(folder, columns, with_vectors=True)):
                yield f"{folder.path}, document {at}", row.document


def _is_local_file(file: File) -> bool:
    return isinstance(file, Path) and os.path.isfile(file)
