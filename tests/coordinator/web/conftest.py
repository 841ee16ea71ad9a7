import shutil

import pytest

from tests.support.fleet import Fleet


@pytest.fixture(scope="module")
def served(texts, tmp_path_factory):
    index = shutil.copytree(texts, tmp_path_factory.mktemp("served") / "index")
    with Fleet(index, http=("127.0.0.1", 0)) as fleet:
        yield fleet
