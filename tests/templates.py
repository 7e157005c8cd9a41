"""Published chat templates, where a shared/templates folder holds them."""

from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def published(pattern="*"):
    """A parameter with the text of each template whose name matches, or one that skips."""
    paths = [
        path for folder in (ROOT, ROOT.parent) for path in folder.glob(f"shared/templates/{pattern}.jinja")
    ]
    absent = pytest.param(None, marks=pytest.mark.skip(reason="there is no shared/templates folder"))
    return [pytest.param(path.read_text(encoding="utf-8"), id=path.stem) for path in sorted(paths)] or [
        absent
    ]
