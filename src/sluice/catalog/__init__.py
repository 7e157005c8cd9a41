"""Finds, describes, downloads and removes models, from their names and headers alone. It imports no torch."""

from sluice.catalog.details import Details, describe
from sluice.catalog.local import LocalModel, find_local, local_models

__all__ = ["Details", "LocalModel", "describe", "find_local", "local_models"]
