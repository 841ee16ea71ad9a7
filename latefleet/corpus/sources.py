"""Expands the files, folders and globs that a user names into files to read, in a fixed order."""

import glob
import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import NoReturn, TypeVar

from latefleet.api.errors import InvalidArgument
from latefleet.corpus.files import File, Remote, as_file, format_of
from latefleet.corpus.records import TABLE_READERS
from latefleet.corpus.vectors import ARRAYS
from latefleet.index.history import generations
from latefleet.index.manifest import MANIFESTS, WORK

TEXT_FORMATS = (".txt", ".text", ".md", ".markdown", ".rst")
_FORMATS = (*TABLE_READERS, *TEXT_FORMATS)
_NOTES = {"readme", "license", "licence", "source"}  # what lies beside a data set's tables
_IN_INDEX = re.compile(rf"(?:^|/)(?:{MANIFESTS}/[0-9]{{20}}\.json$|{re.escape(WORK)}/)")

AnyFile = TypeVar("AnyFile", Path, Remote)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CorpusFile:
    path: File
    name: str  # the path below the folder or glob that led here: a text file's id

    @property
    def is_text(self) -> bool:
        return format_of(self.path) in TEXT_FORMATS


def find_sources(paths: Sequence[str | File]) -> list[CorpusFile]:
    found: dict[File, CorpusFile] = {}
    for path in map(as_file, paths):
        for source in _expand(path) if isinstance(path, Path) else _expand_remote(path):
            # A text file's name is its id, so a link to one is another document.
            file = source.path
            key = file.parent.resolve() / file.name if source.is_text else file.resolve()
            found.setdefault(key, source)
    sources = list(found.values())
    if len(sources) == 1 and sources[0].is_text:
        log.warning("Reading %r as one document; a table needs .tsv or .csv", sources[0].name)
    return sources


def _expand(path: Path) -> list[CorpusFile]:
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
    return [CorpusFile(file, file.relative_to(root).as_posix()) for file in files]


def _expand_remote(path: Remote) -> list[CorpusFile]:
    parts = PurePosixPath(path.key).parts
    fixed = list(takewhile(lambda part: glob.escape(part) == part, parts))
    root = Remote(path.bucket, "/".join(fixed))
    try:
        if path.suffix and path.is_file():
            return [CorpusFile(_of_known_format(path), path.name)]
        objects = root.walk()
    except OSError as error:
        raise InvalidArgument(f"cannot read {path}: {error.strerror}") from None
    names = {file: file.relative_to(root) for file in objects}
    signs = filter(None, (_IN_INDEX.search(str(name)) for name in names.values()))
    indexes = {PurePosixPath(sign.string[: sign.start()]) for sign in signs}
    if PurePosixPath() in indexes:
        raise InvalidArgument(f"{root} is an index; name the corpus to read instead")
    matches: dict[Remote, list[Remote]] = {}  # an object or a prefix, and the objects it stands for
    for file, name in sorted(names.items(), key=lambda item: item[1]):
        if any(map(_is_hidden, name.parts)) or indexes.intersection(name.parents):
            continue
        depth = _matching_depth(name.parts, parts[len(fixed) :])
        if depth is not None:
            match = Remote(root.bucket, "/".join([*fixed, *name.parts[:depth]]))
            matches.setdefault(match, []).append(file)
    if not matches:
        raise InvalidArgument(
            f"{path} does not exist" if root == path else f"no file matches {path}"
        )
    return [
        CorpusFile(file, str(names[file]))
        for match, files in matches.items()
        for file in ([_of_known_format(files[0])] if files == [match] else _choose(match, files))
    ]


def _matching_depth(parts: Sequence[str], pattern: Sequence[str]) -> int | None:
    """The fewest leading parts of a name that a glob's parts match, if any do."""
    depths = {0}
    for wanted in pattern:
        if wanted == "**":
            depths = set(range(min(depths, default=len(parts)), len(parts)))
        else:
            depths = {at + 1 for at in depths if at < len(parts) and fnmatchcase(parts[at], wanted)}
    return min(depths, default=None)


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [_readable(_of_known_format(path))]
    if generations(path):
        raise InvalidArgument(f"{path} is an index; name the corpus to read instead")
    return [_readable(file) for file in _choose(path, _walk(path))]


def _of_known_format(path: AnyFile) -> AnyFile:
    if format_of(path) not in _FORMATS:
        raise InvalidArgument(
            f"cannot tell the format of {path}; its name must end in {', '.join(_FORMATS)}, "
            "with .gz after that if it is gzipped"
        )
    return path


def _readable(path: Path) -> Path:
    if path.is_file():
        return path
    if path.is_symlink() and not path.exists():
        raise InvalidArgument(f"{path} is a broken link; restore what it points to, or remove it")
    raise InvalidArgument(f"{path} is not a regular file; save its content to one")


def _choose(folder: AnyFile, files: list[AnyFile]) -> list[AnyFile]:
    """The corpus among the files below a folder."""
    tables = [file for file in files if format_of(file) in TABLE_READERS]
    texts = [file for file in files if format_of(file) in TEXT_FORMATS]
    encoded = sorted({file.parent for file in files if file.name in ARRAYS})
    if encoded and (not tables or folder in encoded):
        raise InvalidArgument(
            f"{encoded[0]} is a vectors folder, which cannot be read as text; "
            "name each vectors folder by its own path, or choose the text files with a glob"
        )
    if encoded:
        log.warning(
            "Left out the vectors folder %r; to use it, move the table into it and name it",
            str(encoded[0]),
        )
    if tables:
        texts = [file for file in texts if _stem(file) not in _NOTES and file.parent not in encoded]

    def top(file: AnyFile) -> str:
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
    if _is_hidden(folder.name) or _is_index(folder):
        return False
    if folder.is_symlink():
        log.warning("Left out %r, a link to a folder; name it to index it", str(folder))
        return False
    return True


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "__MACOSX"))


def _is_index(path: Path) -> bool:
    """Whether it is an index, even half built. Its .json files must not be read as a corpus."""
    is_committed = os.path.isdir(path / MANIFESTS) and bool(generations(path))
    return is_committed or os.path.isdir(path / WORK)


def _stem(path: File) -> str:
    return path.name.lower().partition(".")[0]
