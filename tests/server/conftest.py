import browsers
import pytest


@pytest.fixture(scope="module")
def browser():
    with browsers.chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser):
    with browsers.visits(browser) as visit:
        yield visit
