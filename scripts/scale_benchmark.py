"""Synthetic corpora at scale: many short documents, many segments, and a billion vectors.

    python scripts/scale_benchmark.py documents COLLECTION FOLDER [--documents 100000]
    python scripts/scale_benchmark.py gather COLLECTION FOLDER [--far 1000000] [--segments 120]
    python scripts/scale_benchmark.py billion COLLECTION FOLDER [--vectors N] [--steps build ...]

COLLECTION is one that scripts/benchmark.py has cached, with `vectors/` and `queries-test.npz`. The
corpora are stitched from its token vectors, and searched with its queries. Indexes are kept in
FOLDER, and an interrupted build resumes. Prints lines of JSON. Needs Linux, and root for `serve`.
"""

import argparse
import json
from pathlib import Path

from bench.timing import load_queries
from scale import billion, documents, gather


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parts = parser.add_subparsers(required=True)

    def add_part(name: str, run: object, queries: int) -> argparse.ArgumentParser:
        part = parts.add_parser(name)
        part.set_defaults(run=run)
        part.add_argument("collection", type=Path)
        part.add_argument("folder", type=Path)
        part.add_argument("--queries", type=int, default=queries)
        return part

    part = add_part("documents", documents.run, 64)
    part.add_argument("--documents", type=int, default=100_000)
    part = add_part("gather", gather.run, 32)
    part.add_argument("--far", type=int, default=1_000_000)
    part.add_argument("--segments", type=int, default=120)
    part.add_argument("--base", type=Path, help="an index to start from (default: the collection)")
    part = add_part("billion", billion.run, 32)
    part.add_argument("--vectors", type=int, default=10**9)
    part.add_argument("--nbits", type=int, default=2)
    part.add_argument("--steps", nargs="+", choices=billion.STEPS, default=billion.STEPS)

    options = vars(parser.parse_args())
    run, collection, folder = map(options.pop, ("run", "collection", "folder"))
    queries = load_queries(collection / "queries-test.npz")[: options.pop("queries")]
    folder.mkdir(parents=True, exist_ok=True)
    print(json.dumps({"synthetic_from": str(collection), **options}, default=str), flush=True)
    for figures in filter(None, run(folder, collection / "vectors", queries, **options)):
        print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
