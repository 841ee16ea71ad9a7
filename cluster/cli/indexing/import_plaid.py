"""`latefleet import-plaid`"""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from cluster.cli.indexing.corpus_options import DiscardWrites, NewIndex, Since
from cluster.cli.messages import interruptible
from cluster.cli.options import Json
from cluster.cli.terminal import print_json, print_table


def import_plaid(
    folder: Annotated[
        Path,
        typer.Argument(help="The folder that holds metadata.json and centroids.pt.", metavar="DIR"),
    ],
    collection: Annotated[
        Path,
        typer.Option(
            help="The passages in the order indexed: colbert-ai's TSV, or any corpus that `build` "
            "reads. It gives their ids, text and metadata.",
            metavar="FILE",
        ),
    ],
    index: NewIndex,
    model: Annotated[
        str | None,
        typer.Option(help="The hub name or folder of its model. By default, the one it names."),
    ] = None,
    no_model: Annotated[
        bool, typer.Option("--no-model", help="Record no model: queries must be vectors.")
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace an index with a new generation.")
    ] = False,
    since: Since = None,
    discard_writes: DiscardWrites = False,
    json: Json = False,
) -> None:
    """Convert a colbert-ai index, without encoding or quantising it again."""
    with interruptible("interrupted; run the same command again to start afresh"):
        from cluster.plaid.driver import import_index

        report = import_index(
            folder,
            collection,
            index,
            model=model,
            no_model=no_model,
            overwrite=overwrite,
            since=since,
            discard_writes=discard_writes,
        )
    if json:
        print_json(asdict(report))
        return
    removed = f" ({report.removed:,} removed passages left out)" if report.removed else ""
    print_table(
        [
            ("index", f"{report.index} (generation {report.generation})"),
            ("documents", f"{report.documents:,}{removed}"),
            ("vectors", f"{report.vectors:,} of dimension {report.dim}, {report.nbits}-bit"),
            ("model", report.model or "none: search it with vectors"),
            ("seconds", f"{report.seconds:.1f}"),
        ]
    )
