from math import log2

import ir_measures
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cluster.quality.evaluation import judged_queries, load_queries, recall, relevance, trec_lines
from latefleet import InvalidArgument


def test_relevance_follows_the_returned_order_even_through_ties():
    run = {"q1": {"a": 1.0, "b": 1.0}, "q2": {"a": 2.0}}
    qrels = {"q1": {"b": 1}, "q2": {"z": 1}, "never searched": {"a": 1}}
    assert relevance(run, qrels) == pytest.approx({"nDCG@10": 0.5 / log2(3), "RR@10": 0.25})


IDS = st.sampled_from("abcdefghijklmnop")


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(IDS, min_size=1, unique=True), st.dictionaries(IDS, st.integers(-1, 3), min_size=1))
def test_relevance_agrees_with_ir_measures(hits, grades):
    run, qrels = {"q": {name: -float(rank) for rank, name in enumerate(hits)}}, {"q": grades}
    expected = ir_measures.calc_aggregate([ir_measures.nDCG @ 10, ir_measures.RR @ 10], qrels, run)
    assert relevance(run, qrels) == pytest.approx({str(m): v for m, v in expected.items()})


def test_a_query_with_no_hits_counts_as_a_miss():
    assert relevance({"q1": {"a": 1.0}, "q2": {}}, {"q1": {"a": 1}, "q2": {"a": 1}})["RR@10"] == 0.5


def test_recall_compares_only_the_top_tens():
    truth = {"long": dict.fromkeys("abcdefghij", 0.0), "short": {"a": 0.0}}
    run = {"long": dict.fromkeys("abcdefghxyij", 0.0), "short": {"a": 0.0}}
    assert recall(run, truth) == pytest.approx(0.9)


def test_judgments_for_other_queries_are_refused():
    with pytest.raises(InvalidArgument, match="no query has judgments"):
        judged_queries({"1": "text"}, {"q1": {"a": 1}})


def test_a_run_refuses_ids_that_would_shift_its_columns():
    assert list(trec_lines({"q": {"a": 1.5}})) == ["q Q0 a 1 1.5 latefleet\n"]
    with pytest.raises(InvalidArgument, match="white space"):
        list(trec_lines({"q": {"a b": 1.5}}))


def test_query_vectors_need_their_ids(tmp_path):
    for ids in (["1", "2"], [b"1", b"2"], [1, 2]):
        np.savez(tmp_path / "good.npz", ids=ids, q=np.ones((2, 3, 4)))
        assert load_queries(tmp_path / "good.npz")["2"].shape == (3, 4)
    np.savez(tmp_path / "bad.npz", q=np.ones((2, 3, 4)))
    with pytest.raises(InvalidArgument, match="`ids`"):
        load_queries(tmp_path / "bad.npz")
