from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.s3 import proxy, s3, s3_server  # noqa: F401
from tests.support.skips import pytest_make_collect_report, pytest_runtest_makereport  # noqa: F401

collect_ignore = ["coordinator/web/test_frameworks.py"]  # `make test-frameworks` runs it

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The drills are one long test, so they start first."""
    items.sort(key=lambda item: item.path.name != "test_drills.py")


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "reference").is_dir():
        pytest.skip("the test collections and reference vectors are not beside this checkout")
    return folder
