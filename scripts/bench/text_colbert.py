"""colbert-ai from text, in its own process: queries to hits, documents to vectors, and a build."""

import time
from typing import Any

from colbert.indexing.collection_encoder import CollectionEncoder

from .engines.colbert_ai import index_passages, open_searcher
from .timing import time_calls

_BATCH = 8  # on a few documents, its default of 64 pads them all to the longest


def measure(
    index: str, model: str, queries: list[str], documents: list[str], document_tokens: int
) -> dict[str, Any]:
    searcher = open_searcher(index, model)
    _, latency = time_calls(searcher.search, queries)
    searcher.checkpoint.doc_tokenizer.doc_maxlen = document_tokens
    searcher.config.index_bsize = _BATCH
    encoder = CollectionEncoder(searcher.config, searcher.checkpoint)
    encoder.encode_passages(documents[:2])
    start = time.perf_counter()
    vectors, _ = encoder.encode_passages(documents)
    return {"search": latency, "seconds": time.perf_counter() - start, "vectors": len(vectors)}


def build(documents: list[str], index: str, model: str, document_tokens: int) -> None:
    index_passages(documents, index, model, doc_maxlen=document_tokens, index_bsize=_BATCH)
