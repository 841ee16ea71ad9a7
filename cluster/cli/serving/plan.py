"""`latefleet plan`."""

from dataclasses import asdict
from typing import Annotated

from typer import Option

from cluster.cli import options
from cluster.cli.terminal import print_json, print_note, print_table
from cluster.sizing import parse_size, project
from latefleet.api.errors import InvalidArgument
from latefleet.api.settings import NBITS


def plan(
    documents: Annotated[int, Option(min=1, max=10**12, help="In the corpus.")],
    tokens_per_document: Annotated[float, Option(help="The mean number of stored vectors.")],
    nbits: Annotated[int, Option(help="Residual bits: 1, 2 or 4.")] = 2,
    shard_memory: Annotated[str, Option(help="What one replica may take.")] = "32GB",
    dim: Annotated[int, Option(min=1, max=2**16, help="The vectors' dimension.")] = 128,
    text_bytes: Annotated[
        int, Option(min=0, max=2**31, help="A document's mean text and metadata.")
    ] = 0,
    build_cores: Annotated[int, Option(min=1, help="CPU cores that encode the corpus.")] = 64,
    json: options.Json = False,
) -> None:
    """Project an index's bytes, the shards that hold it in memory, and its build time."""
    if nbits not in NBITS:
        raise InvalidArgument(f"--nbits must be 1, 2 or 4, not {nbits}")
    if not 1 <= tokens_per_document <= 10**7:
        raise InvalidArgument("--tokens-per-document must be from 1 to 10,000,000")
    memory = parse_size(shard_memory)
    counts = documents, tokens_per_document, nbits, dim, text_bytes
    report = asdict(project(*counts, memory, build_cores))
    if json:
        print_json(report)
    else:
        print_note("a projection, not a measurement")
        print_table(report.items())
