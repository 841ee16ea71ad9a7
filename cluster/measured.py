"""The measured figures that reservations and projections rest on.

Those for CPUs are from docs/performance.md, and those for GPUs from docs/gpu.md.
"""

RUNTIME_BYTES = 256 * 2**20  # about what Python, Ray and the kernels take, with no index
PRIVATE_BYTES_PER_VECTOR = 2  # up to 1 was measured, and a compaction loads a second shard
PRIVATE_BYTES_PER_DOCUMENT = 16
BYTES_PER_OUTLIER = 80  # 37 for its copy, and as many while that is made
COORDINATOR_BYTES, MODEL_BYTES = 2**29, 3 * 2**29  # of one process, and of its copy of the model
TEXT_BYTES_PER_TOKEN = 5  # SciFact's

# Vectors that a core encodes from text with ColBERTv2, and compresses when they are given.
ENCODED_PER_CORE_SECOND = 2_300
COMPRESSED_PER_CORE_SECOND = 220_000
ENCODED_PER_GPU_SECOND = 900_000  # on an H100

# One search at k=10 and the default settings, as (the shard's vectors, milliseconds).
CPU_SEARCH_MS = ((1.2e6, 0.79), (12e6, 1.0), (120e6, 2.1), (1e9, 7.7))  # on one thread
DISK_SEARCH_MS = ((125e6, 19.0), (1e9, 55.0))  # with a cold page cache
GPU_SEARCH_MS = ((9.6e6, 0.76), (500e6, 0.92), (1.86e9, 2.08))  # on an H100, one query at a time

# A coordinator's CPU time for a query under load, as (shards, milliseconds).
COORDINATOR_MS = ((1, 0.34), (8, 0.86), (32, 1.8))
TEXT_QUERY_CORE_MS = 15  # nearly all of it encoding; two cores answered 136 a second

GPU_RUNTIME_BYTES = 13 * 10**8  # a shard's CUDA context and least working memory
GPU_BYTES_PER_VECTOR = 10  # besides its residual
GPU_BYTES_PER_DOCUMENT, GPU_BYTES_PER_CENTROID = 412, 656  # besides the centroid itself
GPU_ENCODER_BYTES = 10**9  # an estimate, for a process's CUDA context, ColBERTv2 and its graphs
GPU_HOST_BYTES = 2**31  # what torch's CUDA libraries add to a process
