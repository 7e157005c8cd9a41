"""Serves the chat page and its assets."""

from fastapi import APIRouter

router = APIRouter()
