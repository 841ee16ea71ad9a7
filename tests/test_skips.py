import os
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = """
import pytest

def test_expected():
    pytest.skip("hadolint is not on PATH")

def test_in_its_body():
    pytest.skip("promtool is not on PATH")

@pytest.mark.skipif(True, reason="grpcurl is not on PATH")
def test_by_a_mark():
    pass
"""


@pytest.mark.parametrize(
    ("setting", "status", "summary"),
    [("", 0, "4 skipped in"), ("1", 1, "1 failed, 1 skipped, 2 errors in")],
)
def test_only_ci_fails_on_an_unexpected_skip(tmp_path, setting, status, summary):
    (tmp_path / "test_some.py").write_text(TESTS)
    (tmp_path / "test_module.py").write_text("import pytest; pytest.importorskip('absent_module')")
    options = ["-q", "-p", "tests.support.skips", "--continue-on-collection-errors"]
    variables = {
        "FAIL_ON_SKIP": setting,
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTHONPATH": str(Path(__file__).parents[1]),
    }
    command = [sys.executable, "-m", "pytest", *options]
    run = subprocess.run(command, cwd=tmp_path, env=os.environ | variables, capture_output=True)
    assert run.returncode == status
    assert run.stdout.decode().splitlines()[-1].startswith(summary)
