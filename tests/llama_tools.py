"""llama.cpp as an oracle. A test that uses it is skipped unless these variables say where it is.

LLAMA_CPP_BIN     the folder with llama-debug, llama-perplexity, llama-quantize and llama-tokenize
LLAMA_CPP_SOURCE  the folder with convert_hf_to_gguf.py
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

# The converter knows published tokenizers by a hash, and so not the tiny models', which splits as Qwen2's.
CONVERT = """
import convert_hf_to_gguf
from conversion.base import TextModel
from conversion.llama import LlamaModel
if {tiny}:
    TextModel.get_vocab_base_pre = lambda self, tokenizer: "qwen2"
    LlamaModel.set_vocab = TextModel._set_vocab_gpt2
convert_hf_to_gguf.main()
"""


def _folder(variable):
    if not os.environ.get(variable):
        pytest.skip(f"needs llama.cpp; set {variable}")
    return Path(os.environ[variable])


def _run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def program(name):
    return _folder("LLAMA_CPP_BIN") / name


def convert(folder, path, *options, tiny=True):
    script = CONVERT.format(tiny=tiny)
    _run(sys.executable, "-c", script, folder, "--outfile", path, *options, cwd=_folder("LLAMA_CPP_SOURCE"))
    return path


def quantize(path, kind):
    quantized = path.with_stem(kind)
    _run(program("llama-quantize"), "--allow-requantize", path, quantized, kind, "2")
    return quantized


def tokenize(path, text):
    source = path.with_suffix(".txt")
    source.write_bytes(text.encode())
    return json.loads(_run(program("llama-tokenize"), "-m", path, "-f", source, "--ids", "--no-escape"))


def last_logits(path, text):
    """The tokens of `text`, and the logits after them."""
    with tempfile.TemporaryDirectory() as folder:
        settings = "-t", "2", "-c", "512", "-fa", "off", "--no-warmup", "--tensor-filter", "^$"
        saving = "--save-logits", "--logits-output-dir", folder
        _run(program("llama-debug"), "-m", path, "-p", text, *settings, *saving)
        stem = Path(folder) / f"llamacpp-{path.stem}"
        tokens, logits = np.fromfile(f"{stem}-tokens.bin", np.int32), np.fromfile(f"{stem}.bin", np.float32)
    return tokens.tolist(), torch.from_numpy(logits)


def scored_window(path, text, size):
    """The first `size` tokens of `text`, which must have twice as many, and llama-perplexity's probabilities
    after each of the window's second half but the last. It saves those below e^-16 of the best as 0."""
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder) / "text.txt").write_bytes(text.encode())
        settings = "-t", "2", "-c", str(size), "-b", str(size), "--chunks", "1", "-fa", "off", "--no-warmup"
        saved = Path(folder) / "saved"
        _run(program("llama-perplexity"), "-m", path, "-f", source, *settings, "--save-all-logits", saved)
        words = np.fromfile(saved, np.int32, offset=len("_logits_"))
    vocabulary, tokens, rows = words[1], words[3 : 3 + size], words[3 + size :].reshape(size // 2 - 1, -1)
    scale, least = np.hsplit(rows[:, :2].view(np.float32), 2)
    codes = rows[:, 2:].view(np.uint16)[:, :vocabulary]
    return tokens.tolist(), torch.from_numpy(np.exp(least + scale * codes) * (codes > 0))
