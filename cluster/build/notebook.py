"""`latefleet.build`: from documents in Python to a searcher, in one call."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from cluster.build.driver import build_index
from cluster.build.sources.memory import SpooledDocuments
from cluster.build.sources.stream import Stream
from coordinator import Searcher
from latefleet.api.errors import InvalidArgument
from latefleet.corpus.documents import Columns


def build(
    documents: Iterable[Any] | Path | Stream,
    index: str | Path,
    *,
    model: str | None = None,
    nbits: int | None = None,
    truncate: int | None = None,
    pool: int | None = None,
    seed: int = 0,
    id_column: str | None = None,
    text_column: str | None = None,
    title_column: str | None = None,
    vectors_column: str | None = None,
    normalize_vectors: bool = False,
    skip_bad_rows: bool = False,
    allow_unknown_tokens: bool = False,
    overwrite: bool = False,
    since: int | None = None,
    discard_writes: bool = False,
    device: str = "auto",
    ray_address: str | None = None,
) -> Searcher:
    """Builds an index, or resumes building it, and returns a searcher for it.

    `documents` is a list or an iterator of strings, dicts or Documents; a DataFrame; a Path or a
    list of them; or a Stream. A document without an id gets its position. The other arguments are
    the flags of `latefleet build`.
    """
    is_many = isinstance(documents, Iterable | os.PathLike | Stream) or hasattr(
        documents, "columns"
    )
    if not is_many or isinstance(documents, str | bytes | Mapping):
        raise InvalidArgument(
            f"documents must be a list of them, or a pathlib.Path for files, not {documents!r:.60}"
        )
    columns = Columns(id_column, text_column, title_column, vectors_column, (), normalize_vectors)
    with TemporaryDirectory(prefix="latefleet-") as spool, _naming_keywords():
        source = documents if isinstance(documents, Stream) else _files(documents)
        if not source:
            source, columns = SpooledDocuments(documents, columns, Path(spool)), Columns()  # type: ignore[arg-type]
        build_index(
            source,
            index,
            model=model,
            nbits=nbits,
            truncate=truncate,
            pool=pool,
            seed=seed,
            columns=columns,
            skip_bad_rows=skip_bad_rows,
            allow_unknown_tokens=allow_unknown_tokens,
            overwrite=overwrite,
            since=since,
            discard_writes=discard_writes,
            device=device,
            ray_address=ray_address,
        )
    return Searcher.open(index)


def _files(documents: Any) -> list[Path]:
    given = documents if isinstance(documents, list | tuple) else [documents]
    return list(map(Path, given)) if all(isinstance(each, os.PathLike) for each in given) else []


@contextmanager
def _naming_keywords() -> Iterator[None]:
    """Errors advise flags of the command, which are keywords here."""

    def keyword(flag: re.Match[str]) -> str:
        if (name := flag[1].replace("-", "_")) not in (defaults := build.__kwdefaults__ or {}):
            return flag[0]
        return f"{name}=True" if defaults[name] is False else f"{name}=..."

    try:
        yield
    except InvalidArgument as error:
        raise InvalidArgument(re.sub(r"(?<= )--([a-z-]+)", keyword, str(error))) from None
