import pytest


@pytest.fixture(scope="module")
def browser():
    import browsers  # Only the tests of the page need Playwright.

    with browsers.chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser):
    import browsers

    with browsers.visits(browser) as visit:
        yield visit
