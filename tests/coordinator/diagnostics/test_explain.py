import asyncio
import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from coordinator import Searcher
from latefleet import AsyncClient, InvalidArgument
from latefleet.api.results import Document
from latefleet.index.writer import write_index
from tests.support.builds import build
from tests.support.fleet import Fleet
from tests.support.texts import SPECIAL

QUERY = "river water upload"


@pytest.fixture(scope="module")
def searcher(texts):
    return Searcher.open(texts, shards=3)


def matched(hit):
    """By query token."""
    assert sum(match.score for match in hit.matches) == pytest.approx(hit.score, abs=1e-3)
    return {match.query_token: match for match in hit.matches}


def test_spans_are_right_after_emoji_with_accents_and_in_a_late_window(searcher):
    hits = {hit.id: hit for hit in searcher.search(QUERY, 100, explain=True).hits}
    for name, token, text in [
        ("accents", "river", "R\u00cdVER"),
        ("accents", "water", "wate\u0301r"),
        ("long", "upload", "upload"),
    ]:
        match, start = matched(hits[name])[token], hits[name].text.index(text)
        assert (match.token, match.start, match.end) == (text, start, start + len(text))
    special = matched(hits["7"])["[CLS]"]
    assert (special.vector, special.token, special.start) == (0, "", None)


@given(st.text(max_size=30), st.booleans(), st.sampled_from([None, 6, 40]))
def test_the_parts_add_up_to_the_score(searcher, text, normalize, maxlen):
    options = {"explain": True, "normalize": normalize, "query_maxlen": maxlen}
    query = f"bridge {text[:10]}"
    result = searcher.search(query, 3, **options)
    [given] = searcher.rerank(query, texts=[f"{text} bridge"], **options).hits
    for hit in [*result.hits, given]:
        assert matched(hit) and len(hit.matches) == result.trace.query_tokens
        assert all(hit.text[m.start : m.end] == m.token for m in hit.matches if m.token)
    assert matched(given)["bridge"].token == "bridge"


def test_every_interface_gives_the_same_matches(texts, searcher):
    async def ask(address):
        async with AsyncClient(address) as client:
            [vectors] = await client.encode([QUERY])
            return (await client.search(vectors, explain=True)).hits, await client.why(QUERY, "7")

    expected = searcher.search(QUERY, explain=True)
    assert list(expected.trace.stages)[-2:] == ["explain", "unaccounted"]
    with Fleet(texts, 3) as fleet:
        client, ids = fleet.client, [hit.id for hit in expected.hits]
        assert client.search(QUERY, explain=True).hits == expected.hits
        assert client.rerank(QUERY, ids, explain=True).hits == expected.hits
        batch = client.search_batch([QUERY] * 2, 501, explain=True)  # too many for one call
        assert batch[1].hits[0] == expected.hits[0]
        [by_vectors, *_], verdict = asyncio.run(ask(fleet.address))
        assert [m.token for m in by_vectors.matches] == [m.token for m in expected.hits[0].matches]
        assert verdict == searcher.why(QUERY, "7")
        with pytest.raises(InvalidArgument, match="at most 1,000 hits"):
            client.search(QUERY, 1001, explain=True)


def test_a_pooled_vector_points_at_the_token_that_matched(texts, tmp_path):
    lines = (json.dumps({"id": each.id, "text": each.text}) + "\n" for each in SPECIAL)
    (tmp_path / "corpus.jsonl").write_text("".join(lines))
    model = str(texts.with_name("model"))
    build([tmp_path / "corpus.jsonl"], tmp_path / "index", model=model, pool=2, truncate=400)
    searcher = Searcher.open(tmp_path / "index")
    hits = {hit.id: hit for hit in searcher.rerank(QUERY, ["long", "accents"], explain=True).hits}
    assert matched(hits["long"])["upload"].start == SPECIAL[1].text.index("upload")
    assert matched(hits["accents"])["river"].token == "R\u00cdVER"


def test_vectors_that_were_given_have_scores_but_no_spans(texts, topics, tmp_path):
    with_model = Searcher.open(shutil.copytree(texts, tmp_path / "index"))
    query = topics.query(0)
    with_model.upsert([{"id": "given", "text": "river", "vectors": query}])
    for searcher in (with_model, Searcher.open(topics.index)):
        [hit] = searcher.search(query * 1e20, 1, explain=True).hits
        [stored] = searcher.get([hit.id], vectors=True)
        assert [m.vector for m in hit.matches] == np.argmax(query @ stored.vectors.T, 1).tolist()
        assert sum(m.score for m in hit.matches) == pytest.approx(hit.score, rel=1e-4)
        assert {(m.query_token, m.token, m.start) for m in hit.matches} == {("", "", None)}


def test_given_vectors_have_spans_only_in_the_text_that_made_them(texts, tmp_path):
    searcher = Searcher.open(shutil.copytree(texts, tmp_path / "index"))
    text = "river water upload bridge toll"
    [own] = searcher.root.view.encoding.loaded.encode_documents([text], None)
    other = own[:, ::-1].copy()
    searcher.upsert(
        [{"id": n, "text": text, "vectors": v} for n, v in (("own", own), ("other", other))]
    )
    for _ in range(2):
        hits = {hit.id: hit for hit in searcher.rerank(QUERY, ["own", "other"], explain=True).hits}
        assert matched(hits["own"])["water"].token == "water"
        assert {match.start for match in hits["other"].matches} == {None}
        searcher.compact()


def test_spans_are_right_where_unknown_tokens_were_given_vectors(searcher, tmp_path):
    encoder, text = searcher.root.view.encoding.loaded, "\U0001f355 river \U0001f355 water"
    vectors = encoder.encode_documents([text], keep_unreadable=True)
    write_index(tmp_path, [Document("old", text)], vectors, encoder=encoder.spec.to_json())
    [hit] = Searcher.open(tmp_path).search(QUERY, explain=True).hits
    assert matched(hit)["water"].token == "water"
