"""Runs the Helm chart's pods in network namespaces, and kills them under searches and writes.

    python scripts/kubernetes_drill.py INDEX --queries FILE [--upgrade-from CHECKOUT]

Prints a line of JSON for each drill, with what it `missed`. The exit status is 1 if any missed
something. It works on a copy of INDEX. Needs Linux, `helm`, `ip`, `nsenter` and `unshare`.
"""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path

from drill.lab import isolate

DRILLS = ("head", "coordinator", "worker", "eviction", "controller", "head_and_volume")


def judge(figures: dict, timed: bool) -> list[str]:
    met = {
        "its own condition": figures.get("holds", True),
        "no failed search": not figures.get("failed") or figures.get("may_interrupt"),
        "no wrong answer": not figures.get("wrong"),
        "no lost write": not figures.get("lost"),
        "searches answered again within 60 s": figures.get("outage_s", 0) <= 60 or not timed,
    }
    return [name for name, is_met in met.items() if not is_met]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("index", type=Path)
    add("--queries", type=Path, required=True, help="texts, or vectors in an .npz")
    add("--drills", nargs="*", choices=DRILLS, default=DRILLS, metavar="NAME", help=str(DRILLS))
    add("--upgrade-from", type=Path, help="a checkout of the last release, which serves first")
    add("--head-away-seconds", type=float, default=90, help="before the head is replaced")
    add("--logs", type=Path, help="a folder to copy the containers' logs into")
    add("--untimed", action="store_true", help="judge answers alone")
    options = parser.parse_args()
    isolate()

    from kube.control_plane import ControlPlane
    from kube.exercises import CLAIM, Drills

    from cluster.quality.evaluation import load_queries
    from coordinator import Searcher

    searcher = Searcher.open(options.index, device="cpu")
    truth = [
        (query, {hit.id: hit.score for hit in searcher.search(query, k=20).hits})
        for query in list(load_queries(options.queries).values())[:100]
    ]
    missed = []

    def report(name: str, figures: dict) -> None:
        missed.append(judge(figures, timed=not options.untimed))
        print(json.dumps({"drill": name, "missed": missed[-1], **figures}), flush=True)

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        shutil.copytree(options.index, Path(folder, CLAIM, "index"))
        plane = ControlPlane(Path(folder))
        try:
            drills = Drills(plane, truth, searcher.status().dim, options.head_away_seconds)
            if options.upgrade_from:
                report("upgrade", drills.upgrade(options.upgrade_from.resolve()))
            else:
                report("install", drills.install())
            for name in ("scale", *options.drills):
                report(name, getattr(drills, name)())
        finally:
            plane.replacing.acquire()
            for pod in plane.pods({}):
                pod.kill()
            for log in Path(folder).glob("*.log") if options.logs else ():
                shutil.copy(log, options.logs)
    return int(any(missed))


if __name__ == "__main__":
    sys.exit(main())
