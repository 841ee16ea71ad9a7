"""Turns a request's settings into the depths that one shard's cascade uses."""

from dataclasses import replace
from functools import lru_cache
from math import ceil, log, log2
from typing import NamedTuple

from latefleet.api.settings import MAX_EFFORT, SearchSettings

MOST_OUTLIERS = 2**19  # that a shard copies together, and that a hard query scans
DISTINCT_CELLS = 0.45  # the share of a sentence's chosen cells that are distinct
_USUAL_TOKENS = 32
_FEW_DOCUMENTS = 90  # rescoring this many costs about as much as probing and pruning
# In the time that rescoring one vector takes: finding a document's vectors; reading a list entry.
_DOCUMENT_COST, _ENTRY_COST = 16, 1 / 10
_FILTERED_EFFORT = 2
_LEAST_DEEPENING_EFFORT = 0.5
_MAX_CHARGE = 8  # mean lengths; so one long document cannot use up a default budget


class Size(NamedTuple):
    """The sizes of a shard that its default depths depend on."""

    documents: int
    vectors: int
    ncentroids: int
    groups: int
    share: float = 1.0  # of the index's documents


class Plan(NamedTuple):
    k: int
    exhaustive: bool
    ngroups: int  # probe: groups opened per query vector
    ncells: int  # probe: cells opened per query vector
    threshold: float  # prune: centroid scores below it count for nothing
    min_pruned: int  # prune: candidates that are always examined
    max_pruned: int  # prune: the most candidates examined
    max_pruned_vectors: int  # prune: past min_pruned, stop once this many vectors were examined
    rank: int  # prune and select: what a candidate must be able to reach; at least k
    caution: float  # prune: standard deviations by which a candidate may be underrated
    min_ndocs: int  # select: survivors that are always selected, budget allowing
    max_ndocs: int  # select: the most survivors selected
    margin: float  # select: take estimates within this many standard deviations of that rank
    max_vectors: int  # select: the most vectors to rescore, though the best k are always taken
    max_charge: int  # select: the most that one row counts against max_vectors
    shortlist: bool = False  # stop before the rescore, and answer with estimates
    adaptive: bool = False  # the caller fixed no depth, so a back end may score more than this asks
    may_deepen: bool = False  # prune: give up on a hard query, so that the `deeper` plan runs
    weak: float = 0.0  # prune: the share of a perfect score below which an estimate is weak
    min_strong: int = 0  # prune: a query is hard if fewer of its first estimates are not weak
    max_survivors: int = 0  # prune: a query is hard if more candidates than this are promising
    deep_outliers: int = 0  # the `deeper` plan's
    outliers: int = 0  # gather: rows added because an outlier of theirs matches the query


@lru_cache(maxsize=256)
def make_plan(settings: SearchSettings, size: Size, shortlist: bool = False) -> Plan:
    k, effort = max(1, min(int(settings.k), size.documents)), settings.effort or 1.0
    # A shard's k-th hit is about the index's (k / share)-th. The fewer hits, the more a miss costs,
    # so it looks for its share of ten at least, and more in case the best lie in one shard.
    tenth = ceil(10 * size.share)
    rank, min_strong = (
        max(k, min(ceil(10 * size.share**0.5), size.documents)),
        max(4, tenth, k // 4),
    )
    strict = (10 * size.share / max(k, tenth)) ** 0.4
    # The largest of n errors grows as the square root of log n.
    crowding = max(1, log(max(1, size.documents) / size.share, 5000))
    depth = (max(k, tenth) / 10) ** 0.35 * effort**0.75
    ncells = settings.ncells or ceil(24 * depth * max(1, size.ncentroids / 2**14) ** 0.3)
    ngroups = max(ceil(12 * depth * max(1, size.groups / 700) ** 0.8), ncells // 3)

    spare, length = ceil((rank + 10) * effort), size.vectors / max(1, size.documents)
    if settings.ndocs:
        min_ndocs = max_ndocs = max(k, settings.ndocs)
        max_vectors = size.vectors
    else:
        min_ndocs, max_ndocs = rank, rank + ceil(2 * spare * crowding**2)
        max_vectors = ceil(2.5 * max_ndocs * length)
    min_pruned = max(min_ndocs, ceil(24 * effort * max(1, k / 10) ** 0.5) + max(k, tenth))
    max_pruned = min_pruned + ceil(24 * spare * max(1, size.documents / 5000) ** 0.3)
    threshold = settings.centroid_threshold
    adaptive = threshold is None and not (settings.ncells or settings.ndocs or settings.max_vectors)
    return Plan(
        k=k,
        exhaustive=settings.exhaustive,
        ngroups=min(ngroups, size.groups),
        ncells=min(int(ncells), size.ncentroids),
        threshold=-1.0 if threshold is None else float(threshold),
        min_pruned=min(int(min_pruned), size.documents),
        max_pruned=min(int(max_pruned), size.documents),
        max_pruned_vectors=ceil(2 * max_pruned * length),
        rank=rank,
        caution=max(0.0, 2.2 + 0.8 * strict + 0.4 * log2(effort)) * crowding**0.5,
        min_ndocs=int(min_ndocs),
        max_ndocs=int(max_ndocs),
        margin=(0.45 + 0.8 * ((10 / k) ** 0.4 if shortlist else strict))
        * (effort * crowding) ** 0.5,
        max_vectors=int(settings.max_vectors or max_vectors),
        max_charge=size.vectors if settings.max_vectors else ceil(_MAX_CHARGE * length),
        shortlist=shortlist and not settings.exhaustive,
        adaptive=adaptive,
        may_deepen=adaptive and effort >= _LEAST_DEEPENING_EFFORT and not settings.exhaustive,
        weak=0.4 * (10 * size.share / min_strong) ** 0.1 * effort**0.15,
        min_strong=min_strong,
        max_survivors=8 * int(min_pruned),
        deep_outliers=ceil(192 * effort * max(k / 10, size.share) ** 0.5),
    )


@lru_cache(maxsize=256)
def deeper(plan: Plan, rows: int) -> Plan:
    """The plan for a hard query, whose best scores among so many rows are weak or flat."""
    if not plan.may_deepen:
        return plan
    return plan._replace(
        ngroups=5 * plan.ngroups,
        ncells=3 * plan.ncells,
        max_pruned=10 * plan.max_pruned,
        max_pruned_vectors=10 * plan.max_pruned_vectors,
        caution=1.3 * plan.caution,
        max_ndocs=plan.max_ndocs + 8 * (plan.min_pruned - plan.rank),
        margin=1.5 * plan.margin,
        max_vectors=4 * plan.max_vectors,
        may_deepen=False,
        outliers=min(plan.deep_outliers, rows // 2),  # the prune measures its gaps on the rest
    )


@lru_cache(maxsize=256)
def plan_for_filter(plan: Plan, settings: SearchSettings, size: Size, matching: int) -> Plan:
    """The plan when a filter or a list of ids leaves only `matching` documents.

    The best of them match the query less well than the shard's best do. They lie in more distant
    cells and their scores are closer together, so the search goes deeper. If it costs less to score
    them all, it does that.
    """
    effort = min(_FILTERED_EFFORT * (settings.effort or 1.0), MAX_EFFORT)
    wider = make_plan(replace(settings, effort=effort), size, plan.shortlist)
    rarity = size.documents / max(1, matching)
    ncells = min(int(settings.ncells or wider.ncells * rarity**0.25), size.ncentroids)
    entries = DISTINCT_CELLS * _USUAL_TOKENS * ncells * size.vectors / size.ncentroids
    rescoring = _DOCUMENT_COST + size.vectors / max(1, size.documents)
    cascade = plan.min_pruned + _FEW_DOCUMENTS + entries * _ENTRY_COST / rescoring
    if matching <= cascade and settings.max_vectors is None:
        return plan._replace(exhaustive=True, shortlist=False, may_deepen=False)
    return wider._replace(
        ncells=ncells, ngroups=min(int(wider.ngroups * rarity**0.15), size.groups)
    )


def widened(settings: SearchSettings, size: Size) -> SearchSettings:
    """The next settings to try when these found fewer than k documents."""
    plan = make_plan(settings, size)
    if plan.threshold > -1:
        return replace(settings, centroid_threshold=None)
    if plan.ncells < size.ncentroids:
        return replace(settings, ncells=min(8 * plan.ncells, size.ncentroids))
    return replace(settings, exhaustive=True)  # the rest have no vectors, so no cell lists them
