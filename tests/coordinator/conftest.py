import pytest

from tests.topics import write_topics


@pytest.fixture(scope="session")
def topics(tmp_path_factory):
    return write_topics(tmp_path_factory.mktemp("topics") / "index")
