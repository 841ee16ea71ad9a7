"""A LlamaIndex retriever. It needs the extra `llama-index`."""

import asyncio
import logging
from collections.abc import Mapping
from typing import Any

from latefleet.client.clients import Client
from latefleet.client.retrievers import retrieve

try:
    from llama_index.core.callbacks import CallbackManager
    from llama_index.core.retrievers import BaseRetriever
    from llama_index.core.schema import (
        NodeRelationship,
        NodeWithScore,
        QueryBundle,
        RelatedNodeInfo,
        TextNode,
    )
except ModuleNotFoundError as error:
    error.msg += "; this needs the extra `llama-index`: pip install llama-index-core"
    raise

_LOG = logging.getLogger(__name__)


class LatefleetRetriever(BaseRetriever):
    """Searches through a `Client`, or a `Searcher` in this process.

    A node is a document's best passage, or its whole text if `passages` is false.
    `search_kwargs` apply to every search.
    """

    def __init__(
        self,
        client: Any = None,
        similarity_top_k: int = 4,
        *,
        search_kwargs: Mapping[str, Any] | None = None,
        passages: bool = True,
        callback_manager: CallbackManager | None = None,
    ) -> None:
        super().__init__(callback_manager)
        self.client = Client() if client is None else client
        self.similarity_top_k, self.passages = similarity_top_k, passages
        self.search_kwargs = dict(search_kwargs or {})

    def _retrieve(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        options = {"k": self.similarity_top_k, **self.search_kwargs}
        found = retrieve(self.client, query_bundle.query_str, options, self.passages, _LOG)
        return [
            NodeWithScore(
                node=TextNode(
                    id_=hit.id,
                    text=passage.text,
                    metadata=hit.metadata,
                    start_char_idx=passage.start,
                    end_char_idx=passage.end,
                    relationships={NodeRelationship.SOURCE: RelatedNodeInfo(node_id=hit.id)},
                ),
                score=hit.score,
            )
            for hit, passage in found
        ]

    async def _aretrieve(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        return await asyncio.to_thread(self._retrieve, query_bundle)
