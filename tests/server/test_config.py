"""The models that `serve` takes from -m and from --config."""

import math

import pytest

from sluice.errors import InputError
from sluice.server.models.config import served_models
from sluice.server.models.served import ServedModel
from sluice.util.arguments import parse_duration

COMMON = ServedModel("", "", (), {"context": 1024, "threads": 1}, {"temperature": 0.5, "top_k": 5}, 60)
CONFIG = """
[models."qwen3.5:9b"]
aliases = ["gpt-4o"]
Context = "32k"
temperature = 0.2
reasoning-effort = "low"
keep_alive = "1h"

[models.coder]
model = "coder.gguf"
"""


@pytest.fixture
def read(tmp_path):
    def read(text, *given, encoding="utf-8"):
        (tmp_path / "coder.gguf").touch()
        (path := tmp_path / "sluice.toml").write_bytes(text.encode(encoding))
        return served_models(given, str(path), COMMON)

    return read


@pytest.mark.parametrize(
    ("encoding", "line_end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_table_overrides_the_flags(read, tmp_path, encoding, line_end):
    qwen, coder = read(CONFIG.replace("\n", line_end), encoding=encoding).named
    assert (qwen.names, qwen.location, qwen.keep_alive) == (["qwen3.5:9b", "gpt-4o"], "qwen3.5:9b", 3600)
    assert qwen.settings == {"context": "32k", "threads": 1}
    assert qwen.defaults == {"temperature": 0.2, "top_k": 5, "reasoning_effort": "low"}
    assert (coder.location, coder.settings, coder.keep_alive) == (
        str(tmp_path / "coder.gguf"),
        COMMON.settings,
        60,
    )


def test_m_chooses_among_the_tables_and_adds_others(read, tmp_path):
    assert read(CONFIG, "GPT-4o").only.name == "qwen3.5:9b"
    models = read(CONFIG, "coder", "OWNER/REPO")
    assert [each.name for each in models.named] == ["coder", "OWNER/REPO"] and models.only is None
    only = read("[models.coder]\ntop_k = 1", str(tmp_path / "coder.gguf")).only
    assert (only.location, only.defaults["top_k"]) == (str(tmp_path / "coder.gguf"), 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[models", "not valid TOML"),
        ("port = 1", "has the key 'port'"),
        ("[[models]]\nname = 'a'", "has the key 'models'"),
        ("[models]\na = 'b'", "not a table"),
        ("[models.qwen3.5]", "put quotes around"),
        ("[models.a]\ntemprature = 1", "model 'a': there is no key 'temprature'"),
        ("[models.a]\ntemperature = 'hot'", "temperature is 'hot'"),
        ("[models.a]\ncontext = -1", "context is -1"),
        ("[models.a]\nreasoning = 'no'", "give true or false"),
        ("[models.a]\nkeep_alive = 'soon'", "keep_alive is 'soon'"),
        ("[models.a]\nvram = '8G'", "give it as --vram"),
        ("[models.a]\naliases = [1]", "take names"),
        ("[models.a]\naliases = 'B'\n[models.b]", "two models are called 'b'"),
    ],
)
def test_a_mistake_is_one_line(read, text, message):
    with pytest.raises(InputError, match=message) as refusal:
        read(text)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("given", "seconds"),
    [
        (0, 0),
        ("0", 0),
        (1.5, 1.5),
        ("90", 90),
        ("1H30m", 5400),
        ("250ms", 0.25),
        ("-1", math.inf),
        (-5, math.inf),
    ],
)
def test_durations(given, seconds):
    assert parse_duration("time", given) == seconds


@pytest.mark.parametrize("given", ["", "m", "5 days", "1h30", True, math.nan, [1]])
def test_what_is_no_duration(given):
    with pytest.raises(InputError, match="time is"):
        parse_duration("time", given)
