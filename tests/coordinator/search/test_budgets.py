from hypothesis import given
from hypothesis import strategies as st

from coordinator.search.budgets import ShardSize, could_do_better, divide
from latefleet.api.settings import SearchSettings

EVEN = ShardSize(documents=1000, vectors=100_000)
sizes = st.lists(
    st.builds(
        lambda n, length: ShardSize(n, n * length), st.integers(0, 10**7), st.integers(0, 900)
    ),
    min_size=1,
    max_size=12,
)


def test_a_share_is_the_binomial_mean_plus_a_margin():
    shares = divide(SearchSettings(k=100, ndocs=1024, max_vectors=80_000, ncells=3), [EVEN] * 8)
    # k: 12.5 + 2.5 * 3.31; ndocs: 128 + 1.5 * 10.58
    expected = SearchSettings(k=21, ndocs=144, max_vectors=10_000, ncells=3)
    assert shares == dict.fromkeys(range(8), expected)


def test_one_shard_and_exhaustive_searches_get_everything():
    settings = SearchSettings(k=100, ndocs=500, max_vectors=999)
    assert divide(settings, [ShardSize(0, 0), EVEN]) == {1: settings}
    exhaustive = SearchSettings(k=100, exhaustive=True)
    assert divide(exhaustive, [EVEN] * 2) == {0: exhaustive, 1: exhaustive}


@given(sizes, st.integers(1, 100_000), st.integers(1, 10**6), st.integers(12, 2**62))
def test_shares_cover_k_and_ndocs_and_stay_within_the_budget(sizes, k, ndocs, budget):
    shares = divide(SearchSettings(k=k, ndocs=ndocs, max_vectors=budget), sizes)
    assert list(shares) == [shard for shard, size in enumerate(sizes) if size.documents]
    assert sum(share.max_vectors for share in shares.values()) <= budget
    if shares:
        assert max(share.k for share in shares.values()) <= k
        assert sum(share.k for share in shares.values()) >= k
        assert sum(share.ndocs for share in shares.values()) >= ndocs


def test_a_shard_is_not_asked_again_for_what_it_already_gave():
    one = SearchSettings(k=1)
    assert not could_do_better(1, False, one, one)
    assert not could_do_better(1, False, SearchSettings(k=2), SearchSettings(k=5))
    assert could_do_better(1, False, one, SearchSettings(k=5))
    assert could_do_better(1, False, SearchSettings(1, ndocs=6), SearchSettings(1, ndocs=9))


def test_a_smaller_budget_counts_only_if_it_was_reached():
    share, totals = SearchSettings(1, max_vectors=50), SearchSettings(1, max_vectors=100)
    for reached in (False, True):
        assert could_do_better(1, reached, share, totals) == reached
