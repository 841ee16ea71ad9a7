"""A LangChain retriever. It needs the extra `langchain`."""

import asyncio
import logging
from typing import Any

from latefleet.client.clients import Client
from latefleet.client.retrievers import narrowed, retrieve

try:
    from langchain_core.callbacks import (
        AsyncCallbackManagerForRetrieverRun,
        CallbackManagerForRetrieverRun,
    )
    from langchain_core.documents import Document
    from langchain_core.retrievers import BaseRetriever
    from pydantic import ConfigDict, Field
except ModuleNotFoundError as error:
    error.msg += "; this needs the extra `langchain`: pip install langchain-core"
    raise

_LOG = logging.getLogger(__name__)


class LatefleetRetriever(BaseRetriever):
    """Searches through a `Client`, or a `Searcher` in this process.

    A document's content is its best passage, or its whole text if `passages` is false. Its metadata
    gains its score, under `score_key`, and the `start_index` of a passage that is only a part.
    Stored keys of those names are kept.

    `search_kwargs` apply to every search, and the keywords of `invoke` to one search. A `filter`
    or `ids` given to `invoke` can only narrow those in `search_kwargs`.
    """

    model_config = ConfigDict(extra="forbid")  # a misplaced filter must not be dropped

    client: Any = Field(default_factory=Client, repr=False)
    k: int = 4
    search_kwargs: dict[str, Any] = Field(default_factory=dict)
    score_key: str = "score"
    passages: bool = True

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
        options = narrowed({"k": self.k, **self.search_kwargs}, given)
        documents = []
        for hit, passage in retrieve(self.client, query, options, self.passages, _LOG):
            place = {} if passage.text == hit.text else {"start_index": passage.start}
            metadata = {self.score_key: hit.score, **place, **hit.metadata}
            documents.append(Document(passage.text, id=hit.id, metadata=metadata))
        return documents
