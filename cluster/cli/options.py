"""Arguments and flags that several commands share."""

from typing import Annotated

from typer import Argument, Option

Target = Annotated[str, Argument(help="An index's folder, or a running cluster's HOST:PORT.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Model = Annotated[
    str | None,
    Option(help="Where the index's model is now, if it has moved. Another model is refused."),
]
Ncells = Annotated[int | None, Option(help="Cells opened for each query vector.")]
CentroidThreshold = Annotated[
    float | None, Option(help="Centroid scores below it count for nothing in the prune.")
]
Ndocs = Annotated[int | None, Option(help="Documents rescored, over all shards.")]
MaxVectors = Annotated[int | None, Option(help="The most vectors rescored, over all shards.")]
Effort = Annotated[float, Option(help="Scales every depth that is left to adapt.")]
QueryMaxlen = Annotated[
    int | None, Option(help="Cut and pad a query to this many tokens. By default all are kept.")
]
