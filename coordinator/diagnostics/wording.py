"""A verdict in words, for the command line and the console."""

from latefleet.api.explanations import FILTER, PROBE, PRUNE, RANK, SELECT, Verdict
from latefleet.api.settings import MAX_K

_CAUSES = {
    FILTER: "The search's filter or ids exclude it.",
    PROBE: "None of its vectors is in a cell that the query opened.",
    PRUNE: "It was a candidate, but its centroid scores were too low.",
    SELECT: "It survived the prune, but was not among the documents rescored.",
    RANK: "Its score is not among the best {k:,}.",
    None: "It is hit {rank}.",
}


def reason(verdict: Verdict, k: int) -> str:
    cause = _CAUSES[verdict.lost_at].format(k=k, rank=verdict.rank)
    rank = f"{verdict.exhaustive_rank:,}" if verdict.exhaustive_rank else f"past {MAX_K:,}"
    how = "would rank" if verdict.lost_at == FILTER else "ranks"
    words = f"{cause} With a score of {verdict.score:.3f}, it {how} {rank} in an exhaustive search."
    if verdict.fix:
        changes = (
            f"no {n}" if value is None else f"{n}={value}" for n, value in verdict.fix.items()
        )
        words += f" A search with {' and '.join(changes)} finds it."
    return words
