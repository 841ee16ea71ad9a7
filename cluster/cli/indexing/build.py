"""`latefleet build`"""

import os
from dataclasses import asdict
from typing import Annotated, Any, Literal

import typer

from cluster.cli import options
from cluster.cli.indexing import corpus_options
from cluster.cli.indexing.build_report import print_remarks, print_report
from cluster.cli.indexing.corpus_options import DiscardWrites, NewIndex, Since
from cluster.cli.indexing.jobs import submit_build
from cluster.cli.messages import interruptible
from latefleet.api.errors import InvalidArgument

_NOT_JOB_FLAGS = ("corpus", "submit", "detach", "json")


def build(
    context: typer.Context,
    corpus: corpus_options.Corpus,
    index: NewIndex,
    model: Annotated[
        str | None,
        typer.Option(
            help="A hub name or folder. Text uses colbert-ir/colbertv2.0 by default; vectors have "
            "no model, and so take no text queries, unless one is named."
        ),
    ] = None,
    nbits: Annotated[
        int | None,
        typer.Option(help="Residual bits a dimension: 1, 2 or 4. Default: the index's, or 2."),
    ] = None,
    truncate: Annotated[
        int | None,
        typer.Option(help="Encode only each document's first N tokens.", metavar="N"),
    ] = None,
    pool: Annotated[
        int | None,
        typer.Option(
            help="Merge a passage's similar vectors, to 1 in N. Default: the index's, or 1.",
            metavar="N",
        ),
    ] = None,
    seed: Annotated[int, typer.Option(help="The same input and seed give the same index.")] = 0,
    id_column: corpus_options.IdColumn = None,
    text_column: corpus_options.TextColumn = None,
    title_column: corpus_options.TitleColumn = None,
    vectors_column: corpus_options.VectorsColumn = None,
    column_type: corpus_options.ColumnType = None,
    normalize_vectors: corpus_options.NormalizeVectors = False,
    skip_bad_rows: corpus_options.SkipBadRows = False,
    allow_unknown_tokens: Annotated[
        bool,
        typer.Option(
            "--allow-unknown-tokens",
            help="Go on though the model does not know over a fifth of the corpus's tokens.",
        ),
    ] = False,
    dry_run: Annotated[
        bool,
        typer.Option("--dry-run", help="Check the corpus and project the cost; write nothing."),
    ] = False,
    overwrite: Annotated[
        bool,
        typer.Option(
            "--overwrite",
            help="Replace an index with a new generation, or an unfinished build that differs.",
        ),
    ] = False,
    since: Since = None,
    discard_writes: DiscardWrites = False,
    device: Annotated[
        Literal["auto", "cpu", "cuda"],
        typer.Option(help="Where to encode, cluster and compress. auto uses Ray's free GPUs."),
    ] = "auto",
    ray_address: Annotated[
        str | None, typer.Option(help="Build on this Ray cluster instead of a private one.")
    ] = None,
    submit: Annotated[
        str | None,
        typer.Option(help="Run as a job of the Ray Jobs server at this URL.", metavar="JOBS_URL"),
    ] = None,
    detach: Annotated[
        bool, typer.Option("--detach", help="With --submit, return once the job is submitted.")
    ] = False,
    json: options.Json = False,
) -> None:
    """Build an index from a corpus or an index. Run again after an interruption, it resumes."""
    if submit is not None:
        if ray_address is not None:
            raise InvalidArgument(
                "a job runs on its Jobs server's cluster; leave out --ray-address"
            )
        arguments = _job_arguments(context.params | {"index": _absolute(index)})
        submit_build(submit, arguments, _absolute(index), detach, json)
        return
    if detach:
        raise InvalidArgument("--detach leaves a job running, so it needs --submit JOBS_URL")
    from cluster.build.driver import build_index
    from cluster.build.model import check_unknown
    from cluster.build.preview import preview_build
    from latefleet.corpus.documents import Columns

    shared: dict[str, Any] = {
        "model": model,
        "nbits": nbits,
        "truncate": truncate,
        "pool": pool,
        "columns": Columns(
            id_column,
            text_column,
            title_column,
            vectors_column,
            tuple(column_type or ()),
            normalize_vectors,
        ),
        "overwrite": overwrite,
        "since": since,
        "discard_writes": discard_writes,
        "ray_address": ray_address,
    }
    if dry_run:
        preview = preview_build(corpus, index, **shared)
        print_report(asdict(preview), json)
        if preview.duplicate_ids or (preview.bad_rows and not skip_bad_rows):
            raise InvalidArgument("a build would stop at the faults above; correct them first")
        check_unknown(preview.unknown_tokens, allow_unknown_tokens)
        return
    with interruptible():
        report = build_index(
            corpus,
            index,
            **shared,
            seed=seed,
            skip_bad_rows=skip_bad_rows,
            allow_unknown_tokens=allow_unknown_tokens,
            device=device,
        )
    print_report(asdict(report), json)
    print_remarks(asdict(report))


def _job_arguments(given: dict[str, Any]) -> list[str]:
    """This command's arguments in a canonical form, so that a resubmission is recognised."""
    arguments = []
    for name, value in sorted(given.items()):
        if name == "model" and value and os.path.isdir(value):
            value = _absolute(value)
        if name not in _NOT_JOB_FLAGS and value is not None and value is not False:
            flag = f"--{name.replace('_', '-')}"
            values = value if isinstance(value, list | tuple) else [value]
            arguments += [flag if each is True else f"{flag}={each}" for each in values]
    return [*arguments, *map(_absolute, given["corpus"])]


def _absolute(location: str) -> str:
    """A job runs in another working folder, so it needs absolute paths."""
    from latefleet.storage.locations import check_url, is_url

    return check_url(location) if is_url(location) else os.path.abspath(location)
