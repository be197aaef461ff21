from contextlib import ExitStack

import pytest

from lightning_tap import open_run
from tests.support.browser import CHROMIUM, Tab, chromium


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("needs chromium on the PATH, or its path in CHROMIUM")
    with chromium() as started:
        yield started


@pytest.fixture
def visit(browser, caplog):
    """Open a run in a tab. It must raise no error on either side, and load nothing from outside."""
    with ExitStack() as stack:

        def open_tab(path):
            viewer, tab = stack.enter_context(open_run(path).view()), Tab(browser)
            stack.callback(tab.page.close)
            stack.callback(check, tab, viewer.url)
            tab.page.goto(viewer.url)
            tab.shows("on disk")
            return tab

        def check(tab, url):
            assert not tab.errors
            assert [own for own in tab.requests if not own.startswith((url, "data:"))] == []
            assert not [each for each in caplog.get_records("call") if each.levelname == "ERROR"]

        yield open_tab
