import numpy as np
import pytest

from latefleet.api.errors import InvalidArgument
from latefleet.corpus.vectors import VectorsFolder, is_vectors_folder

VECTORS = np.eye(5, 8, dtype=np.float16)


@pytest.fixture
def folder(tmp_path):
    np.save(tmp_path / "vectors.npy", VECTORS)
    np.save(tmp_path / "lengths.npy", np.array([2, 0, 3], np.uint8))
    return tmp_path


def test_vectors_are_mapped_and_ids_default_to_positions(folder):
    opened = VectorsFolder.open(folder)
    assert is_vectors_folder(folder)
    assert isinstance(opened.vectors, np.memmap)
    assert np.array_equal(opened.vectors, VECTORS)
    assert (opened.dim, opened.offsets.tolist(), opened.offsets.dtype) == (8, [0, 2, 2, 5], "int64")
    assert list(opened.ids()) == ["0", "1", "2"]


def test_ids_stay_as_typed(folder):
    (folder / "ids.txt").write_bytes("\ufeff007\r\nNA\r\na\u2028b c\r\n\r\n".encode())
    assert list(VectorsFolder.open(folder).ids()) == ["007", "NA", "a\u2028b c"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("vectors.npy", VECTORS.astype(np.int8), "float16 or float32"),
        ("vectors.npy", VECTORS[None], r"shape \(1, 5, 8\)"),
        ("vectors.npy", np.array([[1], [1, 2]], object), "not a complete array of numbers"),
        ("vectors.npy", "", "not a complete array of numbers"),
        ("lengths.npy", np.array([2.0, 3.0]), "one integer for each document"),
        ("lengths.npy", np.array([3, -1, 3]), "document 1 the length -1"),
        ("lengths.npy", np.array([0, 2, 5]), "adds up to 7 but vectors.npy has 5 rows"),
        ("lengths.npy", None, "is missing"),
        ("ids.txt", "id\na\nb\nc\n", "4 ids for the 3 documents"),
        ("ids.txt", "a\n\nb\nc\n", "line 2: the id is empty"),
        pytest.param("ids.txt", f"a\nb\n{'c' * 1025}", "line 3: the id passes", id="long-id"),
    ],
)
def test_a_wrong_file_is_refused_by_name(folder, name, content, cause):
    if content is None:
        (folder / name).unlink()
    elif isinstance(content, str):
        (folder / name).write_text(content)
    else:
        np.save(folder / name, content)
    with pytest.raises(InvalidArgument, match=f"{name}.*{cause}"):
        VectorsFolder.open(folder)


def test_a_cut_vectors_file_is_refused(folder):
    path = folder / "vectors.npy"
    path.write_bytes(path.read_bytes()[:-2])
    with pytest.raises(InvalidArgument, match="not a complete array"):
        VectorsFolder.open(folder)
