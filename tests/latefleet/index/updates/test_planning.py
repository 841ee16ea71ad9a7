"""Updates, deletes by filter, scopes, and upserts that change little or nothing."""

import numpy as np
import pytest

from coordinator import Searcher
from latefleet import InvalidArgument, PermissionDenied
from latefleet.api.filters import check_filter
from latefleet.encoder.cache import EncoderCache
from latefleet.encoder.checkpoint import resolve
from latefleet.index import writer
from latefleet.index.lookup import locate, rows_holding
from latefleet.index.reader import Index
from latefleet.index.updates import planning, writes
from latefleet.index.updates.editor import Editor
from tests.support.changing import DIM, built, contents, created, document
from tests.support.stored_indexes import files_of
from tests.support.tiny_model import write_tiny_model

ACME = check_filter({"tenant": "acme"})


def editor(location):
    return Editor(Index.open(location))


def stored(location, id_):
    """The document, and its row's arrays."""
    index = Index.open(location)
    rows, at = rows_holding(index, locate(index, [id_]))[id_]
    return rows.document(at), rows.run(at, at + 1)


def before_the_commit(monkeypatch, meanwhile):
    write = writes.write

    def late(*arguments):
        monkeypatch.setattr(writes, "write", write)
        meanwhile()
        return write(*arguments)

    monkeypatch.setattr(writes, "write", late)


@pytest.fixture
def tenants(tmp_path):
    """Each tenant has a document in a segment, and one in the log."""
    own = editor(built(tmp_path, 20))
    for n in range(2):
        own.upsert([document(f"{name}{n}", n, tenant=name) for name in ("acme", "other")])
        own.compact() if n == 0 else None
    return own


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return resolve(str(write_tiny_model(tmp_path_factory.mktemp("model"), dim=DIM))).to_json()


@pytest.mark.parametrize(
    ("target", "patch", "merged"),
    [
        ({"a": 1, "b": 2}, {"a": None, "c": 3}, {"b": 2, "c": 3}),
        ({"a": {"b": 1, "c": 2}}, {"a": {"b": None, "d": 4}}, {"a": {"c": 2, "d": 4}}),
        ({"a": [1, 2]}, {"a": [None]}, {"a": [None]}),
        ({"a": "text"}, {"a": {"b": {"c": None}}}, {"a": {"b": {}}}),
        ({"a": None}, {"b": None}, {"a": None}),
    ],
)
def test_a_merge_patch_merges_objects_and_replaces_the_rest(target, patch, merged):
    assert planning.merge_patch(target, patch) == merged


def test_an_update_changes_metadata_and_no_stored_vector(tmp_path):
    own, (_, before) = editor(built(tmp_path, 5)), stored(tmp_path, "d1")
    patches = [{"id": id_, "metadata": {"n": None, "tag": "é"}} for id_ in ("d1", "absent")]
    result = own.update(patches)
    assert (result.existed, result.documents) == (1, 5) and "'absent'" in result.warnings[0]
    own.update([{"id": "d1", "metadata": {"year": 2027}}])
    for _ in range(2):
        found, after = stored(tmp_path, "d1")
        assert (found.text, found.metadata) == ("version 1", {"tag": "é", "year": 2027})
        assert all(np.array_equal(before[n], after[n]) for n in ("codes", "residuals", "raw"))
        own.compact()
    assert own.index.vectors == 30


def test_an_update_that_races_with_another_keeps_both_changes(tmp_path, monkeypatch):
    own = editor(built(tmp_path, 2))
    other = [{"id": "d1", "metadata": {"a": 1}}]
    before_the_commit(monkeypatch, lambda: editor(tmp_path).update(other))
    own.update([{"id": "d1", "metadata": {"b": 2}}])
    assert stored(tmp_path, "d1")[0].metadata == {"n": 1, "a": 1, "b": 2}


def test_a_delete_by_filter_takes_what_matches_at_its_commit(tenants, tmp_path, monkeypatch):
    def meanwhile():
        editor(tmp_path).upsert([document("late", tenant="acme")])
        editor(tmp_path).update([{"id": "acme0", "metadata": {"tenant": "other"}}])

    before_the_commit(monkeypatch, meanwhile)
    result = tenants.delete_matching(ACME)
    assert (result.existed, result.documents) == (2, 23)
    assert {id_ for id_ in contents(tmp_path) if id_[0] != "d"} == {"acme0", "other0", "other1"}
    assert tenants.delete_matching(ACME).existed == 0


def test_a_write_is_not_planned_again_for_one_that_it_does_not_meet(tenants, tmp_path, monkeypatch):
    plans, plan = [], planning.delete_matching
    monkeypatch.setattr(planning, "delete_matching", lambda *a: (plans.append(a), plan(*a))[1])
    before_the_commit(monkeypatch, lambda: editor(tmp_path).upsert([document("late")]))
    assert tenants.delete_matching(ACME).documents == len(contents(tmp_path)) == 23
    assert len(plans) == 1


@pytest.mark.parametrize("scope", [None, ACME])
def test_an_empty_filter_deletes_nothing(tenants, scope):
    with pytest.raises(InvalidArgument, match="empty filter"):
        tenants.delete_matching(check_filter({}), scope=scope)


def test_a_scope_makes_others_documents_look_absent(tenants, tmp_path):
    ids = ["acme0", "other0", "other1", "absent"]
    result = tenants.update([{"id": id_, "metadata": {"n": 7}} for id_ in ids], scope=ACME)
    assert (result.existed, result.documents) == (1, 0) and "3 of 4" in result.warnings[0]
    assert tenants.delete(ids, scope=ACME).existed == 1
    anyone = check_filter({"tenant": {"exists": True}})
    assert tenants.delete_matching(anyone, scope=ACME).existed == 1
    assert len(contents(tmp_path)) == 22
    assert [stored(tmp_path, f"other{n}")[0].metadata for n in (0, 1)] == [{"tenant": "other"}] * 2


@pytest.mark.parametrize(
    ("method", "given"),
    [
        ("upsert", document("new", tenant="other")),
        ("upsert", document("new")),
        ("upsert", document("other0", tenant="acme")),
        ("upsert", {"id": "other1", "text": "version 1", "metadata": {"tenant": "acme"}}),
        ("update", {"id": "acme0", "metadata": {"tenant": "other"}}),
        ("update", {"id": "acme1", "metadata": {"tenant": None}}),
    ],
)
def test_a_scoped_write_neither_takes_anothers_id_nor_leaves_the_scope(
    tenants, tmp_path, method, given
):
    before = files_of(tmp_path)
    with pytest.raises(PermissionDenied, match="scope"):
        getattr(tenants, method)([given], scope=ACME)
    assert files_of(tmp_path) == before


def test_no_race_lets_a_scoped_write_replace_anothers_document(tenants, tmp_path, monkeypatch):
    theirs = document("new", 5, tenant="other")
    before_the_commit(monkeypatch, lambda: editor(tmp_path).upsert([theirs]))
    with pytest.raises(PermissionDenied):
        tenants.upsert([document("new", tenant="acme")], scope=ACME)
    assert stored(tmp_path, "new")[0] == theirs


def test_only_changed_text_is_encoded_and_only_changed_documents_are_stored(
    tmp_path, model, monkeypatch
):
    load, encoded = EncoderCache(), []
    encode = (encoder := load(model)).encode_passages
    monkeypatch.setattr(
        encoder, "encode_passages", lambda t, n: (encoded.extend(t), encode(t, n))[1]
    )
    own = Editor(Index.open(created(tmp_path, encoder=model)), load)
    corpus = [{"id": str(n), "text": f"river {n}", "metadata": {"n": n}} for n in range(9)]
    own.upsert(corpus)
    own.compact()
    encoded.clear()
    assert own.upsert(corpus).existed == 9 and not own.index.manifest.changes
    corpus[1]["text"], corpus[2]["metadata"] = "a bridge", {}
    assert own.upsert(corpus).documents == 9
    assert encoded == ["a bridge"] and own.index.manifest.changes[0].rows == 2
    found = Searcher.open(tmp_path).get([each["id"] for each in corpus])
    assert [(d.text, d.metadata) for d in found] == [(d["text"], d["metadata"]) for d in corpus]


@pytest.mark.parametrize("keeps_raw", [False, True])
def test_vectors_that_are_sent_again_are_not_stored_again(tmp_path, monkeypatch, keeps_raw):
    monkeypatch.setattr(writer, "keeps_raw", lambda vectors: keeps_raw)
    own, documents = editor(built(tmp_path)), [document(n, n) for n in range(3)]
    own.upsert(documents)
    own.compact()
    documents[1].vectors = document(1, 77).vectors
    assert own.upsert(documents).existed == 3
    assert [own.index.rows(each).ids for each in own.index.manifest.changes] == [["1"]]
    assert own.index.vectors == 43 * 6


def test_passages_outlast_an_update_a_compaction_and_a_new_codebook(tmp_path, model):
    own = editor(created(tmp_path, encoder=model, pool=2))
    text = "Tolls\n\n" + "\n\n".join(f"The river {n} has a bridge. " * 12 for n in range(20))
    own.upsert([{"id": "long", "text": text}])
    first, (_, before) = own.index.manifest.codebook, stored(tmp_path, "long")
    assert len(before["passages"]) > 1 and before["passages"][:, 0].sum() == len(before["codes"])
    own.update([{"id": "long", "metadata": {"n": 1}}])
    own.upsert([{"id": "more", "text": text + text}])
    assert own.compact() and own.index.manifest.codebook != first
    assert np.array_equal(stored(tmp_path, "long")[1]["passages"], before["passages"])


def test_a_tenant_that_keeps_writing_can_be_deleted(tmp_path, monkeypatch):
    own, other = editor(built(tmp_path, 3)), editor(tmp_path)
    plan, written = planning.delete_matching, []

    def overtaken(filter_, head):
        if not head.manifest.reserved:
            assert len(written) < 10
            written.append(other.upsert([document(len(written), tenant="acme")]))
        return plan(filter_, head)

    monkeypatch.setattr(planning, "delete_matching", overtaken)
    assert own.delete_matching(ACME).existed == len(written) > 1
    assert len(contents(tmp_path)) == 3
