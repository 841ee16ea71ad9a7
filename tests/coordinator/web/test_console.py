"""Chromium calls its makers whatever it is told, so it gets a network with only loopback."""

import shutil
from pathlib import Path

import pytest

from tests.support.isolation import run_isolated


@pytest.mark.parametrize("marked", ["not ci", pytest.param("ci", marks=pytest.mark.ci)])
def test_the_console_in_a_browser(marked):
    if not shutil.which("chromedriver"):
        pytest.skip("needs chromium and chromedriver")
    files = sorted(Path(__file__).with_name("in_browser").glob("*.py"))
    run_isolated("-m", marked, *(each for each in files if each.name != "conftest.py"))
