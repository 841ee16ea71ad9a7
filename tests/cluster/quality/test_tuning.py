from math import inf

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cluster.quality.tuning import Trial, fewest_queries, lower_bound, split, tune
from latefleet import InvalidArgument


def engine(ceiling=1.0, shortfall=0.0, effort_costs=1.0):
    """Recall and cost both rise with depth, and a threshold only loses recall."""

    def run(settings):
        depth = settings.get("ndocs", 20) / 20 * settings.get("effort", 1)
        reach = depth * min(1, settings.get("ncells", 24) / 24)
        recall = min(ceiling, 1 - 0.05 / (1 + reach)) - shortfall
        recall -= 0.01 * ("centroid_threshold" in settings)
        return Trial(
            settings, recall, recall, depth * (effort_costs if "effort" in settings else 1), 0
        )

    return run


def test_settings_move_in_order_and_the_cheapest_that_reaches_is_chosen():
    tuned = tune(engine(effort_costs=0.5), engine(), 0.99, 10)
    moved = [name for trial in tuned.trials for name in trial.settings]
    assert list(dict.fromkeys(moved)) == ["ndocs", "centroid_threshold", "ncells", "effort"]
    assert tuned.reached and tuned.best.settings == {"effort": 4.0}
    assert tune(engine(effort_costs=2), engine(), 0.99, 10).best.settings == {"ndocs": 80}


def test_settings_that_fail_on_the_queries_held_back_are_deepened():
    tuned = tune(engine(), engine(shortfall=0.004), 0.99, 10)
    assert tuned.reached and tuned.held_back.recall >= 0.99 and tuned.best.recall >= 0.994


@pytest.mark.parametrize("capped", ["tuning", "held back"])
def test_a_recall_out_of_reach_is_not_claimed(capped):
    low, free = engine(ceiling=0.98), engine()
    tuned = tune(*((low, free) if capped == "tuning" else (free, low)), 0.99, 10)
    assert not tuned.reached and min(tuned.best.recall, tuned.held_back.recall) == 0.98


@given(st.floats(0.01, 0.999), st.integers(1, 100), st.integers(0, 400))
def test_enough_queries_are_left_to_show_the_recall_and_some_are_held_back(recall, k, count):
    try:
        tuning, held = split(range(count), recall, k)
    except InvalidArgument as error:
        assert "out of reach" in str(error) and count < 2 * fewest_queries(recall, k)
    else:
        assert held and sorted(tuning + held) == list(range(count))
        assert lower_bound([1.0] * len(tuning), k) >= recall


@pytest.mark.parametrize("recall", [0, 1, 95, inf, float("nan")])
def test_a_recall_is_a_share(recall):
    with pytest.raises(InvalidArgument, match="above 0 and below 1"):
        split(range(1000), recall, 10)


def test_the_bound_holds_as_often_as_it_claims_when_hard_queries_lose_many_hits():
    rng = np.random.default_rng(0)
    samples = rng.binomial(10, np.where(rng.random((400, 200)) < 0.1, 0.6, 0.99)) / 10
    too_high = [lower_bound(shares.tolist(), 10) > 0.951 for shares in samples]
    assert 0.01 < np.mean(too_high) < 0.08
