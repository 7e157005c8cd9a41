"""The choice of a quantization, and downloads from a hub on this machine."""

import shutil
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, file_download, scan_cache_dir
from mock_hub import REPO
from refusals import refusal

from sluice.catalog import find_local, local_models
from sluice.catalog.hub import quants, removal
from sluice.catalog.local import entries
from sluice.catalog.names import pulled
from sluice.catalog.removing import removable
from sluice.system.processors import Gpu
from sluice.util.units import GIB

# These are about the bits for each weight that llama.cpp's types have.
BITS = {
    **{"BF16": 16, "UD-Q8_K_XL": 10.5, "Q8_0": 8.5, "Q6_K": 6.57, "Q5_K_M": 5.7, "Q5_1": 6, "Q4_1": 5.1},
    **{
        "Q4_K_M": 4.9,
        "Q4_K_S": 4.67,
        "IQ4_XS": 4.43,
        "Q3_K_M": 4,
        "Q2_K": 3.16,
        "IQ4_KS": 4.3,
        "Q4_0_4_4": 4.6,
    },
}


@pytest.fixture
def machine(monkeypatch):
    def describe(vram, ram, free=1):
        cards = (Gpu("card", vram * GIB, free, (8, 6), "580.1"),) if vram else ()
        monkeypatch.setattr(quants.processors, "detect_gpus", lambda: cards)
        monkeypatch.setattr(quants, "find_obstacle", lambda gpus: None)
        monkeypatch.setattr(quants.memory, "total_ram", lambda: ram * GIB)

    describe(8, 16)
    return describe


@pytest.fixture
def offer(hub, gguf, machine):
    hub.files = {f"tiny-{kind}.gguf": gguf(kind) for kind in ("F16", "Q8_0", "Q4_0")} | {
        "mmproj-F16.gguf": b"?"
    }
    return hub


@pytest.mark.parametrize(
    ("billions", "vram", "ram", "expected", "reason"),
    [
        (8, 24, 32, "Q8_0", "fits 24.0 GiB of VRAM"),
        (8, 8, 16, "Q5_K_M", "fits 8.0 GiB of VRAM"),
        (14, 12, 32, "Q4_K_M", "fits 12.0 GiB of VRAM"),
        (32, 8, 32, "Q4_K_M", "VRAM and 32.0 GiB of RAM together"),
        (1, 0, 16, "Q8_0", "quick on the CPU"),
        (8, 0, 64, "Q4_K_M", "more bits would be slower"),
        (20, 0, 16, "Q3_K_M", "the most exact that fits 16.0 GiB of RAM"),
        (400, 8, 16, "Q2_K", "may not fit"),
    ],
)
def test_the_best_quantization_that_runs_well(machine, billions, vram, ram, expected, reason):
    sizes = {f"x-{label}.gguf": int(billions * 1e9 * bits / 8) for label, bits in BITS.items()}
    for free, order in [(1, list(sizes)), (vram * GIB, sorted(sizes))]:
        machine(vram, ram, free)
        choice = quants.best_quantization({file: sizes[file] for file in quants.candidates(order)})
        assert choice.file == f"x-{expected}.gguf" and reason in choice.reason


@pytest.mark.parametrize("states_sizes", [True, False])
def test_a_repository_without_a_tag_is_chosen_for_once(offer, capsys, states_sizes):
    offer.states_sizes = states_sizes
    assert pulled(REPO).name == f"{REPO}:Q8_0" and offer.fetched == {"tiny-Q8_0.gguf"}
    assert f"Choosing {REPO}:Q8_0 (1 MiB): it is the most exact" in capsys.readouterr().err
    offer.requests.clear()
    assert pulled(f"hf.co/{REPO}").name == f"{REPO}:Q8_0" and not offer.requests
    cache = scan_cache_dir(constants.HF_HUB_CACHE)
    assert not cache.warnings and cache.size_on_disk == len(offer.files["tiny-Q8_0.gguf"])


def test_without_symbolic_links_a_file_is_stored_once_and_removed_whole(offer, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_SYMLINKS", True)
    path = pulled(f"{REPO}:Q8_0").path
    assert not path.is_symlink() and path.read_bytes() == offer.files[path.name]
    assert list(path.parents[2].glob("blobs/*")) == []
    offer.requests.clear()
    assert pulled(f"{REPO}:Q8_0").path == path and not offer.requests
    assert removal.remove([path]) == len(offer.files[path.name]) and not path.parents[2].exists()


def test_any_programs_copy_is_preferred_to_a_download(offer, stores, gguf, capsys):
    stores.ollama(f"registry.ollama.ai/{REPO}/Q8_0", gguf())  # This namespace is not the hub's.
    stores.ollama(f"hf.co/{REPO}/F16", gguf("F16"))
    assert pulled(REPO).name == pulled(f"{REPO}:f16").name == f"hf.co/{REPO}:F16"
    stores.lmstudio(REPO, {"tiny-Q4_0.gguf": gguf("Q4_0")})
    assert pulled(REPO).source == "lmstudio" and not offer.requests
    assert f"Using {REPO}:Q4_0: of those on this machine, it is" in capsys.readouterr().err


def test_no_choice_is_made_among_different_models(offer, gguf):
    offer.files["huge-Q5_0.gguf"] = gguf("Q5_0")
    assert "has several GGUF files" in refusal(REPO, pulled) and not offer.fetched


def test_what_would_not_run_is_not_downloaded(hub, gguf, safetensors):
    hub.files = {"x-Q8_0.gguf": gguf(general__architecture="rwkv"), "x-F16.gguf": gguf(llama__pooling_type=1)}
    assert "'rwkv'" in refusal(f"{REPO}:Q8_0", pulled) and "'rwkv'" in refusal(f"{REPO}:Q8_0")
    assert "embedding model" in refusal(f"{REPO}:F16", pulled)
    hub.files = safetensors | {"config.json": b'{"model_type": "mpnet"}'}
    assert "'mpnet'" in refusal(REPO, pulled) and hub.fetched == {"config.json"}
    assert "`ollama pull`" in refusal("qwen3.5:9b", pulled)


def interrupt(hub, name, monkeypatch):
    """Press Ctrl-C as the client waits to try again after half a megabyte."""

    def press(seconds):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 1000)
        patch.setattr(file_download, "time", SimpleNamespace(sleep=press))
        patch.setattr(hub, "cut_after", 500_000)
        pulled(name)


@pytest.mark.parametrize("sends_ranges", [True, False])
def test_an_interrupted_download_resumes(offer, monkeypatch, capsys, sends_ranges):
    interrupt(offer, f"{REPO}:F16", monkeypatch)
    assert not local_models() and "unfinished" in str(entries()[0].examine())
    offer.sends_ranges = sends_ranges
    assert pulled(REPO).path.read_bytes() == offer.files["tiny-F16.gguf"]
    assert offer.resumed == [500_000] * sends_ranges and "its download has begun" in capsys.readouterr().err


def test_an_interrupted_download_can_be_removed(offer, stores, monkeypatch):
    pulled(f"{REPO}:Q4_0")
    before = stores.contents()
    interrupt(offer, f"{REPO}:F16", monkeypatch)
    assert removable(f"{REPO}:F16").remove() == 500_000
    assert {path for path in stores.contents() if path.suffix != ".lock"} <= set(before) and local_models()


def test_a_garbled_download_is_discarded(offer):
    offer.garbles = True
    assert "wrong checksum" in refusal(REPO, pulled)
    offer.garbles = False
    assert pulled(REPO).path.read_bytes() == offer.files["tiny-Q8_0.gguf"] and not offer.resumed


def test_all_shards_must_fit_the_drive_before_any_comes(hub, shards, monkeypatch):
    hub.files, needed = shards, (256 << 20) + sum(map(len, shards.values()))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=needed - 1))
    assert "of disk space" in refusal(REPO, pulled) and not hub.fetched
    needed += 1
    assert pulled(REPO).name == f"{REPO}:Q5_0"


def test_a_new_commit_leaves_the_earlier_download_listed(offer):
    pulled(f"{REPO}:Q4_0")
    offer.main = "c" * 40
    pulled(f"{REPO}:Q8_0")
    assert find_local(f"{REPO}:Q4_0") and find_local(f"{REPO}:Q8_0")
