"""`latefleet why`."""

from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

from cluster.cli import options
from cluster.cli.terminal import print_json, printable
from cluster.target import open_target
from latefleet.settings import SearchSettings


def why(
    target: options.Target,
    query: Annotated[str, Argument(help="The text that was searched for.")],
    id: Annotated[str, Argument(help="The document that was expected.")],
    k: Annotated[int, Option("-k", "--k", help="Hits wanted.")] = 10,
    filter: options.Filter = None,
    ids: options.Ids = None,
    ids_file: options.IdsFile = None,
    ncells: options.Ncells = None,
    centroid_threshold: options.CentroidThreshold = None,
    ndocs: options.Ndocs = None,
    max_vectors: options.MaxVectors = None,
    effort: options.Effort = None,
    query_maxlen: options.QueryMaxlen = None,
    model: options.Model = None,
    token_file: options.TokenFile = None,
    tls_ca: options.TlsCa = None,
    tls_cert: options.TlsCert = None,
    tls_key: options.TlsKey = None,
    json: options.Json = False,
) -> None:
    """Say which stage of a search lost a document, and what would find it."""
    from latefleet.requests import check_query

    settings = SearchSettings(k, ncells, centroid_threshold, ndocs, max_vectors, effort)
    check_query(query)
    chosen = options.scope(filter, ids, ids_file) | asdict(settings)
    engine = open_target(target, options.credentials(token_file, tls_ca, tls_cert, tls_key), model)
    verdict = engine.why(query, id, query_maxlen=query_maxlen, **chosen)
    if json:
        print_json(asdict(verdict))
    else:
        stage = f"lost at {verdict.lost_at}" if verdict.lost_at else "found"
        print(printable(f"{stage}: {verdict.reason}"))
