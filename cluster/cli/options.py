"""Arguments and flags that several commands share."""

from collections.abc import Callable
from functools import wraps
from inspect import Signature, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from latefleet.api.errors import InvalidArgument
from latefleet.client.credentials import ClientOptions, read_secret

Target = Annotated[str, Argument(help="An index's folder or URL, or a cluster's HOST:PORT.")]
Index = Annotated[str, Argument(help="The index's folder or URL.")]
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
Effort = Annotated[float | None, Option(help="Scales every depth that is left to adapt.")]
QueryMaxlen = Annotated[
    int | None, Option(help="Cut and pad a query to this many tokens. By default all are kept.")
]
Filter = Annotated[
    str | None, Option(metavar="JSON", help='On metadata, as {"year": {"gte": 2020}}.')
]
Ids = Annotated[list[str] | None, Option("--id", help="Find only these. Repeat it.")]
IdsFile = Annotated[Path | None, Option(help="Likewise, with one id on each line.")]
Fields = Annotated[
    str | None,
    Option(help="Of text, metadata and metadata.PATH, by commas. By default all."),
]
Normalize = Annotated[bool, Option("--normalize", help="Divide scores by the query's vectors.")]
Wait = Annotated[
    float | None,
    Option(
        help="Seconds that replicas which fit no node wait for Ray's autoscaler. By default 300 "
        "with --ray-address, and otherwise 0."
    ),
]
TokenFile = Annotated[Path | None, Option(help="Holds a token. By default, LATEFLEET_TOKEN.")]
TlsCa = Annotated[
    str | None, Option(metavar="FILE|system|off", help="Use TLS, and trust these authorities.")
]
TlsCert = Annotated[Path | None, Option(help="This client's certificate, for mutual TLS.")]
TlsKey = Annotated[Path | None, Option(help="Its key.")]


def scope(filter_: str | None, ids: list[str] | None, file: Path | None) -> dict[str, Any]:
    """The keywords `filter` and `ids` of a search."""
    return {"filter": parsed_filter(filter_), "ids": listed_ids(ids, file)}


def parsed_filter(filter_: str | None) -> Any:
    from latefleet.api.filters import parse_filter

    return None if filter_ is None else parse_filter(filter_)


def listed_ids(ids: list[str] | None, file: Path | None) -> list[str] | None:
    if file is None:
        return ids
    from latefleet.corpus.lines import read_lines

    return [*(ids or ()), *filter(None, (line.strip() for _, line in read_lines(file)))]


def listed_fields(fields: str | None) -> list[str] | None:
    return None if fields is None else [*filter(None, map(str.strip, fields.split(",")))]


def calls_a_cluster(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the flags of `_credentials` in place of its keyword `credentials`."""
    flags = signature(_credentials).parameters
    own = [each for each in signature(command).parameters.values() if each.name != "credentials"]

    @wraps(command)
    def with_flags(**given: Any) -> None:
        credentials = _credentials(**{name: given.pop(name) for name in flags})
        command(**given, credentials=credentials)

    parameters = [*own, *flags.values()]
    with_flags.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    with_flags.__annotations__ = {each.name: each.annotation for each in parameters}
    return with_flags


def _credentials(
    token_file: TokenFile = None,
    tls_ca: TlsCa = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
) -> ClientOptions:
    token = read_secret(token_file).decode("utf-8-sig", "replace").strip() if token_file else None
    if token == "":
        raise InvalidArgument(f"{token_file} is empty; put the token in it")
    return ClientOptions(token=token, tls_ca=tls_ca, tls_cert=tls_cert, tls_key=tls_key)
