"""From the files, folders and globs that a user names to the files to read, in a fixed order."""

import glob
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import NoReturn

from latefleet.corpus.records import TABLE_READERS, format_of
from latefleet.corpus.vectors import is_vectors_folder
from latefleet.errors import InvalidArgument

TEXT_FORMATS = (".txt", ".text", ".md", ".markdown", ".rst")
_FORMATS = (*TABLE_READERS, *TEXT_FORMATS)
_NOTES = {"readme", "license", "licence", "source"}  # what lies beside a data set's tables

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Source:
    path: Path
    name: str  # the path below the folder or glob that led here: a text file's id

    @property
    def is_text(self) -> bool:
        return format_of(self.path) in TEXT_FORMATS


def find_sources(paths: Sequence[Path]) -> list[Source]:
    sources: dict[Path, Source] = {}
    for path in map(Path, paths):
        for source in _expand(path):
            sources.setdefault(source.path.resolve(), source)
    return list(sources.values())


def _expand(path: Path) -> list[Source]:
    if os.path.exists(path):
        root = path if path.is_dir() else path.parent
        matches = [path]
    elif glob.escape(str(path)) != str(path):
        root = Path(*takewhile(lambda part: glob.escape(part) == part, path.parts))
        matches = sorted(map(Path, glob.glob(str(path), recursive=True)))
        if not matches:
            raise InvalidArgument(f"no file matches {path}")
    else:
        raise InvalidArgument(f"{path} does not exist")
    files = [file for match in matches for file in _files(match)]
    return [Source(file, file.relative_to(root).as_posix()) for file in files]


def _files(path: Path) -> list[Path]:
    if path.is_dir():
        return _folder_files(path)
    if format_of(path) not in _FORMATS:
        raise InvalidArgument(
            f"cannot tell the format of {path}; its name must end in {', '.join(_FORMATS)}, "
            "with .gz after that if it is gzipped"
        )
    if not path.is_file():
        raise InvalidArgument(f"{path} is not a regular file; save its content to one")
    return [path]


def _folder_files(folder: Path) -> list[Path]:
    if is_vectors_folder(folder):
        raise InvalidArgument(f"{folder} is a vectors folder; it cannot be read as text")
    files = _walk(folder)
    tables = [file for file in files if format_of(file) in TABLE_READERS]
    texts = [file for file in files if format_of(file) in TEXT_FORMATS]
    if tables:
        texts = [file for file in texts if _stem(file) not in _NOTES]

    def top(file: Path) -> str:
        return _stem(Path(file.relative_to(folder).parts[0]))

    choose = f"name the files to index, or give a glob such as '{folder}/**/*"
    if queries := [file for file in tables if {top(file), _stem(file)} & {"queries", "qrels"}]:
        if corpus := [file for file in tables if top(file) == "corpus"]:  # BEIR's layout
            return corpus
        raise InvalidArgument(
            f"{queries[0]} seems to hold queries or judgments, not documents; "
            f"name the files in {folder} to index"
        )
    if tables and texts:
        raise InvalidArgument(
            f"{folder} holds both tables ({tables[0].name}) and text files ({texts[0].name}); "
            f"{choose}{texts[0].suffix}'"
        )
    if not tables and not texts:
        raise InvalidArgument(f"{folder} holds no file that ends in {', '.join(_FORMATS)}")
    if others := [file for file in files if format_of(file) not in _FORMATS]:
        log.warning("Left out %d files of other formats, such as %r", len(others), str(others[0]))
    return tables or texts


def _walk(folder: Path) -> list[Path]:
    """The files below a folder, except hidden ones and those in folders reached by a link."""

    def refuse(error: OSError) -> NoReturn:
        raise InvalidArgument(f"cannot read {error.filename}: {error.strerror}")

    files = []
    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(file for file in files if file.is_file())


def _stem(path: Path) -> str:
    return path.name.lower().partition(".")[0]
