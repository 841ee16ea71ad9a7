"""`latefleet create`."""

from typing import Annotated

from typer import Option

from cluster.cli import options
from cluster.cli.serving.status import print_status
from latefleet.api.errors import InvalidArgument


def create(
    index: options.Index,
    model: Annotated[
        str | None, Option(help="A hub name or folder; colbert-ir/colbertv2.0 without --dim.")
    ] = None,
    dim: Annotated[
        int | None, Option(min=1, max=4096, help="For an index of vectors, with no model.")
    ] = None,
    nbits: Annotated[int, Option(help="Residual bits a dimension: 1, 2 or 4.")] = 2,
    truncate: Annotated[
        int | None, Option(metavar="N", help="Encode only each document's first N tokens.")
    ] = None,
    pool: Annotated[int, Option(min=1, max=64, help="Merge vectors by this factor.")] = 1,
    json: options.Json = False,
) -> None:
    """Create an index with no documents, to serve and to upsert into."""
    from latefleet.encoder import checkpoint
    from latefleet.encoder.spec import DEFAULT_MODEL
    from latefleet.encoder.tokenization import Tokenizer
    from latefleet.index.building import IndexSettings, create_index
    from latefleet.index.history import generations
    from latefleet.index.reader import Index
    from latefleet.index.updates.commits import explaining_os_errors

    if generations(index):
        raise InvalidArgument(f"{index} already holds an index; choose another folder")
    encoder = None
    if dim is None:
        spec = checkpoint.resolve(model or DEFAULT_MODEL)
        Tokenizer(spec, checkpoint.locate(spec)).split("", truncate)  # checks truncate
        dim, encoder = spec.dim, spec.to_json()
    elif model is not None or truncate is not None:
        raise InvalidArgument("--dim is for an index with no model; drop --model and --truncate")
    with explaining_os_errors(index):
        create_index(index, IndexSettings(nbits, 0, truncate, encoder, pool), dim)
    print_status(Index.open(index).status(), json)
