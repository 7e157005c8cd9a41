"""Serves the routes under /api/."""

from typing import Any

from fastapi import APIRouter

from sluice.server.errors import ApiError

PREFIX = "/api/"

router = APIRouter()


def ollama_error(error: ApiError) -> dict[str, Any]:
    return {"error": error.message}
