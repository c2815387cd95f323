import shutil

import pytest

from tests.api.live import LiveServer
from tests.api.scripted import ScriptedBackend
from tests.web.tab import Tab


@pytest.fixture(scope="module")
def served():
    with LiveServer(backend := ScriptedBackend()) as server:
        yield server, backend


@pytest.fixture
def server(served):
    return served[0]


@pytest.fixture(autouse=True)
def backend(served):
    served[1].reset()
    return served[1]


# Not for the session: playwright keeps an event loop running on this thread until it ends.
@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("No chromium on PATH. On Debian: apt-get install chromium")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture(scope="module")
def profile(browser):
    return browser.new_context(permissions=["clipboard-read", "clipboard-write"])


@pytest.fixture(scope="module")
def first_tab(profile):
    """Kept from test to test, since a new renderer process costs more than most of them."""
    return Tab(profile.new_page())


@pytest.fixture
def tab(first_tab, server):
    """The page as the guest's link opens it, with nothing stored."""
    first_tab.page.goto(f"{server.url}/health")
    first_tab.page.evaluate("localStorage.clear(); void indexedDB.deleteDatabase('colab_llm.v1')")
    yield first_tab.open(f"{server.url}/#key={server.team.guest.key}")
    for page in first_tab.page.context.pages[1:]:
        page.close()
    faults, first_tab.faults[:] = list(first_tab.faults), []
    assert faults == []
