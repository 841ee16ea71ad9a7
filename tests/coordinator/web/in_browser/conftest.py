"""The tests of this folder are run by test_console.py, in a network of its own."""

import pytest

from tests.support.browser import open_console


@pytest.fixture(scope="session")
def browser():
    with open_console() as console:
        yield console


@pytest.fixture
def console(browser, served):
    browser.open(served.url)
    return browser
