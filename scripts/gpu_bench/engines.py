"""Times the encoder in process, and then latefleet and its peers on a small set of its vectors."""

from collections.abc import Callable
from importlib import import_module
from time import perf_counter

import numpy as np
import torch
from bench.engines import SearchBatch, Settings, module_of
from bench.timing import recall, time_calls
from bench.truth import exhaustive_top

from latefleet.corpus.vectors import VectorsFolder
from latefleet.encoder.checkpoint import resolve
from latefleet.encoder.encoder import Encoder

from .inputs import model_of, read_corpus, read_queries
from .parts import Figures, Setup

_K, _BATCH, _QUERY_TOKENS = 10, 64, 32
_DOCUMENTS = 8_500  # about as many vectors as a small public collection has
_LEAST_COSINE = 0.999
_CHECKED_QUERIES = 4
_LEAST_FOUND = 0.8


def encoding(setup: Setup) -> Figures:
    spec, texts = resolve(model_of(setup)), read_queries(setup)
    start = perf_counter()
    encoder = Encoder(spec, device=setup.device)
    encoder.warm()
    load_s = perf_counter() - start
    alone, one = time_calls(lambda text: encoder.encode_queries([text])[0], texts, setup.seconds)
    batches, many = time_calls(encoder.encode_queries, [texts[:_BATCH]] * 20, setup.seconds)
    exact = Encoder(spec, precision="fp32").encode_queries(texts[:_CHECKED_QUERIES])
    pairs = [*zip(exact, alone, strict=False), *zip(exact, batches[-1], strict=False)]
    cosine = min((wanted * found).sum(1).min() for wanted, found in pairs)
    _write_collection(setup, encoder, texts)
    return {
        "load_s": load_s,
        "query": one,
        "batch": many | {"size": len(batches[0])},
        "least_cosine": cosine,
        "checks": {"like_float32": cosine >= _LEAST_COSINE},
    }


def latefleet(setup: Setup) -> Figures:
    stages: dict[str, float] = {}

    def build(vectors: str, index: str) -> None:
        from cluster.build.driver import build_index

        stages.update(build_index([vectors], index, device=setup.device).stages)

    def open_batches(index: str) -> SearchBatch:
        from coordinator import Searcher

        searcher = Searcher.open(index, device=setup.device)
        return lambda queries, k, settings: [
            [int(hit.id) for hit in result.hits]
            for result in searcher.search_batch(queries, k, **settings)
        ]

    figures = _measure(setup, "latefleet", build, open_batches, [{}, {"exhaustive": True}])
    return figures | {"build_stages": stages}


def fast_plaid(setup: Setup) -> Figures:
    return _measure_peer(setup, "fast-plaid", {"n_ivf_probe": 8, "n_full_scores": 1024})


def xtr_warp_rs(setup: Setup) -> Figures:
    return _measure_peer(setup, "xtr-warp-rs", {"nprobe": 32})


def _measure_peer(setup: Setup, name: str, settings: Settings) -> Figures:
    module, device = f"bench.{module_of(name)}", setup.device
    return _measure(
        setup,
        name,
        lambda vectors, index: import_module(module).build(vectors, index, "", device),
        lambda index: import_module(module).open_batches(index, device),
        [settings],
    )


def _measure(
    setup: Setup,
    name: str,
    build: Callable[[str, str], None],
    open_batches: Callable[[str], SearchBatch],
    sweep: list[Settings],
) -> Figures:
    """A build's time includes importing the engine, but not importing torch or starting CUDA."""
    vectors, index = setup.folder / "vectors", str(setup.folder / name)
    queries, truth = np.load(setup.folder / "queries.npy"), np.load(setup.folder / "truth.npy")
    torch.zeros(1, device=setup.device)
    start = perf_counter()
    build(str(vectors), index)
    build_s, search = perf_counter() - start, open_batches(index)

    def row(settings: Settings) -> Figures:
        seconds = setup.seconds / 2
        _, one = time_calls(lambda query: search(query[None], _K, settings), queries, seconds)
        found, many = time_calls(lambda batch: search(batch, _K, settings), [queries] * 5, seconds)
        return one | {
            "settings": settings,
            "queries_a_second": len(queries) / many["p50_ms"] * 1e3,
            "recall": recall(found[-1], truth, _K),
            "best_found": recall(found[-1], truth, 1),
        }

    rows = list(map(row, sweep))
    return {
        "vectors": len(VectorsFolder.open(vectors).vectors),
        "build_s": build_s,
        "searches": rows,
        "checks": {"ranked": all(each["best_found"] >= _LEAST_FOUND for each in rows)},
    }


def _write_collection(setup: Setup, encoder: Encoder, texts: list[str]) -> None:
    encoded = encoder.encode_documents([each["text"] for each in read_corpus(setup, _DOCUMENTS)])
    (folder := setup.folder / "vectors").mkdir()
    np.save(folder / "vectors.npy", np.concatenate(encoded, dtype=np.float16))
    np.save(folder / "lengths.npy", list(map(len, encoded)))
    (folder / "ids.txt").write_text("".join(f"{number}\n" for number in range(len(encoded))))
    queries = np.stack(encoder.encode_queries(texts, _QUERY_TOKENS))
    np.save(setup.folder / "queries.npy", queries)
    np.save(setup.folder / "truth.npy", exhaustive_top(VectorsFolder.open(folder), queries, _K)[0])
