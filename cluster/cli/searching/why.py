"""`latefleet why`."""

from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

from cluster.cli import options
from cluster.cli.target import open_target
from cluster.cli.terminal import print_json, printable
from latefleet.api.settings import SearchSettings
from latefleet.client.credentials import ClientOptions


@options.calls_a_cluster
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
    json: options.Json = False,
    *,
    credentials: ClientOptions,
) -> None:
    """Say which stage of a search lost a document, and what would find it."""
    from latefleet.api.requests import check_query

    settings = SearchSettings(k, ncells, centroid_threshold, ndocs, max_vectors, effort)
    check_query(query)
    chosen = options.scope(filter, ids, ids_file) | asdict(settings)
    engine = open_target(target, credentials, model)
    verdict = engine.why(query, id, query_maxlen=query_maxlen, **chosen)
    if json:
        print_json(asdict(verdict))
    else:
        stage = f"lost at {verdict.lost_at}" if verdict.lost_at else "found"
        print(printable(f"{stage}: {verdict.reason}"))
