"""From the files, folders and globs that a user names to the files to read, in a fixed order."""

import glob
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import NoReturn

from latefleet.corpus.records import TABLE_READERS, format_of
from latefleet.corpus.vectors import is_vectors_folder
from latefleet.errors import InvalidArgument
from latefleet.index.manifest import MANIFESTS, WORK, generations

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
    if os.path.lexists(path):
        root = path if path.is_dir() else path.parent
        matches = [path]
    elif glob.escape(str(path)) != str(path):
        root = Path(*takewhile(lambda part: glob.escape(part) == part, path.parts))
        is_index = cache(_is_index)
        matches = [
            match
            for match in sorted(map(Path, glob.glob(str(path), recursive=True)))
            if not any(is_index(each) for each in (match, *match.parents) if root in each.parents)
        ]
        if not matches:
            raise InvalidArgument(f"no file matches {path}")
    else:
        raise InvalidArgument(f"{path} does not exist")
    files = [file for match in matches for file in _files(match)]
    return [Source(file, file.relative_to(root).as_posix()) for file in files]


def _files(path: Path) -> list[Path]:
    if path.is_dir():
        return [_readable(file) for file in _folder_files(path)]
    if format_of(path) not in _FORMATS:
        raise InvalidArgument(
            f"cannot tell the format of {path}; its name must end in {', '.join(_FORMATS)}, "
            "with .gz after that if it is gzipped"
        )
    return [_readable(path)]


def _readable(path: Path) -> Path:
    if path.is_file():
        return path
    if path.is_symlink() and not path.exists():
        raise InvalidArgument(f"{path} is a broken link; restore what it points to, or remove it")
    raise InvalidArgument(f"{path} is not a regular file; save its content to one")


def _folder_files(folder: Path) -> list[Path]:
    if generations(folder):
        raise InvalidArgument(f"{folder} is an index; name the corpus to read instead")
    files = _walk(folder)
    tables = [file for file in files if format_of(file) in TABLE_READERS]
    texts = [file for file in files if format_of(file) in TEXT_FORMATS]
    encoded = sorted(filter(is_vectors_folder, {file.parent for file in files}))
    if encoded and (not tables or folder in encoded):
        raise InvalidArgument(
            f"{encoded[0]} is a vectors folder, which cannot be read as text; "
            "name each vectors folder by its own path, or choose the text files with a glob"
        )
    if tables:
        texts = [file for file in texts if _stem(file) not in _NOTES and file.parent not in encoded]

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
    """The files below a folder, except hidden ones and those in an index or a linked folder."""

    def refuse(error: OSError) -> NoReturn:
        raise InvalidArgument(f"cannot read {error.filename}: {error.strerror}")

    files = []
    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = [name for name in folders if _is_entered(Path(parent, name))]
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(files)


def _is_entered(folder: Path) -> bool:
    if folder.name.startswith((".", "__MACOSX")) or _is_index(folder):
        return False
    if folder.is_symlink():
        log.warning("Left out %r, a link to a folder; name it to index it", str(folder))
        return False
    return True


def _is_index(path: Path) -> bool:
    """Whole or half built. One that is kept beside its corpus holds .json files of its own."""
    is_committed = os.path.isdir(path / MANIFESTS) and bool(generations(path))
    return is_committed or os.path.isdir(path / WORK)


def _stem(path: Path) -> str:
    return path.name.lower().partition(".")[0]
