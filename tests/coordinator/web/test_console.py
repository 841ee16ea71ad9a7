"""Chromium calls its makers whatever it is told, so it gets a network with only loopback."""

import re
import shutil
from dataclasses import fields
from pathlib import Path

import pytest

from latefleet import SearchSettings
from tests.support.isolation import run_isolated


@pytest.mark.parametrize("marked", ["not ci", pytest.param("ci", marks=pytest.mark.ci)])
def test_the_console_in_a_browser(marked):
    if not shutil.which("chromedriver"):
        pytest.skip("needs chromium and chromedriver")
    files = sorted(Path(__file__).with_name("in_browser").glob("*.py"))
    run_isolated("-m", marked, *(each for each in files if each.name != "conftest.py"))


def test_the_page_has_an_input_for_each_setting_that_a_verdict_may_change():
    page = (Path(__file__).parents[3] / "coordinator/web/console/index.html").read_text()
    inputs = set(re.findall(r'<input name="(\w+)"', page))
    assert {each.name for each in fields(SearchSettings)} <= inputs
