"""Runs latefleet beside colbert-ai, fast-plaid and xtr-warp-rs, on the same vectors and cores.

Vectors, truth, indexes and the peers' environment are made on first use and cached. Linux only.

parts:
  build       time, peak memory and size of each index, as recorded when it was built
  search      latency against recall for each engine's settings, from vectors, on one thread
  defaults    latefleet's default settings: recall on stored vectors, tail and stage times
  recall      the share of the exhaustive top k that the defaults keep, for each kind of query: as
              built, with a long document added, and (for scifact) after drift
  baseline    this checkout beside the one at --baseline, at equal recall
  shards      vectors rescored against recall, on 1 and on 8 shards
  memory      a shard's private memory beyond the runtime's own
  cold        latency with the index dropped from the page cache
  text        text to hits, and document encoding, beside colbert-ai, on every core
  text_build  a whole build from the text of 200 documents, beside colbert-ai
"""

import argparse
import logging
import shlex
import sys
from pathlib import Path

from bench import plot, report
from bench.collection import KINDS, SYNTHETIC, Collection
from bench.engines import BASELINE, OURS, PEERS
from bench.parts import PARTS, Benchmark
from bench.recall.scenarios import SCENARIOS
from bench.runner import Runner
from platformdirs import user_cache_path

from latefleet.api.errors import LatefleetError

ENGINES = (OURS, *PEERS)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--collections", nargs="+", default=["scifact"], metavar="NAME",
        help=f"folders under --data, or {', '.join(SYNTHETIC)} (default: scifact)")  # fmt: skip
    add("--parts", nargs="+", choices=PARTS, default=PARTS, metavar="PART", help="default: all")
    add("--engines", nargs="+", choices=ENGINES, metavar="ENGINE",
        help=f"of {', '.join(ENGINES)} (default: all; on synthetic corpora, {OURS})")  # fmt: skip
    add("--queries", nargs="+", metavar="SET",
        help="a file in qrels/; short: words of a title; or KIND-train or KIND-test, of "
        f"{', '.join(KINDS)} (default: each part's own)")  # fmt: skip
    add("-k", nargs="+", type=int, choices=(1, 10, 100, 1000), help="default: each part's own")
    add("--scenarios", nargs="+", choices=SCENARIOS, default=SCENARIOS, help="of the recall part")
    add("--baseline", type=Path, metavar="FOLDER", help="another checkout of latefleet")
    add("--avx2", action="store_true", help="compile latefleet's kernels for AVX2 alone")
    add("--nbits", type=int, choices=(1, 2, 4), default=2, help="latefleet's; peers always use 2")
    add("--seconds", type=float, default=1.5, help="of timing for each setting (default: 1.5)")
    add("--rebuild", nargs="+", action="extend", choices=(*ENGINES, BASELINE), default=[],
        metavar="ENGINE", help="build and time this engine's index again")  # fmt: skip
    add("--ready-centroids", action="store_true",
        help="run the peers' k-means for them, so that they can build a large corpus")  # fmt: skip
    add("--cache", type=Path, default=user_cache_path("latefleet-benchmark"),
        help="default: %(default)s")  # fmt: skip
    add("--data", type=Path, help="holds a BEIR folder for each collection (default: CACHE/data)")
    add("--output", type=Path, help="for the JSON, Markdown and plots (default: CACHE/results)")
    return parser.parse_args()


def run(options: argparse.Namespace) -> str:
    cache = options.cache.resolve()
    output, runner = (
        options.output or cache / "results",
        Runner(cache, options.baseline, options.avx2),
    )
    command = shlex.join(["python", "scripts/benchmark.py", *sys.argv[1:]])
    results: dict[str, report.Tables] = {}
    for name in options.collections:
        collection = Collection(name, cache, options.data or cache / "data")
        benchmark = Benchmark(
            runner,
            collection,
            engines=options.engines or ([OURS] if collection.synthetic else ENGINES),
            query_sets=options.queries,
            ks=options.k,
            scenarios=options.scenarios,
            nbits=options.nbits,
            seconds=options.seconds,
            rebuild=options.rebuild,
            ready_centroids=options.ready_centroids,
        )
        for part in options.parts:
            logging.getLogger("bench").info("%s: %s", name, part)
            results.setdefault(name, {})[part] = rows = getattr(benchmark, part)()
            markdown = report.write(results, command, output)  # a later failure loses nothing
            if part == "search" and rows:
                plot.draw(name, rows, output / f"{name}.png")
    logging.getLogger("bench").info("Wrote %s", output)
    return markdown


if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%X")
    logging.getLogger("bench").setLevel(logging.INFO)
    try:
        print(run(parse_arguments()), end="")
    except LatefleetError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
