"""`latefleet upsert`, `delete` and `compact`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from cluster.cli import options
from cluster.cli.indexing import corpus_options
from cluster.cli.target import held_ids, open_editor
from cluster.cli.terminal import print_json, print_note, print_table
from latefleet.api.errors import InvalidArgument
from latefleet.client.credentials import ClientOptions


@options.calls_a_cluster
def upsert(
    target: options.Target,
    corpus: corpus_options.Corpus,
    batch: Annotated[
        int, Option(min=1, max=10_000, help="Documents in each write, which is atomic.")
    ] = 256,
    id_column: corpus_options.IdColumn = None,
    text_column: corpus_options.TextColumn = None,
    title_column: corpus_options.TitleColumn = None,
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
    source = NewCorpus(corpus, Columns(id_column, text_column, title_column))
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
def delete(
    target: options.Target,
    ids: Annotated[list[str] | None, Argument(metavar="ID...")] = None,
    ids_file: Annotated[Path | None, Option(help="One id on each line.")] = None,
    json: options.Json = False,
    *,
    credentials: ClientOptions,
) -> None:
    """Delete documents, all at once. An unknown id is counted, and is no error."""
    if (wanted := options.listed_ids(ids, ids_file)) is None:
        raise InvalidArgument("name the ids to delete, or give --ids-file")
    editor = open_editor(target, credentials)
    result = editor.delete(wanted)
    deleted = {"deleted": result.existed, "unknown": len(set(wanted)) - result.existed}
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
