"""`latefleet upsert`, `update`, `delete` and `compact`."""

from collections.abc import Iterator
from dataclasses import asdict
from itertools import islice
from json import loads
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from cluster.cli import options
from cluster.cli.indexing import corpus_options
from cluster.cli.target import delete_matching, held_ids, open_editor
from cluster.cli.terminal import print_json, print_note, print_table
from latefleet.api.errors import InvalidArgument
from latefleet.api.filters import Filter, parse_filter
from latefleet.api.writes import check_deletion, check_patches
from latefleet.client.credentials import ClientOptions

Batch = Annotated[int, Option(min=1, max=10_000, help="Documents in each write, which is atomic.")]


@options.calls_a_cluster
def upsert(
    target: options.Target,
    corpus: corpus_options.Corpus,
    batch: Batch = 256,
    id_column: corpus_options.IdColumn = None,
    text_column: corpus_options.TextColumn = None,
    title_column: corpus_options.TitleColumn = None,
    vectors_column: corpus_options.VectorsColumn = None,
    column_type: corpus_options.ColumnType = None,
    normalize_vectors: corpus_options.NormalizeVectors = False,
    skip_bad_rows: corpus_options.SkipBadRows = False,
    model: options.Model = None,
    json: options.Json = False,
    *,
    credentials: ClientOptions,
) -> None:
    """Add documents, and replace those whose ids exist. Safe to run again."""
    from cluster.cli.indexing.upsert_input import NewCorpus
    from cluster.runtime.progress import Progress
    from latefleet.corpus.documents import Columns

    editor = open_editor(target, credentials, model)
    names = id_column, text_column, title_column, vectors_column
    source = NewCorpus(corpus, Columns(*names, tuple(column_type or ()), normalize_vectors))
    count = source.check((lambda row: print_note(f"skipped: {row}")) if skip_bad_rows else None)
    source.check_names(lambda ids: held_ids(editor, ids))
    replaced = 0
    with Progress().stage("Upserting", "documents", count) as advance:
        for documents in source.batches(batch):
            result = editor.upsert(documents)
            replaced += result.existed
            for warning in result.warnings:
                print_note(warning)
            advance(len(documents))
    added = {"added": count - replaced, "replaced": replaced}
    _report({**added, "generation": result.generation, "documents": result.documents}, json)


@options.calls_a_cluster
def update(
    target: options.Target,
    file: Annotated[
        Path, Argument(help='JSON Lines, each as {"id": "a", "metadata": {"year": 2027}}.')
    ],
    batch: Batch = 1_000,
    json: options.Json = False,
    *,
    credentials: ClientOptions,
) -> None:
    """Change documents' metadata. Objects are merged, and a null removes its key."""
    if not (count := _check_patches(file)):
        raise InvalidArgument(f"{file} holds no updates")
    editor, patches, updated = open_editor(target, credentials), _read_patches(file), 0
    while some := list(islice(patches, batch)):
        result = editor.update(patch for _, patch in some)
        updated += result.existed
        for warning in result.warnings:
            print_note(warning)
    changed = {"updated": updated, "unknown": count - updated}
    _report({**changed, "generation": result.generation, "documents": result.documents}, json)


def _check_patches(file: Path) -> int:
    from latefleet.corpus.lines import BadRow

    if file.exists() and not file.is_file():
        raise InvalidArgument(f"{file} is read twice, to check it first; give a plain file")
    seen: set[str] = set()
    for line, patch in _read_patches(file):
        try:
            [checked] = check_patches([patch])
        except InvalidArgument as error:
            cause = str(error).partition(" of the batch: ")[2] or str(error)
            raise BadRow(file, line, f"{cause}; nothing was updated") from None
        if checked.id in seen:
            raise BadRow(file, line, f"duplicate id {checked.id!r}; nothing was updated")
        seen.add(checked.id)
    return len(seen)


def _read_patches(file: Path) -> Iterator[tuple[int, Any]]:
    from latefleet.corpus.lines import BadRow, read_lines

    for number, line in read_lines(file):
        try:
            if line.strip():
                yield number, loads(line)
        except (ValueError, RecursionError) as error:
            raise BadRow(file, number, f"this is not valid JSON: {error}") from None


@options.calls_a_cluster
def delete(
    target: options.Target,
    ids: Annotated[list[str] | None, Argument(metavar="ID...")] = None,
    ids_file: Annotated[Path | None, Option(help="One id on each line.")] = None,
    filter: options.FilterJson = None,
    json: options.Json = False,
    *,
    credentials: ClientOptions,
) -> None:
    """Delete documents, all at once. An unknown id is counted, and is no error."""
    if (wanted := options.listed_ids(ids, ids_file)) is None and filter is None:
        raise InvalidArgument("name the ids to delete, or give --ids-file or --filter")
    doomed = check_deletion(wanted, None if filter is None else parse_filter(filter) or {})
    editor = open_editor(target, credentials)
    if isinstance(doomed, Filter):
        result = delete_matching(editor, doomed)
        deleted = {"deleted": result.existed}
    else:
        result = editor.delete(doomed)
        deleted = {"deleted": result.existed, "unknown": len(set(doomed)) - result.existed}
    _report({**deleted, "generation": result.generation, "documents": result.documents}, json)


@options.calls_a_cluster
def compact(
    target: options.Target,
    drop_previous: Annotated[
        bool, Option("--drop-previous", help="Give up what `switch --back` would return to.")
    ] = False,
    model: options.Model = None,
    json: options.Json = False,
    *,
    credentials: ClientOptions,
) -> None:
    """Merge small segments, drop deleted documents, and remove files that no reader needs."""
    editor = open_editor(target, credentials, model)
    _report(asdict(editor.compact(drop_previous=drop_previous)), json)


def _report(report: dict[str, Any], json: bool) -> None:
    if advice := report.get("advice"):
        print_note(advice)
    if json:
        print_json(report)
    else:
        print_table(each for each in report.items() if each[0] != "advice")
