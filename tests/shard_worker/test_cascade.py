"""Operations on a whole batch's hits, against the same on each query's list."""

from types import SimpleNamespace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from latefleet.api.traces import COLUMN, LATENCY, empty_traces
from shard_worker.cascade import TopDocs

NAMES = SimpleNamespace(ids=lambda rows: [str(row % 7) for row in rows])
HITS = st.lists(st.tuples(st.integers(0, 30), st.sampled_from([-1.5, -0.0, 0.0, 2.0])), max_size=5)


def ranked(hits):
    return sorted(hits, key=lambda hit: (-hit[1], str(hit[0] % 7), hit[0]))


def batch(lists):
    rows, scores = np.reshape([hit for hits in lists for hit in hits], (-1, 2)).T
    columns = rows.astype(np.int64), scores, np.full(len(lists), -1.0), empty_traces(len(lists)) + 1
    return TopDocs.counted(np.array(list(map(len, lists)), np.int64), *columns)


def listed(found):
    return [list(zip(each.rows, each.scores, strict=True)) for each in found.split()]


@given(st.lists(st.tuples(HITS, HITS), min_size=1, max_size=4), st.integers(1, 6))
def test_a_merge_ranks_each_querys_hits_with_ties_by_id(pairs, k):
    one, other = (batch(list(map(ranked, side))) for side in zip(*pairs, strict=True))
    found = one.merged(other, NAMES).first(k)
    assert listed(found) == [ranked(a + b)[:k] for a, b in pairs]
    assert found.traces[0, [COLUMN["query_tokens"], COLUMN["token_hits"]]].tolist() == [1, 2]


@given(st.lists(st.tuples(HITS, st.none() | HITS), min_size=1, max_size=4))
def test_queries_that_were_searched_again_have_the_new_hits_and_the_time_of_both(pairs):
    again = {at: new for at, (_, new) in enumerate(pairs) if new is not None}
    first = batch([old for old, _ in pairs])
    found = first.replaced(np.array(list(again), np.int64), batch(list(again.values())))
    assert listed(found) == [again.get(at, old) for at, (old, _) in enumerate(pairs)]
    assert found.traces[:, LATENCY].tolist() == [1 + (at in again) for at in range(len(pairs))]
    assert (found.traces[:, :LATENCY] == 1).all()
