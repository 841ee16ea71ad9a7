"""`latefleet rerank`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cluster.cli import options
from cluster.cli.search import print_hits
from cluster.cli.terminal import print_json, print_note
from cluster.target import open_target
from latefleet.requests import check_candidates, check_query


def rerank(
    target: options.Target,
    query: Annotated[str, Argument(help="The text to score against.")],
    ids: Annotated[list[str] | None, Argument(metavar="ID...")] = None,
    ids_file: Annotated[Path | None, Option(help="One id on each line.")] = None,
    text: Annotated[list[str] | None, Option(help="A text, in place of ids. Repeat it.")] = None,
    k: Annotated[int | None, Option("-k", "--k", help="Hits wanted. By default all.")] = None,
    fields: options.Fields = None,
    normalize: options.Normalize = False,
    model: options.Model = None,
    token_file: options.TokenFile = None,
    tls_ca: options.TlsCa = None,
    tls_cert: options.TlsCert = None,
    tls_key: options.TlsKey = None,
    json: options.Json = False,
) -> None:
    """Order stored documents, or texts, by MaxSim."""
    check_query(query)
    given = check_candidates(options.listed_ids(ids, ids_file), text)
    searcher = open_target(
        target, options.credentials(token_file, tls_ca, tls_cert, tls_key), model
    )
    chosen = options.listed_fields(fields)
    result = searcher.rerank(
        query, given.ids, texts=given.texts, k=k, fields=chosen, normalize=normalize
    )
    if result.unknown_ids:
        print_note(f"not in the index: {', '.join(result.unknown_ids)}")
    print_json(asdict(result)) if json else print_hits(result.hits)
