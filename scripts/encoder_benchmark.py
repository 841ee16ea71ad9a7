"""Times the default encoder beside the fp32 one, and measures how far their rankings agree.

    python scripts/encoder_benchmark.py BEIR_FOLDER VECTORS_FOLDER

VECTORS_FOLDER holds the collection's fp32 vectors, in corpus order, cut at --truncate tokens.
"""

import argparse
import time
from itertools import islice
from pathlib import Path

import numpy as np

from latefleet.corpus.documents import read_documents
from latefleet.corpus.queries import read_qrels, read_queries
from latefleet.corpus.vectors import VectorsFolder
from latefleet.encoder.checkpoint import resolve
from latefleet.encoder.encoder import Encoder
from latefleet.encoder.spec import DEFAULT_MODEL

K = 10
FINALISTS = 50  # only a query's best documents under fp32 can plausibly enter its top 10
SCAN_DOCUMENTS = 64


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

    finalists = best_documents(np.stack(encoded["fp32"]), stored)
    vectors = {
        int(number): stored.vectors[stored.offsets[number] : stored.offsets[number + 1]]
        for number in np.unique(finalists)
    }
    cosines = np.einsum("qtd,qtd->qt", encoded["auto"], encoded["fp32"])
    print(f"\nlowest cosine of a query vector with fp32: {cosines.min():.6f}")
    share = agreement(encoded["auto"], vectors, finalists)
    print(f"fp32 top {K} kept over {len(queries)} queries: {share:.4f}")
    if options.encode_finalists:
        fresh = encoders["auto"].encode_documents([documents[n] for n in vectors], options.truncate)
        share = agreement(encoded["auto"], dict(zip(vectors, fresh, strict=True)), finalists)
        print(f"with their {len(fresh):,} finalists encoded by the default too: {share:.4f}")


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
    parser.add_argument("--queries", type=int, default=100, help="how many to time and compare")
    parser.add_argument("--documents", type=int, default=24, help="how many to time")
    parser.add_argument("--truncate", type=int, default=300)
    parser.add_argument(
        "--encode-finalists",
        action="store_true",
        help="also compare with the documents encoded by the default encoder (slower)",
    )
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


def best_documents(queries: np.ndarray, stored: VectorsFolder) -> np.ndarray:
    """[queries, FINALISTS] document numbers by exhaustive MaxSim, best first."""
    scores = []
    for first in range(0, len(stored.offsets) - 1, SCAN_DOCUMENTS):
        offsets = stored.offsets[first : first + SCAN_DOCUMENTS + 1]
        block = stored.vectors[offsets[0] : offsets[-1]].astype(np.float32)
        starts = offsets[:-1] - offsets[0]
        scores.append(
            [np.maximum.reduceat(query @ block.T, starts, axis=1).sum(axis=0) for query in queries]
        )
    return np.argsort(-np.concatenate(scores, axis=1), kind="stable")[:, :FINALISTS]


def agreement(
    queries: list[np.ndarray], vectors: dict[int, np.ndarray], finalists: np.ndarray
) -> float:
    """The mean share of each row's first K finalists that these vectors also rank first."""
    shares = []
    for query, numbers in zip(queries, finalists, strict=True):
        scores = np.array([(query @ vectors[number].T).max(axis=1).sum() for number in numbers])
        shares.append(np.mean(np.argsort(-scores, kind="stable")[:K] < K))
    return float(np.mean(shares))


if __name__ == "__main__":
    main()
