import pytest

from tests.builds import shrink, write_texts
from tests.tiny_model import write_tiny_model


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
