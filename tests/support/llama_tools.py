"""llama.cpp as an oracle.

`make test` unpacks its source into the virtual environment, which is all that the converter needs. Tests of
its compiled programs are skipped unless a variable says where those are.

LLAMA_CPP_BIN     the folder with llama-debug, llama-perplexity, llama-quantize and llama-tokenize
LLAMA_CPP_SOURCE  another folder with convert_hf_to_gguf.py, to test against another version
"""

import atexit
import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch


def source():
    """Return the root of llama.cpp's source tree."""
    folder = Path(os.environ.get("LLAMA_CPP_SOURCE") or Path(sys.prefix, "llama.cpp"))
    if not folder.is_dir():
        pytest.skip("needs llama.cpp's source, which `make test` fetches")
    return folder.absolute()


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def has_programs():
    return bool(os.environ.get("LLAMA_CPP_BIN"))


def program(name):
    if not has_programs():
        pytest.skip("needs llama.cpp's programs; set LLAMA_CPP_BIN")
    return Path(os.environ["LLAMA_CPP_BIN"], name)


@functools.cache
def _converter():
    command = sys.executable, Path(__file__).with_name("llama_converter.py"), source()
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    atexit.register(process.communicate)
    return process


def convert(folder, path, *options, tiny=True, script=None):
    """Run convert_hf_to_gguf.py, or `script`. If `tiny`, the folder has the tokenizer of `tiny_models`."""
    converter, arguments = _converter(), [folder, "--outfile", path, *options]
    with tempfile.NamedTemporaryFile("r", errors="replace") as log:
        print(
            json.dumps([list(map(str, arguments)), tiny, log.name, script]), file=converter.stdin, flush=True
        )
        assert converter.stdout.readline() == "0\n", log.read()[-3000:]
    return path


def quantize(path, kind):
    quantized = path.with_stem(kind)
    run(program("llama-quantize"), "--allow-requantize", path, quantized, kind, "2")
    return quantized


def tokenize(path, text):
    file = path.with_suffix(".txt")
    file.write_bytes(text.encode())
    return json.loads(run(program("llama-tokenize"), "-m", path, "-f", file, "--ids", "--no-escape"))


def last_logits(path, text):
    """Return the tokens of `text`, and the logits after them."""
    with tempfile.TemporaryDirectory() as folder:
        settings = "-t", "2", "-c", "512", "-fa", "off", "--no-warmup", "--tensor-filter", "^$"
        saving = "--save-logits", "--logits-output-dir", folder
        run(program("llama-debug"), "-m", path, "-p", text, *settings, *saving)
        stem = Path(folder) / f"llamacpp-{path.stem}"
        tokens, logits = np.fromfile(f"{stem}-tokens.bin", np.int32), np.fromfile(f"{stem}.bin", np.float32)
    return tokens.tolist(), torch.from_numpy(logits)


def scored_window(path, text, size):
    """Return the first `size` tokens of `text`, which must have twice as many, and their probabilities.

    llama-perplexity gives them after each token of the second half but the last, with 0 below e^-16 of the
    best.
    """
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder) / "text.txt").write_bytes(text.encode())
        settings = "-t", "2", "-c", str(size), "-b", str(size), "--chunks", "1", "-fa", "off", "--no-warmup"
        saved = Path(folder) / "saved"
        run(program("llama-perplexity"), "-m", path, "-f", file, *settings, "--save-all-logits", saved)
        words = np.fromfile(saved, np.int32, offset=len("_logits_"))
    vocabulary, tokens, rows = words[1], words[3 : 3 + size], words[3 + size :].reshape(size // 2 - 1, -1)
    scale, least = np.hsplit(rows[:, :2].view(np.float32), 2)
    codes = rows[:, 2:].view(np.uint16)[:, :vocabulary]
    return tokens.tolist(), torch.from_numpy(np.exp(least + scale * codes) * (codes > 0))
