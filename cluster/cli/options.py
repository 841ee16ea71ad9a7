"""Arguments and flags that several commands share."""

from collections.abc import Callable
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from latefleet.api.errors import InvalidArgument
from latefleet.api.filters import parse_filter
from latefleet.api.specs import DEFAULTS, OPTIONS
from latefleet.client.credentials import ClientOptions, read_secret

Command = Callable[..., None]
Target = Annotated[str, Argument(help="An index's folder or URL, or a cluster's HOST:PORT.")]
Index = Annotated[str, Argument(help="The index's folder or URL.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Model = Annotated[
    str | None,
    Option(help="Where the index's model is now, if it has moved. Another model is refused."),
]
QueryMaxlen = Annotated[int | None, Option(help=OPTIONS["query_maxlen"][1].help)]
FilterJson = Annotated[
    str | None, Option("--filter", metavar="JSON", help=OPTIONS["filter"][1].help)
]
IdsFile = Annotated[Path | None, Option(help="Likewise, with one id on each line.")]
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

_FIRST_IN_HELP = (
    "filter",
    "ids",
    "fields",
    "offset",
    "group_by",
    "min_score",
    "normalize",
    "explain",
)
# The options that are typed as text on the command line, which `_search_keywords` parses.
_TYPED_AS: dict[str, Any] = {"filter": str | None, "ids": list[str] | None, "fields": str | None}


def listed_ids(ids: list[str] | None, file: Path | None) -> list[str] | None:
    if file is None:
        return ids
    from latefleet.corpus.lines import read_lines

    return [*(ids or ()), *filter(None, (line.strip() for _, line in read_lines(file)))]


def given_filter(text: str | None) -> Any:
    return None if text is None else parse_filter(text)


def given_fields(text: str | None) -> list[str] | None:
    return None if text is None else [*filter(None, map(str.strip, text.split(",")))]


def calls_a_cluster(command: Command) -> Command:
    """Replaces a command's parameter `credentials` with the flags of `_credentials`."""
    flags = list(signature(_credentials).parameters.values())
    return _with_flags(command, "credentials", flags, _credentials)


def search_flags(command_name: str) -> Callable[[Command], Command]:
    """Replaces a command's parameter `keywords` with a flag for each search option it takes."""
    flags = []
    for name in dict.fromkeys([*_FIRST_IN_HELP, *OPTIONS]):
        kind, option = OPTIONS[name]
        if command_name in option.commands and (option.rerank or command_name != "rerank"):
            spelling = "--id" if name == "ids" else f"--{name.replace('_', '-')}"
            flag = Option(spelling, help=option.help, metavar="JSON" if name == "filter" else None)
            flags.append(_parameter(name, Annotated[_TYPED_AS.get(name, kind), flag]))
            if name == "ids":
                flags.append(_parameter("ids_file", IdsFile))
    return lambda command: _with_flags(command, "keywords", flags, _search_keywords)


def _parameter(name: str, annotation: Any) -> Parameter:
    return Parameter(
        name, Parameter.KEYWORD_ONLY, default=DEFAULTS.get(name), annotation=annotation
    )


def _with_flags(command: Command, name: str, flags: list[Parameter], collect: Callable) -> Command:
    """Typer sees `flags` in place of the parameter `name`, which gets `collect` of their values."""

    @wraps(command)
    def with_flags(**given: Any) -> None:
        collected = collect(**{flag.name: given.pop(flag.name) for flag in flags})
        command(**given, **{name: collected})

    own = signature(command).parameters.values()
    parameters = [each for one in own for each in (flags if one.name == name else [one])]
    with_flags.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    with_flags.__annotations__ = {each.name: each.annotation for each in parameters}
    return with_flags


def _search_keywords(ids_file: Path | None = None, **given: Any) -> dict[str, Any]:
    for name, parse in (("filter", given_filter), ("fields", given_fields)):
        if name in given:
            given[name] = parse(given[name])
    if ids_file is not None:
        given["ids"] = listed_ids(given["ids"], ids_file)
    return given


def _credentials(
    *,
    token_file: TokenFile = None,
    tls_ca: TlsCa = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
) -> ClientOptions:
    token = read_secret(token_file).decode("utf-8-sig", "replace").strip() if token_file else None
    if token == "":
        raise InvalidArgument(f"{token_file} is empty; put the token in it")
    return ClientOptions(token=token, tls_ca=tls_ca, tls_cert=tls_cert, tls_key=tls_key)
