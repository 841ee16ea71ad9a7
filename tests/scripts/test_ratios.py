import numpy as np
import pytest

from scripts.bench import ratios
from scripts.bench.recall.measure import shares_kept
from scripts.bench.timing import recall, worst_twentieth


def point(engine, recall, p50_ms, **settings):
    case = {"query_set": "test", "k": 10, "settings": settings}
    return {"engine": engine, "recall": recall, "p50_ms": p50_ms, **case}


OURS = [
    point("latefleet", 0.89, 0.1, effort=0.1),
    point("latefleet", 0.91, 0.2, effort=0.5),
    point("latefleet", 0.93, 0.4),
]
PEERS = [
    point("colbert-ai", 0.87, 4, ndocs=64),
    point("colbert-ai", 0.89, 10),
    point("fast-plaid", 0.90, 8, n_full_scores=64),
    point("fast-plaid", 0.95, 100),
]


def speedups(rule):
    rows = ratios.search_ratios(OURS + PEERS)
    return [row["times_faster"] for row in rows if row["rule"].startswith(rule)]


def test_the_headline_is_against_the_fastest_peer_setting_that_qualifies():
    assert speedups("ours at") == [8 / 0.2]
    assert speedups("defaults") == [10 / 0.4]


def test_equal_recall_skips_dominated_peers_and_claims_nothing_beyond_our_reach():
    assert speedups("equal recall") == [4 / 0.1, 8 / 0.2, None]


def test_cost_is_interpolated_between_measured_points_and_never_beyond():
    assert ratios.cost_at(OURS, 0.92) == pytest.approx((0.2 * 0.4) ** 0.5)
    assert ratios.cost_at(OURS, 0.88) is None
    assert ratios.cost_at(OURS, 0.94) is None


def test_recall_counts_missing_hits_and_only_the_queries_answered():
    assert recall([[1], [4, 9]], [[1, 2, 3], [9, 4, 5], [7, 8, 6]], k=2) == 0.75


def test_the_baseline_is_compared_at_what_each_default_keeps():
    def swept(engine, kept, ms, **settings):
        row = {"engine": engine, "query_set": "test", "k": 10, "settings": settings, "kept": kept}
        return row | {"p50_ms": ms, "mean_ms": 2 * ms}

    ours = [swept("latefleet", 0.9, 1, effort=0.5), swept("latefleet", 0.98, 4)]
    theirs = [swept("baseline", 0.94, 3), swept("baseline", 0.97, 9, effort=2)]
    at_theirs, at_ours = ratios.baseline_ratios(ours + theirs)
    assert at_theirs["kept"] == 0.94 and at_theirs["times_faster_p50"] == pytest.approx(1.5)
    assert at_ours["kept"] == 0.98 and at_ours["times_faster_mean"] is None


def test_a_tie_with_the_last_true_hit_counts_as_kept():
    best = np.array([[9.0, 8, 8, 7]] * 3)
    assert shares_kept([[9, 8], [8, 8], [9, 7]], best, 2).tolist() == [1, 0.5, 0.5]
    assert worst_twentieth(np.array([1.0] * 38 + [0.5, 0.0])) == 0.25
