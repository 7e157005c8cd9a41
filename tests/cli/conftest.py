import io
import json
import sys
from typing import NamedTuple

import pytest

from sluice.cli import main


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def run(capsys, monkeypatch):
    """Runs a command line in this process."""

    def run(*arguments, stdin=b""):
        data = stdin.encode() if isinstance(stdin, str) else stdin
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(data))))
        capsys.readouterr()
        return Result(main([str(argument) for argument in arguments]), *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def thinking_template(tmp_path_factory):
    """A chat template that opens the reasoning, unless that is switched off."""
    (path := tmp_path_factory.mktemp("template") / "thinks.jinja").write_text(
        "{% for message in messages %}{{ message.content }}{% endfor %}"
        "{{ '<think>' if add_generation_prompt and enable_thinking is not false }}"
    )
    return path
