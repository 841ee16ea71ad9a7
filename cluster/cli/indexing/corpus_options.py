"""Arguments and flags shared by the commands that read a corpus or replace an index."""

from typing import Annotated

from typer import Argument, Option

# Strings, since a Path would collapse the double slash of a URL.
Corpus = Annotated[
    list[str],
    Argument(
        help="JSON Lines, TSV, CSV or Parquet files, folders of them or of text files, globs, or "
        "vectors folders (vectors.npy, lengths.npy and optionally ids.txt). Paths or URLs.",
        metavar="CORPUS...",
    ),
]
IdColumn = Annotated[
    str | None,
    Option(
        help="The column of ids, if it has no usual name. With no header, its position: @1.",
        metavar="NAME",
    ),
]
TextColumn = Annotated[
    str | None,
    Option(
        help="The column of text, if it has no usual name. With no header, its position: @2.",
        metavar="NAME",
    ),
]
TitleColumn = Annotated[
    str | None, Option(help="The column that leads the text. '' for none.", metavar="NAME")
]
SkipBadRows = Annotated[
    bool, Option("--skip-bad-rows", help="List bad rows and leave them out, rather than stop.")
]
NewIndex = Annotated[str, Option("--index", help="The folder or URL to write.", metavar="INDEX")]
Since = Annotated[
    int | None,
    Option(
        "--since",
        help="Keep the upserts and deletes after this generation of the index that is replaced.",
        metavar="GENERATION",
    ),
]
DiscardWrites = Annotated[
    bool,
    Option(
        "--discard-writes",
        help="Drop earlier writes that --since does not keep, and upserts that cannot be kept.",
    ),
]
