"""Times the host's part of a GPU shard's batch, from the request's bytes to the reply's.

It needs no GPU. The index is loaded into CPU tensors, every kernel launch is skipped, and each
query is given random hits. So it counts all but Triton's launcher and the copies to and from a GPU.
"""

import argparse
import json
from statistics import median
from time import process_time
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import triton

from latefleet import wire
from latefleet.api.shard_results import Detail
from latefleet.api.traces import empty_traces
from latefleet.index.reader import Index
from latefleet.v1 import shard_pb2
from shard_worker.cache import ShardCache
from shard_worker.cuda.device import Interpreter
from shard_worker.cuda.kernels.ranking import keys_of
from shard_worker.cuda.search import CudaSearch, Scored
from shard_worker.rpc.service import reply_to
from shard_worker.shard import Shard

QUERY_VECTORS = 32
RANDOM = np.random.default_rng(0)


def random_hits(search: CudaSearch, count: int, k: int) -> tuple[np.ndarray, ...]:
    """Stands in for `CudaSearch.read`."""
    documents = len(search.tables.lengths)
    if search.shape.scored is Scored.GIVEN:
        keys, counts = search.ranked.keys[:count, :k].numpy(), search.depths.given[:count].numpy()
    else:
        k = min(k, documents)
        spread = np.arange(k) * (documents // max(1, k))
        keys = keys_of((RANDOM.integers(2**31, size=(count, 1)) + spread) % max(1, documents))
        counts = np.full(count, k)
    return keys + (RANDOM.integers(2**30, size=keys.shape) << 32), counts, empty_traces(count)


def microseconds(shard: Shard, detail: Detail, options: argparse.Namespace) -> float:
    """Of CPU time for each query."""
    shape = options.batch, QUERY_VECTORS, shard.document_map.codebook.dim
    request = shard_pb2.ShardRequest()
    request.search.request.k, request.search.detail = options.k, detail
    wire.fill_matrices(request.queries, list(RANDOM.standard_normal(shape, np.float32)))
    sent, times = request.SerializeToString(), []
    for _ in range(options.repeats):
        started = process_time()
        request = shard_pb2.ShardRequest.FromString(sent)
        reply_to(shard, request, wire.decode_matrices(request.queries)).SerializeToString()
        times.append(process_time() - started)
    return round(median(times) / options.batch * 1e6, 1)


def measure(options: argparse.Namespace) -> dict[str, Any]:
    torch.set_num_threads(1)
    with (
        patch("shard_worker.backends._open_gpu", return_value=Interpreter(2**36)),
        patch.object(
            triton.runtime.KernelInterface, "__getitem__", lambda *_: lambda *_, **__: None
        ),
        patch.object(CudaSearch, "read", random_hits),
    ):
        shard = ShardCache(Index.open(options.index), 0, 1, "cuda").newest
        return {
            "documents": shard.documents,
            "passages": shard.document_map.rows,
            "batch": options.batch,
            "us_a_query": microseconds(shard, Detail.SCORES, options),
            "us_a_query_with_documents": microseconds(shard, Detail.DOCUMENTS, options),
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
