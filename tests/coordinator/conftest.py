import pytest

from coordinator.search import budgets
from tests.support.texts import write_texts
from tests.support.topics import write_topics


@pytest.fixture
def two_rounds(monkeypatch):
    """Three shards rescore in a second round, as it otherwise takes more than ten to do."""
    monkeypatch.setattr(budgets, "_MOST_ASKED", 2)


@pytest.fixture(scope="session")
def topics(tmp_path_factory):
    return write_topics(tmp_path_factory.mktemp("topics") / "index")


@pytest.fixture(scope="session")
def texts(tmp_path_factory):
    return write_texts(tmp_path_factory.mktemp("texts"))
