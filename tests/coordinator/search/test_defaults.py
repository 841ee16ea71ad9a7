from coordinator.search.budgets import with_defaults
from latefleet import SearchSettings

STORED = {"k": 10, "ndocs": 40, "ncells": 8}


def test_stored_settings_fill_what_is_left_out_and_counts_grow_with_k():
    assert with_defaults(SearchSettings(5, ncells=2), STORED) == SearchSettings(5, 2, ndocs=40)
    assert with_defaults(SearchSettings(100), STORED) == SearchSettings(100, 26, ndocs=400)
    deepest = with_defaults(SearchSettings(100_000), {"k": 1, "ncells": 2**24, "ndocs": 2**30})
    assert (deepest.ncells, deepest.ndocs) == (2**24, 2**30)


def test_an_effort_is_not_held_back_by_stored_depths():
    assert with_defaults(SearchSettings(effort=8), STORED) == SearchSettings(effort=8)
