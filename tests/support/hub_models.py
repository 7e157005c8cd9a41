"""Finds trained models for the tests, in the Hugging Face cache or on the hub."""

import pytest

from sluice import ModelError
from sluice.catalog.hub.download import Purpose, find
from sluice.catalog.hub.names import HubName


def fetch(repo):
    """Return the folder of a whole model, downloading it if need be."""
    return find(HubName(repo, None), Purpose())


def fetch_or_skip(repo):
    try:
        return fetch(repo)
    except ModelError as error:
        pytest.skip(str(error))
