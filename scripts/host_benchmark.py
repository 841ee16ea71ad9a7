"""Times the host's part of a GPU shard's batch: in the shard's process, and in a `Searcher`.

It needs no GPU. The index is loaded into CPU tensors, every kernel launch is skipped, and each
query is given random hits. So it counts all but Triton's launcher and the copies to and from a GPU.
"""

import argparse
import gc
import json
from collections.abc import Callable
from functools import partial
from statistics import median
from time import process_time
from timeit import repeat
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import triton

from coordinator.searcher import Searcher
from latefleet import wire
from latefleet.api.shard_results import Detail
from latefleet.api.traces import empty_traces
from latefleet.v1 import shard_pb2
from shard_worker.cuda.device import Interpreter
from shard_worker.cuda.kernels.ranking import keys_of
from shard_worker.cuda.search import CudaSearch, Output, Scored
from shard_worker.rpc.service import reply_to
from shard_worker.shard import Shard

QUERY_VECTORS = 32
RANDOM = np.random.default_rng(0)


def random_hits(search: CudaSearch, count: int, k: int) -> Output:
    """Stands in for `CudaSearch.read`."""
    documents = len(search.tables.lengths)
    if search.shape.scored is Scored.GIVEN:
        keys, counts = search.ranked.keys[:count, :k].numpy(), search.depths.given[:count].numpy()
    else:
        k = min(k, documents)
        spread = np.arange(k) * (documents // max(1, k))
        keys = keys_of((RANDOM.integers(2**31, size=(count, 1)) + spread) % max(1, documents))
        counts = np.full(count, k)
    keys = keys + (RANDOM.integers(2**30, size=keys.shape) << 32)
    return Output(keys, counts, np.zeros(count, bool), empty_traces(count))


def microseconds(search: Callable[[], Any], options: argparse.Namespace) -> float:
    """Of CPU time for each query."""
    times = repeat(search, timer=process_time, number=1, repeat=options.repeats, setup=gc.enable)
    return round(median(times) / options.batch * 1e6, 1)


def exchange(shard: Shard, queries: list[np.ndarray], k: int, detail: Detail) -> Callable[[], Any]:
    """What a shard's process does with a request."""
    request = shard_pb2.ShardRequest()
    request.search.request.k, request.search.detail = k, detail
    wire.fill_matrices(request.queries, queries)
    sent = request.SerializeToString()

    def answer() -> bytes:
        request = shard_pb2.ShardRequest.FromString(sent)
        return reply_to(shard, request, wire.decode_matrices(request.queries)).SerializeToString()

    return answer


def measure(options: argparse.Namespace) -> dict[str, Any]:
    torch.set_num_threads(1)
    with (
        patch("shard_worker.backends._open_gpu", return_value=Interpreter(2**36)),
        patch.object(
            triton.runtime.KernelInterface, "__getitem__", lambda *_: lambda *_, **__: None
        ),
        patch.object(CudaSearch, "read", random_hits),
    ):
        searcher, k = Searcher.open(options.index), options.k
        shard = searcher._shards[0].newest
        shape = options.batch, QUERY_VECTORS, shard.document_map.codebook.dim
        queries = list(RANDOM.standard_normal(shape, np.float32))
        searches: dict[str, Callable[[], Any]] = {
            "shard": exchange(shard, queries, k, Detail.SCORES),
            "shard_with_documents": exchange(shard, queries, k, Detail.DOCUMENTS),
            "searcher": partial(searcher.search_batch, queries, k, fields=[]),
            "searcher_with_documents": partial(searcher.search_batch, queries, k),
        }
        return {
            "documents": shard.documents,
            "passages": shard.document_map.rows,
            "batch": options.batch,
            "us_a_query": {name: microseconds(each, options) for name, each in searches.items()},
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("index", help="its recent writes and passages count too")
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--k", type=int, default=10)
    parser.add_argument("--repeats", type=int, default=50)
    print(json.dumps(measure(parser.parse_args()), indent=2))


if __name__ == "__main__":
    main()
