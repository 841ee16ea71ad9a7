"""Builds from files that hold vectors with their text and metadata."""

import json

import numpy as np
import pytest

from cluster.build.preview import preview_build
from latefleet.api.errors import InvalidArgument
from latefleet.api.results import Document
from latefleet.corpus.documents import Columns
from latefleet.encoder.checkpoint import resolve
from latefleet.encoder.encoder import Encoder
from latefleet.index.reader import Index
from tests.support.builds import IDS, VECTORS, LocalWorkers, build, stored, write_jsonl
from tests.support.stored_indexes import assert_close, read_back, write_vectors_folder

pytestmark = pytest.mark.usefixtures("small_units")
ROWS = [{"id": id_, "text": f"about {id_}", "n": n} for n, id_ in enumerate(IDS)]


def with_vectors(path, vectors=VECTORS):
    pairs = zip(ROWS, vectors, strict=True)
    return write_jsonl(path, [row | {"vectors": own.tolist()} for row, own in pairs])


@pytest.mark.parametrize("pool", [1, 2])
def test_vectors_in_a_table_give_the_bytes_of_a_folder_with_a_table(folder, tmp_path, root, pool):
    write_jsonl(folder / "corpus.jsonl", ROWS)
    built = build([folder], whole := tmp_path / "whole", pool=pool)
    table = with_vectors(tmp_path / "table.jsonl")
    assert build([table], root, command=preview_build, pool=pool).vectors == built.vectors
    assert build([table], root, LocalWorkers(backwards=True), pool=pool).model is None
    assert stored(root, False) == stored(whole, False)
    documents = [Document(row["id"], row["text"], {"n": row["n"]}) for row in ROWS]
    assert read_back(Index.open(root))[0] == documents


def test_a_folder_of_scaled_and_padded_vectors_is_normalised(tmp_path, root):
    padded = [np.concatenate([3 * each, np.zeros((2, 16), each.dtype)]) for each in VECTORS]
    folder = write_vectors_folder(tmp_path / "vectors", padded, IDS)
    build([folder], root, columns=Columns(normalize=True), nbits=4)
    assert_close(read_back(Index.open(root))[1], VECTORS)


def test_only_the_rows_without_vectors_are_encoded(texts, model, tmp_path, root):
    corpus = [with_vectors(tmp_path / "table.jsonl"), texts]
    with pytest.raises(InvalidArgument, match=r"corpus\.jsonl, line 2: it has no vectors"):
        build(corpus, root)
    build(corpus, root, model=model, nbits=4)
    bodies = [json.loads(line)["text"] for line in texts.read_text().splitlines()]
    encoded = Encoder(resolve(model), threads=1).encode_passages(bodies)
    index = Index.open(root)
    assert_close(read_back(index)[1], [*VECTORS, *(each.vectors for each in encoded)], 0.85)
    given = np.concatenate([index.rows(segment)["given"] for segment in index.manifest.segments])
    assert given.tolist() == [1] * len(VECTORS) + [0] * len(bodies)


def test_a_row_of_another_dimension_is_named_and_changed_vectors_are_noticed(tmp_path, root):
    table = with_vectors(tmp_path / "table.jsonl", [*VECTORS[:-1], np.eye(2, 8)])
    with pytest.raises(InvalidArgument, match=r"line 13: its vectors have dimension 8"):
        build([table], root)
    build([with_vectors(table)], root)
    with pytest.raises(InvalidArgument, match="already holds an index"):
        build([with_vectors(table, [-each for each in VECTORS])], root)
