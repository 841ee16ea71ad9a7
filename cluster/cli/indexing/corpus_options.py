"""Arguments and flags shared by the commands that read a corpus or replace an index."""

from typing import Annotated

from typer import Argument, Option

# Strings, since a Path would collapse the double slash of a URL.
Corpus = Annotated[
    list[str],
    Argument(
        help="JSON, TSV, CSV or Parquet files, folders of them or of text files, globs, or vectors "
        "folders (vectors.npy, lengths.npy, and ids.txt or a table). Paths or URLs.",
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
VectorsColumn = Annotated[
    str | None,
    Option(help="The column of token vectors, if not `vectors`. '' for none.", metavar="NAME"),
]
ColumnType = Annotated[
    list[str] | None,
    Option(
        help="Read a column's text as number, boolean, json, list, or list:SEPARATOR. Repeatable.",
        metavar="NAME=TYPE",
    ),
]
NormalizeVectors = Annotated[
    bool,
    Option("--normalize-vectors", help="Scale given vectors to length 1, and drop rows of zeros."),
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
