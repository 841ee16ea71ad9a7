"""The flags that say what becomes of an index's writes when its content is replaced."""

from typing import Annotated

from typer import Option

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
