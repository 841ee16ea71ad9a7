import json
import os
from functools import partial

import numpy as np
import pytest
import torch
from typer import Typer
from typer.testing import CliRunner

from cluster.cli.indexing.import_plaid import import_plaid
from cluster.plaid import driver
from cluster.plaid.driver import import_index
from coordinator import Searcher
from latefleet.api.errors import InvalidArgument
from latefleet.api.results import Document
from latefleet.codec.torch_codec import TorchCodec
from latefleet.encoder import checkpoint
from latefleet.encoder.encoder import Encoder
from latefleet.index.reader import Index
from latefleet.index.segment_writer import SegmentCutter
from tests.support.plaid_index import write_plaid
from tests.support.shards import tokens, unit
from tests.support.tiny_model import WORDS, write_tiny_model


def passages(lengths, dim=32):
    return np.split(tokens(sum(lengths), dim, 1), np.cumsum(lengths)[:-1])


def write_collection(path, texts):
    path.write_text("".join(f"{pid}\t{text}\n" for pid, text in enumerate(texts)))
    return path


@pytest.fixture
def convert(tmp_path):
    """Imports tmp_path/plaid, by default with no model."""

    def run(collection, **options):
        options = {"no_model": True} | options
        import_index(tmp_path / "plaid", collection, tmp_path / "index", **options)
        return Searcher.open(tmp_path / "index")

    return run


def contents(searcher, dim=32):
    hits = searcher.search(tokens(2, dim, 0), k=100, exhaustive=True).hits
    return {hit.id: hit.text for hit in hits}


@pytest.mark.parametrize(("dim", "nbits"), [(128, 1), (128, 2), (128, 4), (48, 2), (8, 1)])
def test_scores_are_those_of_colbert_ais_vectors(tmp_path, convert, monkeypatch, dim, nbits):
    monkeypatch.setattr(driver, "_BATCH", 50)
    monkeypatch.setattr(driver, "SegmentCutter", partial(SegmentCutter, 16))
    documents = passages([30, 1, 12, 60] * 10, dim)
    restored = write_plaid(tmp_path / "plaid", documents, nbits, ncentroids=600)
    searcher = convert(write_collection(tmp_path / "c.tsv", ["text"] * 40))
    for query in (tokens(32, dim, 2), documents[3][:32]):
        expected = np.array([(each @ query.T).max(axis=0).sum() for each in restored])
        for k, settings in [(40, {"exhaustive": True}), (3, {"exhaustive": True}), (1, {})]:
            hits = searcher.search(query, k=k, **settings).hits
            scores = pytest.approx([hit.score for hit in hits], abs=0.01 if dim > 8 else 0.02)
            assert [expected[int(hit.id)] for hit in hits] == scores
            if settings or query.base is not None:
                assert np.sort(expected)[::-1][:k].tolist() == scores


@pytest.mark.parametrize("nbits", [1, 2, 4])
def test_its_codebook_compresses_new_vectors_better_than_colbert_ai(tmp_path, convert, nbits):
    [vectors] = documents = passages([2000], 128)
    [restored] = write_plaid(tmp_path / "plaid", documents, nbits, ncentroids=600)
    convert(write_collection(tmp_path / "c.tsv", ["text"]))
    index = Index.open(tmp_path / "index")
    [manifest] = (tmp_path / "index/manifests").iterdir()
    assert "centroid_remainders" in json.loads(manifest.read_bytes())["features"]
    for codec in (index.codebook, TorchCodec(index.codebook, "cpu")):
        ours = index.codebook.decompress(codec.compress(vectors))
        assert np.linalg.norm(ours, axis=1) == pytest.approx(1, abs=0.02)
        assert np.square(ours - vectors).sum() < np.square(restored - vectors).sum()


def test_documents_can_be_added_to_an_imported_index(tmp_path, convert):
    *documents, added = passages([40] * 9)
    write_plaid(tmp_path / "plaid", documents, 4)
    convert(write_collection(tmp_path / "c.tsv", "abcdefgh"))
    Searcher.open(tmp_path / "index").upsert([Document("new", vectors=added)])
    [hit] = Searcher.open(tmp_path / "index").search(added[:10], k=1).hits
    assert (hit.id, hit.score) == ("new", pytest.approx(10, abs=0.1))


def test_an_index_with_no_residuals_imports(tmp_path, convert):
    write_plaid(tmp_path / "plaid", [np.eye(1, 32, dtype=np.float32)] * 3)
    searcher = convert(write_collection(tmp_path / "c.tsv", "abc"))
    assert [hit.score for hit in searcher.search(np.eye(1, 32)).hits] == pytest.approx([1] * 3)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("c.tsv", "0\tx\n1\ty\n2\tz\n", {"0": "x", "1": "y", "2": "z"}),
        ("c.tsv", "\ufeff0\tx\tX\r\n1\ty\t\r\n2\tz\tZ", {"0": "X | x", "1": "y", "2": "Z | z"}),
        ("c.tsv", "0\tx\t\n1\ty\tY\n2\tz\tZ\n", {"0": "x", "1": "Y | y", "2": "Z | z"}),
        ("c.tsv", "id\ttext\ttitle\n1\ty\tY\n2\tz\tZ\n", {"1": "Y | y", "2": "Z | z"}),
        ("c.tsv", '"Title"\t"ID"\t"Text"\nY\t1\ty\nZ\t2\tz\n', {"1": "Y | y", "2": "Z | z"}),
        ("c.tsv", "id\ttext\na\tx\nb\ty\nc\tz\n", {"a": "x", "b": "y", "c": "z"}),
        ("c.csv", "docno,body\n007,x\nNA,y\né,z\n", {"007": "x", "NA": "y", "é": "z"}),
    ],
)
def test_the_collection_names_passages_by_position(tmp_path, convert, name, content, expected):
    restored = write_plaid(tmp_path / "plaid", passages([5, 6, 7]))
    (tmp_path / name).write_bytes(content.encode())
    searcher = convert(tmp_path / name)
    assert contents(searcher) == expected
    [hit] = searcher.search(restored[-1], k=1).hits
    assert (hit.id, hit.score) == (list(expected)[-1], pytest.approx(7, abs=0.01))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("0\tx\n1\ty\n0\tz\n", "duplicate id '0' at .* line 1 and .* line 3"),
        ("id\ttext\n0\tx\n1\ty\n", "has 2 documents, but .* 3 passages"),
        ("id\ttext\n", "has 0 documents"),
    ],
)
def test_a_collection_that_does_not_fit_is_refused(tmp_path, convert, content, cause):
    write_plaid(tmp_path / "plaid", passages([5, 6, 7]))
    (tmp_path / "c.tsv").write_text(content)
    with pytest.raises(InvalidArgument, match=cause):
        convert(tmp_path / "c.tsv")


@pytest.mark.parametrize("later", ["ab", "abcd"])
def test_a_collection_that_changes_meanwhile_is_not_committed(
    tmp_path, convert, monkeypatch, later
):
    def check_vectors(*_):
        write_collection(tmp_path / "c.tsv", later)
        return 0.9, 1.1

    write_plaid(tmp_path / "plaid", passages([5, 6, 7]))
    monkeypatch.setattr(driver, "_check_vectors", check_vectors)
    with pytest.raises(InvalidArgument, match="changed during the import"):
        convert(write_collection(tmp_path / "c.tsv", "abc"))
    monkeypatch.undo()
    assert len(contents(convert(write_collection(tmp_path / "c.tsv", "abc")))) == 3


def test_removed_passages_stay_removed(tmp_path, convert):
    write_plaid(tmp_path / "plaid", passages([0, 4, 0, 0, 5, 0]), chunk=2)
    searcher = convert(write_collection(tmp_path / "c.tsv", "abcdef"))
    assert contents(searcher) == {"1": "b", "4": "e"}


class Planted:
    def __reduce__(self):
        return os.mkdir, ("planted",)


def edit(path, change):
    if path.suffix == ".pt":
        torch.save(change(torch.load(path)), path)
    else:
        path.write_text(json.dumps(change(json.loads(path.read_text()))))


def configured(**values):
    return lambda stored: stored | {"config": stored["config"] | values}


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("1.codes.pt", lambda codes: codes + 60, "1.codes.pt: it names a centroid beyond the 64"),
        ("1.codes.pt", lambda codes: -1 - codes, "1.codes.pt: it names a centroid"),
        ("1.codes.pt", lambda codes: codes[1:], r"1.codes.pt: its shape is \[9\], but \[10\]"),
        ("1.residuals.pt", lambda residuals: residuals.float(), "not a tensor of torch.uint8"),
        ("1.residuals.pt", lambda _: Planted(), "1.residuals.pt: .* not safe to load"),
        ("centroids.pt", lambda centroids: centroids * torch.nan, "not all unit vectors"),
        ("buckets.pt", lambda pair: (pair[0], pair[1].flip(0)), "not ascending"),
        ("buckets.pt", lambda pair: pair[1], "not a pair"),
        ("buckets.pt", lambda pair: (pair[0], pair[1] * 0 + 2), "which should be near 1"),
        ("doclens.0.json", lambda lengths: [*lengths, 1], "has 9 documents, but .* 10 passages"),
        ("doclens.0.json", lambda lengths: [-1], "doclens.0.json: it is not a list of lengths"),
        ("metadata.json", lambda stored: stored | {"num_chunks": 3}, "doclens.2.json: No such"),
        ("metadata.json", lambda stored: [], "it has no config"),
        ("metadata.json", configured(nbits=8), "8-bit residuals"),
        ("metadata.json", configured(nbits=4), r"buckets.pt: its shape is \[4\], but \[16\]"),
        ("metadata.json", configured(similarity="l2"), "only cosine"),
        ("metadata.json", configured(doc_maxlen="all"), "doc_maxlen is 'all'"),
    ],
)
def test_a_fault_is_named_and_nothing_is_written(
    tmp_path, convert, monkeypatch, file, change, cause
):
    monkeypatch.chdir(tmp_path)
    write_plaid(tmp_path / "plaid", passages([5] * 9))
    edit(tmp_path / "plaid" / file, change)
    with pytest.raises(InvalidArgument, match=cause):
        convert(write_collection(tmp_path / "c.tsv", "abcdefghi"))
    assert sorted(os.listdir(tmp_path)) == ["c.tsv", "plaid"]


def test_every_file_that_is_cut_short_is_named(tmp_path, convert):
    write_plaid(tmp_path / "plaid", passages([5] * 3))
    collection = write_collection(tmp_path / "c.tsv", "abc")
    for path in (tmp_path / "plaid").iterdir():
        content = path.read_bytes()
        for size in (0, len(content) // 2):
            path.write_bytes(content[:size])
            with pytest.raises(InvalidArgument, match=path.name):
                convert(collection)
        path.write_bytes(content)


def test_a_folder_above_the_index_leads_to_it(tmp_path, convert):
    write_plaid(tmp_path / "plaid/default/indexes/mine", passages([5]))
    with pytest.raises(InvalidArgument, match=r"such as .*default/indexes/mine"):
        convert(write_collection(tmp_path / "c.tsv", "a"))


@pytest.fixture
def texts(tmp_path):
    """Also writes their index, with a model and conventions that the checkpoint does not have."""
    random = np.random.default_rng(0)
    texts = [" ".join(random.choice(WORDS.split(), 6)) + f" {n}" for n in range(20)]
    model = write_tiny_model(tmp_path / "model")
    documents = Encoder(checkpoint.resolve(model)).encode_documents(texts)
    config = {"checkpoint": str(model), "doc_maxlen": 50, "query_maxlen": 12, "pool_factor": 2}
    write_plaid(tmp_path / "plaid", [unit(each) for each in documents], 4, **config)
    return texts


def test_the_command_keeps_the_model_and_its_settings(tmp_path, texts):
    collection, index = write_collection(tmp_path / "c.tsv", texts), tmp_path / "index"
    app = Typer()
    app.command()(import_plaid)
    command = f"{tmp_path}/plaid --collection {collection} --index {index} --json"
    report = json.loads(CliRunner().invoke(app, command).stdout)
    assert (report["documents"], report["model"]) == (20, str(tmp_path / "model"))
    build = Index.open(index).manifest.build
    assert (build["truncate"], build["pool"]) == (50, 2)
    result = Searcher.open(index).search(texts[7])
    assert (result.hits[0].id, result.trace.query_tokens) == ("7", 12)

    assert "--overwrite" in str(CliRunner().invoke(app, command).exception)
    assert json.loads(CliRunner().invoke(app, f"{command} --overwrite").stdout)["generation"] == 2


def test_overwriting_drops_writes_only_when_told_what_is_meant(tmp_path, convert, texts):
    collection, index = write_collection(tmp_path / "c.tsv", texts), tmp_path / "index"
    convert(collection).delete(["7"])
    app = Typer()
    app.command()(import_plaid)
    command = f"{tmp_path}/plaid --collection {collection} --index {index} --no-model --overwrite"
    assert "--discard-writes" in str(CliRunner().invoke(app, command).exception)
    for flag, documents in [("--since 1", 19), ("--discard-writes", 20)]:
        assert CliRunner().invoke(app, f"{command} {flag}").exit_code == 0
        assert Index.open(index).documents == documents


def test_an_unreadable_passage_is_imported_without_vectors(tmp_path, convert):
    texts = ["?!", "toll bridge", "🍕", "...", "river water", f"{'🍕 ' * 9}error", "🍕"]
    model = write_tiny_model(tmp_path / "model")
    vectors = Encoder(checkpoint.resolve(model)).encode_documents(texts, keep_unreadable=True)
    restored = write_plaid(tmp_path / "plaid", list(map(unit, vectors)), 4, checkpoint=str(model))
    searcher = convert(write_collection(tmp_path / "c.tsv", texts), no_model=False)
    for number, document in enumerate(searcher.get(list("0123456"), vectors=True)):
        expected = restored[number] if number in (1, 4, 5) else restored[number][:0]
        np.testing.assert_allclose(document.vectors, expected, atol=0.01, strict=False)


def test_another_order_or_model_is_refused(tmp_path, convert, texts):
    with pytest.raises(InvalidArgument, match="do not match their vectors"):
        convert(write_collection(tmp_path / "c.tsv", texts[1:] + texts[:1]), no_model=False)
    collection = write_collection(tmp_path / "c.tsv", texts)
    with pytest.raises(InvalidArgument, match="do not match their vectors"):
        convert(collection, no_model=False, model=str(write_tiny_model(tmp_path / "b", seed=1)))
    (tmp_path / "model").rename(tmp_path / "moved")
    with pytest.raises(InvalidArgument, match="pass --model"):
        convert(collection, no_model=False)
    assert convert(collection, no_model=False, model=str(tmp_path / "moved")).search("river").hits
