import pytest

from tests.support.builds import IDS, VECTORS, shrink, write_texts
from tests.support.stored_indexes import write_vectors_folder
from tests.support.tiny_model import write_tiny_model


@pytest.fixture
def small_units(monkeypatch):
    shrink(monkeypatch)


@pytest.fixture
def root(tmp_path):
    return tmp_path / "index"


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return str(write_tiny_model(tmp_path_factory.mktemp("model"), dim=16))


@pytest.fixture
def texts(tmp_path):
    return write_texts(tmp_path / "corpus.jsonl")


@pytest.fixture
def folder(tmp_path):
    return write_vectors_folder(tmp_path / "vectors", VECTORS, IDS)
