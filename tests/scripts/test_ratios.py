import pytest

from scripts.bench import ratios
from scripts.bench.timing import recall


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
