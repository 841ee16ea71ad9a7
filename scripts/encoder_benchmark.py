"""Times the default encoder beside the fp32 one, and measures how far their rankings agree.

    python scripts/encoder_benchmark.py BEIR_FOLDER VECTORS_FOLDER

VECTORS_FOLDER holds the default encoder's vectors of the corpus, cut at --truncate tokens, as
benchmark.py caches them. Each query's finalists are encoded again in fp32, which is the slow part.
"""

import argparse
import time
from itertools import islice
from pathlib import Path

import numpy as np
from bench.truth import exhaustive_top

from latefleet.corpus.documents import read_documents
from latefleet.corpus.queries import read_qrels, read_queries
from latefleet.corpus.vectors import VectorsFolder
from latefleet.encoder.checkpoint import resolve
from latefleet.encoder.encoder import Encoder
from latefleet.encoder.spec import DEFAULT_MODEL

K = 10
FINALISTS = 14  # the output shows whether fp32's top 10 comes near the end of these


def main() -> None:
    options = parse_options()
    judged = read_qrels(options.beir / "qrels" / f"{options.split}.tsv")
    texts = read_queries(options.beir / "queries.jsonl")
    queries = [texts[name] for name in islice(judged, options.queries)]
    documents = [row.document.text for row in read_documents([options.beir / "corpus.jsonl"])]
    stored = VectorsFolder.open(options.vectors)

    spec = resolve(options.model)
    encoders, encoded = {}, {}
    print(f"{'precision':<10}{'query p50 ms':>14}{'document tokens/s':>19}")
    for precision in ("auto", "fp32"):
        encoder = Encoder(spec, device=options.device, threads=options.threads, precision=precision)
        encoder.warm()
        encoders[precision] = encoder
        encoded[precision], milliseconds = time_queries(encoder, queries)
        rate = time_documents(encoder, documents[: options.documents], options.truncate)
        print(f"{encoder.precision:<10}{milliseconds:>14.2f}{rate:>19,.0f}", flush=True)

    cosines = np.einsum("qtd,qtd->qt", encoded["auto"], encoded["fp32"])
    print(f"\nlowest cosine of a query vector with fp32: {cosines.min():.6f}", flush=True)
    finalists, _ = exhaustive_top(stored, np.stack(encoded["auto"]), FINALISTS)
    numbers = np.unique(finalists).tolist()
    fresh = encoders["fp32"].encode_documents([documents[n] for n in numbers], options.truncate)
    ranks = default_ranks(encoded["fp32"], dict(zip(numbers, fresh, strict=True)), finalists)
    print(f"fp32 top {K} kept over {len(queries)} queries: {np.mean(ranks < K):.4f}")
    print(f"its worst rank by the default encoder: {ranks.max() + 1} of {FINALISTS}")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("beir", type=Path)
    parser.add_argument("vectors", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--split", default="test")
    parser.add_argument("--queries", type=int, default=30, help="how many to time and compare")
    parser.add_argument("--documents", type=int, default=24, help="how many to time")
    parser.add_argument("--truncate", type=int, default=300)
    return parser.parse_args()


def time_queries(encoder: Encoder, queries: list[str]) -> tuple[list[np.ndarray], float]:
    """Encodes one at a time, cut to the model's query length. Gives the median milliseconds."""
    vectors, seconds = [], []
    for query in queries:
        start = time.perf_counter()
        vectors += encoder.encode_queries([query], encoder.spec.query_length)
        seconds.append(time.perf_counter() - start)
    return vectors, 1000 * float(np.median(seconds))


def time_documents(encoder: Encoder, documents: list[str], truncate: int) -> float:
    windows = [part for text in documents for part in encoder.tokenizer.document(text, truncate)]
    start = time.perf_counter()
    encoder.encode_documents(documents, truncate)
    return sum(len(window.ids) for window in windows) / (time.perf_counter() - start)


def default_ranks(
    queries: list[np.ndarray], vectors: dict[int, np.ndarray], finalists: np.ndarray
) -> np.ndarray:
    """[queries, K]: the places among each row of finalists of the K that these vectors prefer."""
    scores = [
        [(query @ vectors[number].T).max(axis=1).sum() for number in numbers]
        for query, numbers in zip(queries, finalists, strict=True)
    ]
    return np.argsort(-np.array(scores), kind="stable")[:, :K]


if __name__ == "__main__":
    main()
