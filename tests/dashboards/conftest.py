import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.dashboards.browsing import screenshot
from tests.environment import require
from tests.sql.conftest import empty, known  # noqa: F401

_OFFLINE = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync"),
]
_PATIENCE_MS = 60_000  # the first what-if compiles


@pytest.fixture(scope="module")
def browser():
    """Its tabs share one cache, as loading Streamlit's scripts takes longer than most tests."""
    require("chromium")
    expect.set_options(timeout=_PATIENCE_MS)
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_OFFLINE)
        yield chromium.new_context(viewport={"width": 1440, "height": 1100})


@pytest.fixture
def tab(browser, request):
    """Fails the test if a page reaches beyond this machine, opens a dialog or throws."""
    page, trouble = browser.new_page(), []
    page.set_default_timeout(_PATIENCE_MS)
    local = ("http://127.0.0.1:", "data:", "blob:", "file:")
    page.on("request", lambda request: request.url.startswith(local) or trouble.append(request.url))
    page.on("console", lambda line: "Content Security Policy" in line.text and trouble.append(line.text))
    page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
    page.on("pageerror", lambda error: trouble.append(str(error)))
    yield page
    screenshot(page, request.node.name)
    page.close()
    assert not trouble
