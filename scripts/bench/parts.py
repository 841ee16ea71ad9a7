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
from .collection import DOCUMENT_TOKENS, HALVES, KINDS, QUERY_TOKENS, SHORT, Collection
from .engines import BASELINE, OURS, PEER_NBITS, PEERS
from .recall.scenarios import Scenarios
from .runner import Runner
from .server import LATEFLEET_ARGUMENTS
from .usage import watch

Rows = list[dict[str, Any]]

PARTS = (
    "build", "search", "defaults", "recall", "baseline", "shards", "memory", "cold", "text",
    "text_build",
)  # fmt: skip
_EVERY_KIND = [f"{kind}-{half}" for half in HALVES for kind in KINDS]
_EASY_AND_HARD = ["sentences-test", "rare-test", "foreign-test"]
_TEXT_PEER = "colbert-ai"
_TEXT_QUERIES, _TEXT_DOCUMENTS, _BUILD_DOCUMENTS = 100, 64, 200

log = logging.getLogger(__name__)


@dataclass
class Benchmark:
    runner: Runner
    collection: Collection
    engines: Sequence[str]
    query_sets: Sequence[str] | None  # or else each part's own, as with `ks`
    ks: Sequence[int] | None
    scenarios: Sequence[str]
    nbits: int  # latefleet's; the peers always have two
    seconds: float
    rebuild: Sequence[str]
    ready_centroids: bool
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
        cases = self._cases()
        for case in cases:
            [searched] = Scenarios(self.collection, self._built(OURS), [case["query_set"]]).built()
            case["exhaustive"] = searched["exhaustive"]
        return self._study("defaults", ids=self._ids(), cases=cases)

    def recall(self) -> Rows:
        scenarios = Scenarios(self.collection, self._built(OURS), self._sets(_EVERY_KIND))
        cases = [
            case | {"k": k}
            for name in self.scenarios
            for case in getattr(scenarios, name)()
            for k in self._ks(1, 10, 100)
        ]
        return self.runner.call(OURS, "recall.measure:at_defaults", threads=1, cases=cases)

    def baseline(self) -> Rows:
        """Each checkout searches an index of its own, to match what the other's defaults keep."""
        if not self.runner.baseline:
            return []
        cases = {
            engine: [
                case | {"k": k, "label": {"engine": engine, "query_set": query_set}}
                for query_set in self._sets(_EASY_AND_HARD)
                for case in Scenarios(self.collection, self._built(engine), [query_set]).built()
                for k in self._ks(10, 1000)
            ]
            for engine in (OURS, BASELINE)
        }

        def sweep(engine: str) -> Rows:
            return self.runner.call(engine, "recall.measure:by_effort", 1, cases=cases[engine])

        ours, theirs = sweep(OURS), sweep(BASELINE)
        for case, other in zip(cases[OURS] + cases[BASELINE], theirs + ours, strict=True):
            case["match"] = other["kept"]
        return sweep(OURS) + sweep(BASELINE)

    def shards(self) -> Rows:
        return self._study("shards", ids=self._ids(), case=self._case(self._sets()[0], 10))

    def memory(self) -> Rows:
        return self._study("memory", case=self._case(self._sets()[0], 10))

    def cold(self) -> Rows:
        return self._study("cold", case=self._case(self._sets()[0], 10))

    def text(self) -> Rows:
        """On every core, with queries and documents cut at the same lengths."""
        if self.collection.synthetic:
            return []
        query_set = self._sets()[0]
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
        nbits = PEER_NBITS if engine in PEERS else self.nbits
        ready = (
            self.collection.peer_centroids() if self.ready_centroids and engine in PEERS else None
        )
        build = Build.of(self.runner.cache, self.collection.name, engine, nbits, pins_model, ready)
        if build not in self._costs:
            vectors = self.collection.vectors()
            self._costs[build] = build.ensure(self.runner, vectors, engine in self.rebuild)
        return build

    def _study(self, name: str, **arguments: Any) -> Rows:
        index = self._built(OURS).index
        return self.runner.call(OURS, f"studies:{name}", threads=1, index=index, **arguments)

    def _sets(self, usual: Sequence[str] = ("test", SHORT)) -> Sequence[str]:
        return self.query_sets or usual

    def _ks(self, *usual: int) -> list[int]:
        return [k for k in self.ks or usual if k <= self.collection.depth]

    def _cases(self) -> Rows:
        ks = [k for k in self._ks(10, 100, 1000) if k >= 10]
        return [
            self._case(query_set, k)
            for query_set in self._sets()
            for k in ks
            if query_set != SHORT or k == min(ks)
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
