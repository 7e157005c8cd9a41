"""llama.cpp's speculator as an oracle for MTP heads. LLAMA_CPP_BIN must also hold its shared libraries."""

import functools
import tempfile
from pathlib import Path

import llama_tools
import pytest
import torch


@functools.cache
def _driver():
    """Return the program, and the temporary folder that it lasts as long as."""
    libraries, source = llama_tools.program("libllama-common.so").absolute(), llama_tools.source()
    if not libraries.exists():
        pytest.skip("needs a build of llama.cpp with shared libraries")
    folder, place = tempfile.TemporaryDirectory(), libraries.parent
    program = Path(folder.name, "llama-head")
    headers = [f"-I{source / each}" for each in ("common", "include", "ggml/include", "vendor")]
    linked = f"-L{place}", f"-Wl,-rpath,{place}", "-lllama-common", "-lllama", "-lggml", "-lggml-base"
    llama_tools.run("c++", "-std=c++17", Path(__file__).with_suffix(".cpp"), *headers, *linked, "-o", program)
    return program, folder


def assert_same_drafts(model, head, seen, depth, tolerance):
    """`seen` has texts, each with Sluice's logits for the last of `depth` drafted tokens.

    Without a `head`, the model's own drafts. One chain may part from llama.cpp's, at a near tie.
    """
    files = ("-m", model, *(("-md", head) if head else ()))
    settings = "-t", "2", "-c", "512", "-fa", "off", "--no-spec-draft-backend-sampling"
    drafting = "--spec-type", "draft-mtp", "--spec-draft-n-max", str(depth), "--spec-draft-p-min", "0"
    lines = "".join(f"{' '.join(map(str, text))}\n" for text, _ in seen)
    output = llama_tools.run(_driver()[0], *files, *settings, *drafting, input=lines)
    theirs = [torch.tensor(list(map(float, line.split()))) for line in output.splitlines()]
    errors = [float((logits[0] - each).abs().max()) for (_, logits), each in zip(seen, theirs, strict=True)]
    assert sorted(errors)[-2] < tolerance, errors
