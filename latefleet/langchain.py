"""A LangChain retriever. It needs the extra `langchain`."""

import asyncio
import logging
from typing import Any

from latefleet.api.errors import InvalidArgument
from latefleet.api.requests import check_ids
from latefleet.client.clients import Client

try:
    from langchain_core.callbacks import (
        AsyncCallbackManagerForRetrieverRun,
        CallbackManagerForRetrieverRun,
    )
    from langchain_core.documents import Document
    from langchain_core.retrievers import BaseRetriever
    from pydantic import ConfigDict, Field
except ModuleNotFoundError as error:
    error.msg += "; this needs the extra `langchain`: pip install '.[langchain]' in a clone"
    raise

_LOG = logging.getLogger(__name__)


class LatefleetRetriever(BaseRetriever):
    """Searches through a `Client`, or a `Searcher` in this process.

    `search_kwargs` apply to every search, and the keywords of `invoke` to one search. A `filter`
    or `ids` given to `invoke` can only narrow those in `search_kwargs`. A document's metadata
    gains its score, under `score_key`, unless it has that key already.
    """

    model_config = ConfigDict(extra="forbid")  # a misplaced filter must not be dropped

    client: Any = Field(default_factory=Client, repr=False)
    k: int = 4
    search_kwargs: dict[str, Any] = Field(default_factory=dict)
    score_key: str = "score"

    def _get_relevant_documents(
        self, query: str, *, run_manager: CallbackManagerForRetrieverRun, **kwargs: Any
    ) -> list[Document]:
        return self._search(query, kwargs)

    async def _aget_relevant_documents(
        self, query: str, *, run_manager: AsyncCallbackManagerForRetrieverRun, **kwargs: Any
    ) -> list[Document]:
        # An AsyncClient would tie the retriever to the first event loop that used it.
        return await asyncio.to_thread(self._search, query, kwargs)

    def _search(self, query: str, given: dict[str, Any]) -> list[Document]:
        given.pop("verbose", None)  # LangChain's own
        options = {"k": self.k, **self.search_kwargs, **given}
        both = self.search_kwargs.get("filter"), given.get("filter")
        if filters := [each for each in both if each not in (None, {})]:
            options["filter"] = {"and": filters} if len(filters) > 1 else filters[0]
        if (allowed := self.search_kwargs.get("ids")) is not None:
            asked = allowed if given.get("ids") is None else given["ids"]
            options["ids"] = set(check_ids(allowed)).intersection(check_ids(asked))
        if options.get("explain"):
            raise InvalidArgument("a retriever's documents have no matches; use client.search")
        result = self.client.search(query, **options)
        for warning in result.warnings:
            _LOG.warning("%s", warning)
        if result.missing_shards:
            _LOG.warning("these shards were not searched: %s", result.missing_shards)
        return [
            Document(hit.text, id=hit.id, metadata={self.score_key: hit.score, **hit.metadata})
            for hit in result.hits
        ]
