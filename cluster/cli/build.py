"""`latefleet build`"""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer

from cluster.cli.terminal import print_json, print_note, print_table
from cluster.signals import handling_stop_signals, interrupt


def build(
    corpus: Annotated[
        list[Path],
        typer.Argument(
            help="JSON Lines, TSV, CSV or Parquet files, folders of them or of text files, or "
            "vectors folders (vectors.npy, lengths.npy and optionally ids.txt).",
            metavar="CORPUS...",
        ),
    ],
    index: Annotated[str, typer.Option(help="The folder to write.", metavar="FOLDER")],
    model: Annotated[
        str | None,
        typer.Option(
            help="A hub name or folder. Text uses colbert-ir/colbertv2.0 by default; vectors have "
            "no model, and so take no text queries, unless one is named."
        ),
    ] = None,
    nbits: Annotated[int, typer.Option(help="Residual bits a dimension: 1, 2 or 4.")] = 2,
    truncate: Annotated[
        int | None,
        typer.Option(help="Encode only each document's first N tokens.", metavar="N"),
    ] = None,
    seed: Annotated[int, typer.Option(help="The same input and seed give the same index.")] = 0,
    overwrite: Annotated[
        bool,
        typer.Option(
            "--overwrite",
            help="Replace an index with a new generation, or an unfinished build that differs.",
        ),
    ] = False,
    device: Annotated[
        Literal["auto", "cpu", "cuda"],
        typer.Option(help="Where to encode, cluster and compress. auto uses Ray's free GPUs."),
    ] = "auto",
    ray_address: Annotated[
        str | None, typer.Option(help="Build on this Ray cluster instead of a private one.")
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Report as JSON.")] = False,
) -> None:
    """Build an index. Run again after an interruption, it resumes."""
    from cluster.build.driver import build_index

    try:
        with handling_stop_signals(interrupt):
            report = build_index(
                corpus,
                index,
                model=model,
                nbits=nbits,
                truncate=truncate,
                seed=seed,
                overwrite=overwrite,
                device=device,
                ray_address=ray_address,
            )
    except KeyboardInterrupt:
        print_note("interrupted; run the same command again to resume")
        raise typer.Exit(130) from None
    if json:
        print_json(asdict(report))
        return
    print_table(
        [
            ("index", f"{report.index} (generation {report.generation})"),
            ("documents", f"{report.documents:,}"),
            ("vectors", f"{report.vectors:,} of dimension {report.dim}, {report.nbits}-bit"),
            ("model", report.model or "none: search it with vectors"),
            ("bytes", f"{report.bytes:,} ({report.bytes_per_vector:.1f} a vector, text aside)"),
            ("seconds", f"{report.seconds:.1f}"),
        ]
    )
