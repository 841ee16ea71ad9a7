"""Scales, breaks and overloads a cluster of several Ray nodes on this machine, under load.

    python scripts/drills.py INDEX --queries FILE [--drills NAME...]

Prints a line of JSON for each drill, with what it `missed`. The exit status is 1 if any missed
something. Needs Linux, `ip` and `unshare`.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from drill.lab import Lab, isolate

DRILLS = (
    *("scale", "kill", "freeze", "controller", "both", "overload", "soak"),
    *("remove_node", "partition", "restart", "stop", "grow"),
)


def judge(figures: dict, timed: bool) -> list[str]:
    met = {
        "its own condition": figures.get("holds", True),
        "no failed search": not figures.get("failed"),
        "no wrong answer": not figures.get("wrong"),
    }
    if timed:
        memory = figures.get("memory_bytes", [1])
        met |= {
            "none slower than 1 s": figures.get("slowest_s", 0) <= 1,
            "80% of the peak": figures.get("share_of_peak", 1) >= 0.8,
            "99% of refusals within 50 ms": figures.get("refusal_p99_s", 0) < 0.05,
            "memory within 2%": memory[-1] <= 1.02 * memory[0],
        }
    return [name for name, is_met in met.items() if not is_met]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("index", type=Path)
    add("--queries", type=Path, required=True, help="texts, or vectors in an .npz")
    add("--drills", nargs="+", choices=DRILLS, default=DRILLS, metavar="NAME", help=str(DRILLS))
    add("--overload-seconds", type=float, default=20)
    add("--overload-k", type=int, default=10, help="hits for each of its queries")
    add("--soak-seconds", type=float, default=1200)
    add("--untimed", action="store_true", help="judge answers alone, not speed or memory")
    options = parser.parse_args()
    isolate()

    from drill.exercises import Drills

    from cluster.quality.evaluation import load_queries

    queries = list(load_queries(options.queries).values())[:100]
    passed = True
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # short enough for Ray's sockets
        index = Path(folder, "index")  # links, so that the saved layout stays out of the original
        index.mkdir()
        for part in ("manifests", "codebooks", "segments"):
            (index / part).symlink_to(options.index.resolve() / part)
        lab = Lab(Path(folder))
        try:
            lab.start(workers=3)
            times = options.overload_seconds, options.soak_seconds
            drills = Drills(lab, index, queries, *times, options.overload_k)
            drills.serve()
            for name in options.drills:
                figures = getattr(drills, name)()
                missed = judge(figures, timed=not options.untimed)
                print(json.dumps({"drill": name, "missed": missed, **figures}), flush=True)
                passed &= not missed
        finally:
            lab.kill_all()
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
