"""Documents and corpora that the model cannot read."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from cluster.cli import app
from coordinator import Searcher
from latefleet.api.errors import InvalidArgument
from latefleet.encoder.checkpoint import resolve
from latefleet.encoder.encoder import Encoder
from latefleet.index.building import IndexSettings, create_index
from latefleet.index.reader import Index
from tests.support.builds import build, interrupt, write_jsonl
from tests.support.stored_indexes import read_back

pytestmark = pytest.mark.usefixtures("small_units")
THAI = "สวัสดีครับวันนี้อากาศดีมากและเราจะไปตลาดด้วยกัน"
UNREADABLE = ["", " ", "?!", "🍕", f"{THAI}."]
LONG = "the toll of a river bridge " * 20


def corpus(folder, texts):
    rows = [{"id": str(n), "text": text} for n, text in enumerate(texts)]
    return write_jsonl(folder / "corpus.jsonl", rows)


def assert_score_nothing(searcher, ids):
    for result in (
        searcher.search("river", k=100, exhaustive=True, explain=True),
        searcher.rerank("river", ids=ids, explain=True),
    ):
        assert {hit.id: hit.score for hit in result.hits if hit.id in ids} == dict.fromkeys(ids, 0)


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    texts=st.lists(st.sampled_from([*UNREADABLE, LONG]), max_size=20).filter(lambda t: LONG in t),
    pool=st.integers(1, 2),
)
def test_a_build_gives_them_no_vectors_wherever_they_stand(model, tmp_path_factory, texts, pool):
    folder = tmp_path_factory.mktemp("build")
    options = {"model": model, "pool": pool, "allow_unknown_tokens": True}
    build([corpus(folder, texts)], folder / "index", **options)
    _, vectors = read_back(Index.open(folder / "index"))
    assert [len(each) > 0 for each in vectors] == [text == LONG for text in texts]


@pytest.mark.parametrize("pool", [1, 2])
def test_they_score_nothing_through_upserts_renewal_and_reranking(model, root, pool):
    create_index(root, IndexSettings(encoder=resolve(model).to_json(), pool=pool), 16)
    searcher, ids = Searcher.open(root), list("abcde")
    searcher.upsert([{"id": id_, "text": text} for id_, text in zip(ids, UNREADABLE, strict=True)])
    assert_score_nothing(searcher, ids)
    searcher.compact()
    assert_score_nothing(searcher, ids)
    searcher.upsert([{"id": "real", "text": LONG}])
    searcher.compact()
    assert Index.open(root).manifest.trained_on == Index.open(root).vectors > 0
    assert_score_nothing(searcher, ids)
    assert searcher.search("river", k=1).hits[0].id == "real"
    assert {hit.score for hit in searcher.rerank("river", texts=UNREADABLE, explain=True).hits} == {
        0
    }


def test_a_corpus_of_another_language_stops_before_encoding(model, root, tmp_path, monkeypatch):
    # One token in six is unknown, but it stands for most of the text.
    path = corpus(tmp_path, [f"the river {THAI} in a bridge"] * 30)
    with monkeypatch.context() as patch:
        patch.delattr(Encoder, "encode_windows")
        with pytest.raises(InvalidArgument, match=r"68\.8%.*--model.*--allow-unknown-tokens"):
            build([path], root, model=model)
    interrupt([path], root, at=31, model=model, allow_unknown_tokens=True)
    report = build([path], root, model=model, allow_unknown_tokens=True)
    assert (report.resumed, report.unknown_tokens) == (True, 0.6875)


@pytest.mark.parametrize(("words", "is_refused"), [(4, False), (3, True)])
def test_a_dry_run_reports_the_share_and_stops_past_a_fifth(
    model, root, tmp_path, words, is_refused
):
    command = f"build {corpus(tmp_path, ['river ' * words + '🍕'])} --index {root} --dry-run"
    result = CliRunner().invoke(app, f"{command} --model {model} --json")
    assert json.loads(result.stdout)["unknown_tokens"] == 1 / (words + 1)
    assert ("--allow-unknown-tokens" in str(result.exception)) == is_refused
    result = CliRunner().invoke(app, f"{command} --model {model} --allow-unknown-tokens")
    assert result.exit_code == 0 and f"{1 / (words + 1):.1%}" in result.stdout


def test_a_corpus_with_nothing_readable_is_refused(model, root, tmp_path):
    with pytest.raises(InvalidArgument, match="no document has any text that the model can read"):
        build([corpus(tmp_path, UNREADABLE)], root, model=model, allow_unknown_tokens=True)
