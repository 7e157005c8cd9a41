"""A quantized draft is encoded once, and then read from the cache folder."""

import os
import shutil
from contextlib import closing

import pytest
import torch
from draft_files import decoded, retensor
from drafting import dflash_for
from safetensors.torch import load_file

from sluice.checkpoint import open_checkpoint, open_draft
from sluice.checkpoint.drafts import quantized_cache
from sluice.quant import encode
from sluice.speculate.choice import opened_draft, parse_draft


@pytest.fixture
def kept(tmp_path, monkeypatch):
    monkeypatch.setenv("SLUICE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/drafts"


@pytest.fixture
def draft(tiny_pair, tmp_path):
    return shutil.copytree(dflash_for(tiny_pair, "qwen3")[0], tmp_path / "draft")


@pytest.fixture
def encodings(tiny_model, draft, kept, monkeypatch):
    """Reads the draft, checks it against one quantized afresh, and counts the matrices that were encoded."""
    fill, calls = encode._Conversion.fill, []
    monkeypatch.setattr(encode._Conversion, "fill", lambda *given: calls.append(given) or fill(*given))

    def encodings(quant="q8_0"):
        with closing(open_checkpoint(tiny_model("qwen3"))) as target:
            with closing(open_draft(draft, target, quant=quant)) as fresh:
                wanted = decoded(fresh)
            calls.clear()
            with opened_draft(parse_draft(draft), target, quant) as opened:
                assert not calls
                torch.testing.assert_close(decoded(opened.checkpoint), wanted, rtol=0, atol=0)
        return len(calls)

    return encodings


def test_only_a_new_recipe_or_source_is_encoded(encodings, draft):
    matrices = encodings()
    assert matrices > 10 and encodings() == 0
    assert encodings("q4_k") == matrices and encodings("Q4_K_M") == encodings() == 0
    before = (draft / "model.safetensors").stat()
    retensor(draft, {"fc.weight": -load_file(draft / "model.safetensors")["fc.weight"]})
    os.utime(draft / "model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert encodings() == matrices


def test_a_damaged_entry_is_a_miss(encodings, kept):
    encodings()
    damages = [lambda data: data[:-1] + bytes([data[-1] ^ 1]), lambda data: data[:-9], lambda data: b""]
    for path, damage in zip(kept.iterdir(), damages, strict=False):
        path.write_bytes(damage(path.read_bytes()))
    assert encodings() == len(damages) and encodings() == 0


def test_the_least_recently_used_entries_go(encodings, kept, monkeypatch):
    def size():
        return sum(path.stat().st_size for path in kept.iterdir())

    encodings()
    for path in kept.iterdir():
        os.utime(path, (1, 1))
    monkeypatch.setattr(quantized_cache, "MAX_BYTES", limit := size())
    assert encodings("q4_k") and size() <= limit and not encodings("q4_k") and encodings()


def test_a_folder_that_cannot_be_written_is_noted(encodings, kept):
    kept.parent.write_text("a file")
    with pytest.warns(RuntimeWarning, match="cannot be kept in .* set SLUICE_CACHE") as notes:
        assert encodings()
    assert len(notes) == 1
