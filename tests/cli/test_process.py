"""What only a real process shows: imports, pipes, encodings, signals and the terminal."""

import json
import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from terminals import PATIENCE_SECONDS, Terminal

import sluice

SLUICE = [sys.executable, "-m", "sluice"]
SEARCH_PATH = [str(Path(sluice.__file__).parents[1]), os.environ.get("PYTHONPATH")]
ENVIRONMENT = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, SEARCH_PATH)), "TERM": "xterm"}
LONG_CONTEXT = 65536


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A tiny model with room for an answer that outlasts a test."""
    import tiny_models

    folder = tmp_path_factory.mktemp("long")
    tiny_models.build("llama", folder, max_position_embeddings=LONG_CONTEXT)
    return folder


def always(model, token):
    """Flags for an endless answer of one token."""
    vocabulary = json.loads((model / "tokenizer.json").read_text(encoding="utf-8"))["model"]["vocab"]
    limits = ["-c", str(LONG_CONTEXT), "--max-tokens", str(LONG_CONTEXT)]
    return ["-m", str(model), "--device", "cpu", "--logit-bias", f"{vocabulary[token]}=100", *limits]


@pytest.mark.parametrize("words", ["", "--help", "help generate", "--version", "--hardware"])
def test_help_and_hardware_do_not_import_torch(words):
    command = [sys.executable, "-X", "importtime", *SLUICE[1:], *words.split()]
    done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, encoding="utf-8")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and done.stdout
    assert "typer" in imported and not imported & {"torch", "prompt_toolkit"}


def test_a_load_on_a_card_does_not_wait_for_slow_imports():
    modules = "sys, sluice.engine.engine, sluice.kernels.cuda.backend"
    command = [sys.executable, "-c", f"import {modules}; print(*sys.modules)"]
    imported = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True).stdout.split()
    assert "torch" in imported and not {"pydantic", "filelock", "huggingface_hub", "llguidance"} & {*imported}


def test_an_ascii_pipe_that_closes_early_ends_the_program_quietly(model):
    # The prompt is not UTF-8, and the answer is a lone lead byte again and again: U+FFFD, which ASCII lacks.
    with subprocess.Popen(
        [*SLUICE, "generate", b"caf\xe9", *always(model, "Ã")],
        env=ENVIRONMENT | {"PYTHONIOENCODING": "ascii"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as process:
        assert process.stdout.read(3) == b"???"
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 1)


def test_an_interrupted_generate_exits_quietly(model):
    with subprocess.Popen(
        [*SLUICE, "generate", "Hi", *always(model, "z")],
        env=ENVIRONMENT,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert process.stdout.read(3) == b"zzz"
        process.send_signal(signal.SIGINT)
        assert (process.communicate()[1], process.returncode) == (b"", 130)


def test_ctrl_c_at_a_terminal_stops_the_answer_and_not_the_chat(model, request, tmp_path):
    pytest.importorskip("prompt_toolkit")
    terminal = Terminal([*SLUICE, *always(model, "z")], tmp_path, ENVIRONMENT)
    request.addfinalizer(terminal.close)

    terminal.type("Hello\r")
    terminal.expect("zzzz")
    terminal.press("\x03")
    terminal.type("half a line\x03")
    terminal.expect("Ctrl-D to leave")
    terminal.type("/stx\x7fats\r")
    new_tokens = terminal.expect(r"([\d,]+) new tokens")[1]
    assert 4 <= int(new_tokens.replace(",", "")) < LONG_CONTEXT // 2

    terminal.type("")
    terminal.expect(">")
    terminal.press("\x1b[A")
    terminal.expect("/stats")
    terminal.press("\r")
    terminal.expect(f"{new_tokens} new tokens")
    terminal.type("\x04")
    assert terminal.process.wait(PATIENCE_SECONDS) == 0
    assert "Traceback" not in terminal.transcript


def test_lines_are_kept_between_runs_and_a_model_cannot_steer_the_terminal(model, request, tmp_path):
    escapes = [*SLUICE, *always(model, "ě")]  # the token of the byte 0x1B
    first = Terminal(escapes, tmp_path, ENVIRONMENT)
    request.addfinalizer(first.close)
    first.type("/set max_tokens 3\r")
    first.type("Hello\r")
    first.expect("␛␛␛\r\n")
    first.type("\x04")
    assert first.process.wait(PATIENCE_SECONDS) == 0 and "\x1b\x1b" not in first.transcript
    assert stat.S_IMODE((tmp_path / "sluice" / "history").stat().st_mode) == 0o600

    second = Terminal(escapes, tmp_path, ENVIRONMENT)
    request.addfinalizer(second.close)
    second.type("")
    second.expect(">")
    second.press("\x1b[A")
    second.expect("Hello")
    second.press("\x15/bye\r")
    assert second.process.wait(PATIENCE_SECONDS) == 0


def test_the_line_history_can_be_turned_off(tmp_path, monkeypatch):
    from sluice.cli.line_editor import line_history

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setenv("SLUICE_HISTORY", "OFF")
    (history := line_history()).append_string("Secret")
    assert history.get_strings() == ["Secret"] and not list(tmp_path.iterdir())
