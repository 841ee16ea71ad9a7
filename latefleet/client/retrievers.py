"""What the retrievers for LangChain and LlamaIndex share."""

from logging import Logger
from typing import Any

from latefleet.api.errors import InvalidArgument
from latefleet.api.requests import check_ids
from latefleet.api.results import Hit, Passage


def retrieve(
    client: Any, query: str, options: dict[str, Any], passages: bool, log: Logger
) -> list[tuple[Hit, Passage]]:
    """Each hit with its best passage, or else with the whole of its text."""
    if options.get("explain"):
        raise InvalidArgument("a retriever's documents have no matches; use client.search")
    result = client.search(query, **options)
    for warning in result.warnings:
        log.warning("%s", warning)
    if result.missing_shards:
        log.warning("these shards were not searched: %s", result.missing_shards)
    return [
        (hit, hit.passage if passages and hit.passage else Passage(hit.text, 0, len(hit.text)))
        for hit in result.hits
    ]


def narrowed(fixed: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """The `given` options replace the `fixed`, but a document must pass both filters and ids."""
    options = fixed | given
    both = fixed.get("filter"), given.get("filter")
    if filters := [each for each in both if each not in (None, {})]:
        options["filter"] = {"and": filters} if len(filters) > 1 else filters[0]
    if (allowed := fixed.get("ids")) is not None:
        asked = allowed if given.get("ids") is None else given["ids"]
        options["ids"] = set(check_ids(allowed)).intersection(check_ids(asked))
    return options
