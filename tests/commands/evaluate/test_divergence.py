import json
import shutil
from types import SimpleNamespace

import pytest
import tiny_models
import torch
from parity import logits_of
from tiny_models import CORPUS

import sluice
from sluice.commands.evaluate import divergence
from sluice.commands.evaluate.divergence import Variant, divergences
from sluice.commands.evaluate.perplexity import perplexity
from sluice.errors import CapacityError, InputError, ModelError

SETTINGS = {"context": 100, "device": "cpu", "draft": "none"}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SLUICE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def base(tiny_model):
    return str(tiny_model("llama3"))


def never_load(*arguments, **settings):
    pytest.fail("a model was loaded")


@pytest.mark.parametrize(("second_half", "padding"), [(False, 0), (True, 64)])
def test_divergence_agrees_with_transformers(base, oracle, tmp_path, second_half, padding):
    size = oracle.config.vocab_size
    other = tiny_models.build("llama3", tmp_path / "other", vocab_size=size + padding)
    noise = torch.Generator().manual_seed(0)
    for ours, theirs in zip(other.parameters(), oracle.parameters(), strict=True):
        ours[: len(theirs)] = theirs * (1 + 0.2 * torch.randn(theirs.shape, generator=noise))
    other.save_pretrained(tmp_path / "other")
    variant = Variant(str(tmp_path / "other"), SETTINGS)
    (result,) = divergences(base, [variant], CORPUS * 2, second_half=second_half)

    with sluice.Engine(base, **SETTINGS) as engine:
        tokens = engine.encode(CORPUS * 2)
        assert result.base == perplexity(engine, CORPUS * 2, second_half=second_half)
    with sluice.Engine(variant.model, **SETTINGS) as engine:
        assert result.model == perplexity(engine, CORPUS * 2, second_half=second_half)
    windows = [tokens[start : start + 100] for start in range(0, len(tokens), 100)]
    windows, first = (windows[:-1], 50) if second_half else (windows, 0)
    theirs, ours = (
        torch.cat([logits_of(model, window)[first:-1, :size] for window in windows])
        for model in (oracle, other)
    )
    each = torch.distributions.kl_divergence(
        *(torch.distributions.Categorical(logits=x) for x in (theirs, ours))
    )
    agreement = (theirs.argmax(1) == ours.argmax(1)).float().mean().item()
    assert each.mean() > 0.05 and 0.1 < agreement < 0.9
    assert result.kl_divergence == pytest.approx(each.mean().item(), rel=0.005)
    assert result.kl_standard_error == pytest.approx(each.std().item() / len(each) ** 0.5, rel=0.02)
    assert result.top_token_agreement == pytest.approx(agreement, abs=0.015)


def test_models_load_one_at_a_time_and_the_base_gets_no_lossy_setting(base, oracle, cache, monkeypatch):
    lossy = {"quant": "q4_k", "kv_quant": "q4"}
    variants, engines, loads = [Variant(base, SETTINGS | lossy), Variant(base, SETTINGS)], [], []

    def load(model, **settings):
        assert all(engine._current is None for engine in engines)
        loads.append(settings)
        engines.append(sluice.Engine(model, **settings))
        return engines[-1]

    narrow, same = divergences(base, variants, CORPUS * 2, load=load)
    assert loads == [SETTINGS, SETTINGS | lossy, SETTINGS]
    assert narrow.kl_divergence > 0.01
    assert same.kl_divergence < 1e-6 and same.top_token_agreement == 1 and same.model == same.base

    monkeypatch.setattr(divergence, "MAX_SPOOL_BYTES", 200 * oracle.config.vocab_size * 2)
    loads.clear()
    assert list(divergences(base, variants, CORPUS * 2, load=load)) == [narrow, same]
    assert len(loads) == 3 * -(-same.base.windows // 2) > 3
    assert not list((cache / "logits").iterdir())


def test_a_gguf_has_its_folders_tokenizer(base, oracle, tmp_path):
    path = tiny_models.write_gguf(oracle, tmp_path / "model.gguf")
    (result,) = divergences(base, [Variant(str(path), SETTINGS)], CORPUS)
    assert result.kl_divergence < 1e-3


def swap_two_tokens(model):
    model["vocab"]["#"], model["vocab"]["$"] = model["vocab"]["$"], model["vocab"]["#"]


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (swap_two_tokens, r"is '\$' in .* and '#' in"),
        (lambda model: model["merges"].clear(), "different tokens"),
    ],
)
def test_another_tokenizer_is_refused_before_loading(base, tmp_path, edit, words):
    other = shutil.copytree(base, tmp_path / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    edit(tokenizer["model"])
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(ModelError, match=words):
        list(divergences(base, [Variant(str(other))], CORPUS, load=never_load))


@pytest.mark.parametrize("settings", [{"quant": "wrong"}, {"quant": "q4_k", "calib_data": "wrong.txt"}])
def test_bad_settings_are_refused_before_loading(base, settings):
    with pytest.raises(InputError, match="wrong"):
        list(divergences(base, [Variant(base), Variant(base, settings)], CORPUS, load=never_load))


def test_no_room_for_the_logits_is_explained(base, cache, monkeypatch):
    cache.touch()
    with pytest.raises(CapacityError, match=r"cannot keep .*SLUICE_CACHE"):
        list(divergences(base, [Variant(base)], CORPUS, load=never_load))
    cache.unlink()
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=1000))
    with pytest.raises(CapacityError, match="lower -c"):
        list(divergences(base, [Variant(base)], CORPUS, load=never_load))
