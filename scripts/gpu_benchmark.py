"""Measures and checks latefleet on a GPU, from its kernels to a served cluster, within 8 minutes.

Prints a line of JSON as each part ends, and exits with status 1 if one failed or gave a wrong
answer. The part `shard` needs only torch, triton, numpy and numba, and a checkout. A part is
skipped if its packages are not installed.

With TRITON_INTERPRET=1 it runs on a CPU at a tiny size, which checks the script and the answers;
those times mean nothing.
"""

import argparse
import json
import os
import signal
import sys
from contextlib import closing, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory

PATHS = [str(folder) for folder in Path(__file__).resolve().parents[:2]]
sys.path[:0] = PATHS

from gpu_bench.parts import Part, Setup, has_failed, rounded, run_parts, with_needs  # noqa: E402

PRODUCT = ("ray", "zarr", "grpc", "faiss", "transformers")
PARTS = (
    Part("shard", ".shard:measure", 0.3),
    Part("inputs", ".inputs:make", 0.2, packages=PRODUCT),
    Part("text_build", ".commands:build_from_text", 0.4, ("inputs",)),
    Part("encoding", ".engines:encoding", 0.2, ("inputs",)),
    Part("serve", ".served:serve", 0.3, ("text_build",)),
    Part("text_search", ".served:text_search", 0.15, ("serve",)),
    Part("vector_search", ".served:vector_search", 0.15, ("serve",)),
    Part("filters", ".served:filters", 0.15, ("serve",)),
    Part("writes", ".served:writes", 0.2, ("serve",)),
    Part("scale", ".served:scale", 0.2, ("serve",)),
    Part("two_shards", ".served:two_shards", 0.2, ("text_build",)),
    Part("latefleet", ".engines:latefleet", 0.2, ("encoding",)),
    Part("fast-plaid", ".engines:fast_plaid", 0.15, ("encoding",), ("fast_plaid",)),
    Part("xtr-warp-rs", ".engines:xtr_warp_rs", 0.15, ("encoding",), ("xtr_warp",)),
    Part("training", ".commands:train", 0.3, ("inputs",), ("pandas",)),
)
COLLECTION_PARTS = (
    Part("collection_build", ".collection:build_collection", 0.4, ("inputs",)),
    Part("collection_search", ".collection:search", 0.4, ("collection_build",)),
    Part("collection_recall", ".collection:recall", 0.4, ("collection_build",)),
)
# Each size on a GPU, and on a CPU.
SIZES = {
    "vectors": (500_000_000, 200, "of the synthetic shard, or fewer if they do not fit"),
    "tokens": (780, 8, "of a document of that shard, on average"),
    "centroids": (2**18, 2**18, "of that shard, at most"),
    "queries": (256, 10, "for each measurement"),
    "documents": (300_000, 100, "of the corpus, at about 100 vectors each"),
    "seconds": (4.0, 0.2, "of each load on the server"),
    "limit": (480.0, 1800.0, "seconds for the whole run; each part may take a share"),
}


def main() -> int:
    is_trial = os.environ.get("TRITON_INTERPRET") == "1"
    names = [part.name for part in PARTS + COLLECTION_PARTS]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--parts", nargs="+", choices=names, help="with those that they need")
    parser.add_argument("--model", help="by default, ColBERTv2's architecture with random weights")
    parser.add_argument("--text", type=Path, help="a corpus to take phrases from")
    parser.add_argument("--collection", type=Path, help="a BEIR folder, to measure on instead")
    parser.add_argument("--keep", type=Path, help="a new folder, for the inputs and the indexes")
    for name, (*sizes, meaning) in SIZES.items():
        default = sizes[is_trial]
        parser.add_argument(f"--{name}", type=type(default), default=default, help=meaning)
    options = vars(parser.parse_args())
    if small := [name for name in SIZES if not options[name] > 0]:
        parser.error(f"--{small[0]} must be above 0")
    if (kept := options.pop("keep")) and kept.exists():
        parser.error(f"--keep needs a new folder, and {kept} exists")
    usual = COLLECTION_PARTS if options["collection"] else PARTS
    chosen = options.pop("parts") or [part.name for part in usual]
    parts, limit = with_needs(PARTS + COLLECTION_PARTS, chosen), options.pop("limit")
    if parts[-1] in COLLECTION_PARTS and not options["collection"]:
        parser.error(f"the part {parts[-1].name} needs --collection")
    os.environ["PYTHONPATH"] = os.pathsep.join([*PATHS, *filter(None, [os.getenv("PYTHONPATH")])])
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    failed = False
    with nullcontext(kept) if kept else TemporaryDirectory(prefix="gpu-benchmark-") as folder:
        (folder := Path(folder).resolve()).mkdir(parents=True, exist_ok=True)
        setup = Setup(folder, "cpu" if is_trial else "cuda", **options)
        with closing(run_parts(parts, setup, limit)) as reports:
            for report in reports:
                print(json.dumps(rounded(report)), flush=True)
                failed |= has_failed(report)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
