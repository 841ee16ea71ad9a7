"""The parts of the benchmark. Each returns the rows of one table, for one collection."""

import json
import logging
import os
import random
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from latefleet.corpus.vectors import VectorsFolder

from .builds import Build
from .collection import DOCUMENT_TOKENS, QUERY_TOKENS, SHORT, Collection
from .engines import OURS, PEER_NBITS
from .runner import Runner
from .server import LATEFLEET_ARGUMENTS
from .usage import watch

Rows = list[dict[str, Any]]

PARTS = ("build", "search", "defaults", "shards", "memory", "cold", "text", "text_build")
_TEXT_PEER = "colbert-ai"
_TEXT_QUERIES, _TEXT_DOCUMENTS, _BUILD_DOCUMENTS = 100, 64, 200

log = logging.getLogger(__name__)


@dataclass
class Benchmark:
    runner: Runner
    collection: Collection
    engines: Sequence[str]
    query_sets: Sequence[str]
    ks: Sequence[int]
    nbits: int  # latefleet's; the peers always have two
    seconds: float
    rebuild: Sequence[str]
    _costs: dict[Build, dict[str, Any]] = field(default_factory=dict)

    def build(self) -> Rows:
        return [self._costs[self._built(engine)] for engine in self.engines]

    def search(self) -> Rows:
        builds, cases = [self._built(engine) for engine in self.engines], self._cases()
        rows = []
        for build in builds:
            log.info("Sweeping %s on %s", build.engine, self.collection.name)
            rows += self.runner.call(
                build.engine,
                "sweep:sweep",
                threads=1,
                name=build.engine,
                index=build.index,
                model=None if build.engine == OURS else self.runner.model,
                ids=self._ids() if build.engine == OURS else None,
                cases=cases,
                seconds=self.seconds,
            )
        return rows

    def defaults(self) -> Rows:
        build, cases = self._built(OURS), self._cases()
        for case in cases:
            case["stored"] = path = build.folder / f"exhaustive-{case['query_set']}.json"
            if not path.exists():
                log.info("Making %s", path)
                inputs = {"queries": case["queries"], "depth": self.collection.depth, "path": path}
                self.runner.call(OURS, "studies:stored_truth", None, index=build.index, **inputs)
        return self._study("defaults", ids=self._ids(), cases=cases)

    def shards(self) -> Rows:
        return self._study("shards", ids=self._ids(), case=self._case(self.query_sets[0], 10))

    def memory(self) -> Rows:
        return self._study("memory", case=self._case(self.query_sets[0], 10))

    def cold(self) -> Rows:
        return self._study("cold", case=self._case(self.query_sets[0], 10))

    def text(self) -> Rows:
        """On every core, with queries and documents cut at the same lengths."""
        if self.collection.synthetic:
            return []
        query_set = self.query_sets[0]
        queries = _sample(
            [text for _, text in self.collection.query_texts(query_set)], _TEXT_QUERIES
        )
        documents = _sample(self.collection.document_texts(), _TEXT_DOCUMENTS)
        texts = {"documents": documents, "document_tokens": DOCUMENT_TOKENS}
        latencies = self.runner.call(
            OURS,
            "engines.latefleet:search_text",
            None,
            index=self._built(OURS, pins_model=True).index,
            queries=queries,
            vectors=self.collection.queries(query_set),
            query_tokens=QUERY_TOKENS,
        )
        rows = [{"engine": OURS, "task": task, **each} for task, each in latencies.items()]
        encoding = {OURS: self.runner.call(OURS, "engines.latefleet:encode_text", None, **texts)}
        if _TEXT_PEER in self.engines:
            encoding[_TEXT_PEER] = peer = self.runner.call(
                _TEXT_PEER,
                "engines.colbert_ai:measure_text",
                len(os.sched_getaffinity(0)),
                index=self._built(_TEXT_PEER).index,
                model=self.runner.model,
                queries=queries,
                **texts,
            )
            assert peer["vectors"] == encoding[OURS]["vectors"], "the two encoded different tokens"
            rows.append({"engine": _TEXT_PEER, "task": "text in process", **peer["search"]})
        tokens = encoding[OURS]["tokens"]
        return rows + [
            {"engine": engine, "task": "encode documents", "tokens_per_s": tokens / each["seconds"]}
            for engine, each in encoding.items()
        ]

    def text_build(self) -> Rows:
        """Whole builds of a sample of the corpus, start-up included."""
        if self.collection.synthetic:
            return []
        documents = _sample(self.collection.document_texts(), _BUILD_DOCUMENTS)
        with tempfile.TemporaryDirectory(dir=self.runner.cache) as folder:
            corpus = Path(folder, "corpus.jsonl")
            rows = ({"id": str(n), "text": text} for n, text in enumerate(documents))
            corpus.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
            index = Path(folder, OURS)
            command = ["build", corpus, "--index", index, "--truncate", DOCUMENT_TOKENS]
            builds = {OURS: self.runner.python(OURS, [*LATEFLEET_ARGUMENTS, *command])}
            if _TEXT_PEER in self.engines:
                inputs = {
                    "documents": documents,
                    "index": Path(folder, _TEXT_PEER),
                    "model": self.runner.model,
                    "document_tokens": DOCUMENT_TOKENS,
                }
                builds[_TEXT_PEER] = self.runner.start(
                    _TEXT_PEER, "engines.colbert_ai:build_from_text", None, inputs
                )
            costs = []
            for engine, started in builds.items():
                with started as process:
                    costs.append({"engine": engine, "documents": len(documents), **watch(process)})
        return costs

    def _built(self, engine: str, pins_model: bool = False) -> Build:
        nbits = self.nbits if engine == OURS else PEER_NBITS
        build = Build.of(self.runner.cache, self.collection.name, engine, nbits, pins_model)
        if build not in self._costs:
            vectors = self.collection.vectors()
            self._costs[build] = build.ensure(self.runner, vectors, engine in self.rebuild)
        return build

    def _study(self, name: str, **arguments: Any) -> Rows:
        index = self._built(OURS).index
        return self.runner.call(OURS, f"studies:{name}", threads=1, index=index, **arguments)

    def _cases(self) -> Rows:
        return [
            self._case(query_set, k)
            for query_set in self.query_sets
            for k in self.ks
            if k <= self.collection.depth and (query_set != SHORT or k == min(self.ks))
        ]

    def _case(self, query_set: str, k: int) -> dict[str, Any]:
        queries, truth = self.collection.queries(query_set), self.collection.truth(query_set)
        return {"query_set": query_set, "k": k, "queries": queries, "truth": truth}

    def _ids(self) -> str:
        path = self._built(OURS).folder / "ids.json"
        path.write_text(json.dumps(list(VectorsFolder.open(self.collection.vectors()).ids())))
        return str(path)


def _sample(texts: list[str], count: int) -> list[str]:
    return random.Random(0).sample(texts, min(count, len(texts)))
