"""`pull` fetches a repository's draft with its model, and `rm` removes it with the last one."""

import pytest
from mock_hub import REPO

from sluice.catalog.drafts import stored_drafts
from sluice.catalog.names import local_path
from sluice.checkpoint import open_checkpoint
from sluice.cli import main

DRAFTS = ("dflash-x-Q8_0.gguf", "mtp-x-BF16.gguf", "mtp-x-Q8_0.gguf")


@pytest.fixture
def offer(hub, gguf):
    hub.files = {f"x-{kind}.gguf": gguf(kind) for kind in ("F16", "Q4_0")}
    hub.files |= {name: name.encode() for name in (*DRAFTS, "mmproj-F16.gguf")}
    return hub


def here(tag):
    return [path.name for path in stored_drafts(local_path(f"{REPO}:{tag}"))]


def test_one_draft_comes_with_the_first_model_and_goes_with_the_last(offer, stores, capsys):
    assert main(["pull", f"{REPO}:Q4_0"]) == 0
    printed = capsys.readouterr()
    assert printed.out == f"{REPO}:Q4_0\n" and "mtp-x-Q8_0.gguf is here too" in printed.err
    assert main(["pull", f"{REPO}:F16"]) == 0
    assert offer.fetched == {"x-Q4_0.gguf", "x-F16.gguf", "mtp-x-Q8_0.gguf", "mmproj-F16.gguf"}
    offer.requests.clear()
    assert main(["pull", f"{REPO}:F16"]) == main(["rm", f"{REPO}:F16"]) == 0 and not offer.requests
    assert here("Q4_0") == ["mtp-x-Q8_0.gguf"]
    assert main(["rm", f"{REPO}:Q4_0"]) == 0 and not list(stores.cache.glob("models--*"))


@pytest.mark.filterwarnings("always:no draft")
def test_a_later_pull_adds_the_draft_and_a_failure_is_only_noted(offer, capsys):
    open_checkpoint(f"{REPO}:Q4_0").close()
    assert not here("Q4_0")
    offer.failure = (403, {})
    assert main(["pull", f"{REPO}:Q4_0"]) == 0 and "no draft or vision tower could" in capsys.readouterr().err
    offer.failure = None
    assert main(["pull", f"{REPO}:Q4_0"]) == 0 and here("Q4_0") == ["mtp-x-Q8_0.gguf"]
