"""What --draft auto chooses, and what it says of the drafts that it leaves out."""

import hashlib
import json
import shutil
from contextlib import closing
from functools import partial

import engines
import pytest
import tiny_drafts
import tiny_models
from draft_files import edited, retensor
from drafting import FEW_TOKENS, PROMPT, answer, dflash_for, favour_few, with_mtp
from full_configs import LLAMA_8B
from model_stores import Stores

from sluice.catalog.drafts import drafts_for
from sluice.checkpoint import meta_checkpoint, open_checkpoint
from sluice.cli import main
from sluice.engine import loaded
from sluice.engine.engine import SharedEngine
from sluice.errors import InputError
from sluice.planner import auto_draft
from sluice.planner.budget import CrowdedError
from sluice.planner.machine import Machine
from sluice.planner.sharing import Neighbours, Process
from sluice.speculate.choice import parse_draft

tiny_conversion = pytest.importorskip("tiny_conversion")
pytestmark = pytest.mark.filterwarnings("error:.*draft:RuntimeWarning")
VARIANT = "qwen3_5"


@pytest.fixture(autouse=True)
def stores(tmp_path, monkeypatch):
    return Stores(tmp_path, monkeypatch)


@pytest.fixture(scope="module")
def files(tiny_pair, tmp_path_factory):
    """The contents of a model without a head, of the head, and of a DFlash draft."""
    folder, model = tmp_path_factory.mktemp("files"), tiny_pair(VARIANT)[1]
    body = dict.fromkeys(name for name in tiny_conversion.converted_tensors(model) if "blk" in name)
    paths = (
        tiny_models.write_gguf(model, folder / "model"),
        tiny_drafts.write_mtp_gguf(
            with_mtp(tiny_pair, VARIANT)[1], folder / "mtp", edit=edited(tensors=body)
        ),
        tiny_drafts.write_dflash_gguf(dflash_for(tiny_pair, VARIANT)[1], folder / "dflash"),
    )
    return {path.name: path.read_bytes() for path in paths}


def planned(model, gpu=None, **settings):
    with closing(open_checkpoint(model)) as checkpoint:
        return Machine({"device": "cuda" if gpu else "cpu", **settings}, gpu, {}).plan(checkpoint)


def chosen(model, gpu=None, **settings):
    return planned(model, gpu, draft="auto", **settings).dry_run.draft_name


@pytest.mark.parametrize(
    ("model", "names", "expected"),
    [
        ("a-Q4_0.gguf", "dflash-b.gguf mtp-b-BF16.gguf mtp-b-Q8_0.gguf MTP-b-q4_0.GGUF", [3, 2, 1, 0]),
        ("a-1b-UD-Q4_K_XL.gguf", "a-7b-Q8_0.gguf mtp-a-7b.gguf mtp-A-1B.gguf x/dflash-a-1b-F16.gguf", [2, 3]),
        ("a.gguf", "mmproj-a.gguf eagle3-a.gguf a-MTP-Q8_0.gguf mtpx.gguf mtp-a.txt", []),
    ],
)
def test_a_models_drafts_are_known_by_their_names(model, names, expected):
    assert drafts_for(model, [model, *names.split()]) == [names.split()[at] for at in expected]


@engines.on_each_device
def test_the_models_own_head_is_taken_and_changes_no_answer(tiny_pair, monkeypatch, device):
    if device == "cuda":  # A card would compile every kernel again for the new cache folder.
        monkeypatch.undo()
    answers = {}
    for draft, name in [(" Auto", "mtp and lookup"), ("NONE", None)]:
        with engines.load(with_mtp(tiny_pair, VARIANT)[0], device, draft=draft) as engine:
            assert engine.draft == name
            answers[name] = answer(engine, PROMPT, max_tokens=12, **FEW_TOKENS).token_ids
    engines.assert_follows(tiny_pair(VARIANT)[1], PROMPT, answers["mtp and lookup"], favour_few)
    assert device == "cuda" or answers["mtp and lookup"] == answers[None]


def test_a_draft_that_cannot_be_loaded_gives_way_to_the_next(stores, files):
    beside = {
        "x-F16.gguf": files["model"],
        "mtp-x.gguf": files["mtp"][:-99],
        "dflash-x.gguf": files["dflash"],
    }
    folder = stores.lmstudio("maker/x", beside)
    with (
        pytest.warns(RuntimeWarning, match="cannot be loaded: .*mtp-x.gguf"),
        engines.load(folder, "cpu", draft="auto", draft_quant="q8_0") as engine,
    ):
        assert engine.draft == f"{folder / 'dflash-x.gguf'} and lookup"
        assert engine._loaded.plan.parts["draft"] < len(files["dflash"]) / 2.5
        assert len(answer(engine, PROMPT, max_tokens=8, **FEW_TOKENS).token_ids) == 8


def test_a_draft_that_cannot_be_quantized_leaves_lookup(stores, files):
    damaged = files["dflash"][:-200_000] + b"\xff" * 200_000
    folder = stores.lmstudio("maker/x", {"x-F16.gguf": files["model"], "dflash-x.gguf": damaged})
    with (
        pytest.warns(RuntimeWarning, match="cannot be loaded: .*quantize"),
        engines.load(folder, "cpu", draft="auto", draft_quant="q8_0") as engine,
    ):
        assert engine.draft == "lookup"


@pytest.mark.parametrize("tensor", ["mtp.norm.weight", "mtp.layers.0.self_attn.q_proj.weight"])
def test_a_damaged_head_leaves_lookup(tiny_pair, tmp_path, tensor):
    folder = retensor(shutil.copytree(with_mtp(tiny_pair, VARIANT)[0], tmp_path / "model"), {tensor: None})
    with pytest.warns(RuntimeWarning, match="cannot be loaded: the MTP head of"):
        assert chosen(folder) == "lookup"


def test_any_snapshot_of_the_cached_repository_may_hold_the_draft(stores, files):
    stores.hub("o/r", {"F16/x-F16.gguf": files["model"]}, "1" * 40)
    assert chosen("o/r:F16") == "lookup"
    later = stores.hub("o/r", {"mtp-x-Q8_0.gguf": files["mtp"]}, "2" * 40)
    assert chosen("o/r:F16") == f"{later / 'mtp-x-Q8_0.gguf'} and lookup"


def test_an_ollama_model_brings_its_draft(stores, files):
    stores.ollama("plain/latest", files["model"])
    stores.ollama("drafted/latest", files["model"], draft=files["mtp"])
    blob = stores.ollama_store / f"blobs/sha256-{hashlib.sha256(files['mtp']).hexdigest()}"
    assert (chosen("plain"), chosen("drafted")) == ("lookup", f"{blob} and lookup")
    blob.unlink()
    with pytest.warns(RuntimeWarning, match="cannot be loaded"):
        assert chosen("drafted") == "lookup"


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A model with a head, whose KV and experts are large beside what else a plan holds."""
    bare, folder = map(tmp_path_factory.mktemp, ("bare", "wide"))
    sizes = {
        "max_position_embeddings": 1 << 20,
        "num_hidden_layers": 4,
        "layer_types": ["full_attention"] * 4,
    }
    tiny_drafts.add_mtp(bare, tiny_models.build(VARIANT, bare, **sizes), folder)
    return partial(planned, folder, "3090", ram="64G", max_batch=1)


def test_a_draft_may_take_a_little_of_a_long_default_context(wide):
    plan, plain = (wide(draft=draft, vram="3G") for draft in ("auto", "none"))
    assert plan.dry_run.draft_name == "mtp and lookup"
    assert 32768 < 0.75 * plain.context <= plan.context < plain.context


@pytest.mark.parametrize(
    ("context", "kept", "cost"),
    [(None, 0.9, "shorten the context from"), (1 << 20, 0.75, "move part of the context to RAM")],
)
def test_a_draft_that_costs_context_is_left_out(wide, monkeypatch, context, kept, cost):
    monkeypatch.setattr(auto_draft, "KEPT_CONTEXT", kept)
    assert wide(draft="auto", context=4096, vram="3G").dry_run.draft_name == "mtp and lookup"
    with pytest.warns(RuntimeWarning, match=f"leaves out mtp, which would {cost}"):
        plan = wide(draft="auto", context=context, vram="3G")
    assert plan == wide(draft="lookup", context=context, vram="3G")


def test_no_other_model_is_unloaded_for_a_draft(tiny_pair, monkeypatch):
    make_plan = loaded.make_plan

    def crowded(*arguments, draft, **keywords):
        if draft and draft.checkpoint:
            raise CrowdedError("no room")
        return make_plan(*arguments, draft=draft, **keywords)

    monkeypatch.setattr(loaded, "make_plan", crowded)
    process = Process(Neighbours(list, lambda: pytest.fail("a model was unloaded")))
    with (
        pytest.warns(RuntimeWarning, match="leaves out mtp, which would unload another model"),
        SharedEngine(process, str(with_mtp(tiny_pair, VARIANT)[0]), device="cpu", draft="auto") as engine,
    ):
        assert engine.draft == "lookup"


def test_lookup_keeps_the_prompt_chunk_of_a_model_with_a_large_vocabulary(tmp_path):
    (model := tmp_path / "model.json").write_text(json.dumps(LLAMA_8B | {"vocab_size": 262144}))
    with closing(meta_checkpoint(model)) as checkpoint:
        auto, none = (
            Machine({"ram": "64G", "draft": draft}, "none", {}).plan(checkpoint) for draft in ("auto", "none")
        )
    assert auto.tree_rows == 64 and auto.chunk_tokens == none.chunk_tokens


@pytest.mark.parametrize(
    "machine", [{"gpu": "3090", "vram": "10G", "ram": "64G"}, {"gpu": "none", "ram": "10G"}]
)
def test_a_model_that_is_offloaded_gets_lookup_alone(tmp_path, monkeypatch, machine):
    """No tiny model needs offloading, so both the model and its draft are configs."""
    model, draft = tmp_path / "model.json", tmp_path / "draft.json"
    model.write_text(json.dumps(LLAMA_8B))
    draft.write_text(json.dumps(LLAMA_8B | {"num_hidden_layers": 1}))
    monkeypatch.setattr(auto_draft, "_candidates", lambda *_: map(parse_draft, [[draft, "lookup"], "lookup"]))
    settings = {name: machine[name] for name in machine if name != "gpu"} | {"context": 512, "draft": "auto"}
    with (
        closing(meta_checkpoint(model)) as checkpoint,
        pytest.warns(RuntimeWarning, match="to slower memory"),
    ):
        assert Machine(settings, machine["gpu"], {}).plan(checkpoint).dry_run.draft_name == "lookup"


def test_commands_say_what_was_chosen(tiny_pair, capsys):
    model = "-m", str(with_mtp(tiny_pair, VARIANT)[0]), "--device", "cpu"
    for command in (
        ["plan", "--gpu", "none", "--ram", "8G", "--ram-bandwidth", "50"],
        ["generate", "hi", "--verbose", "--max-tokens", "2"],
    ):
        for flags in ([], ["--tree-budget", "3"], ["--draft", "none"]):
            assert main([*command, *model, *flags]) == 0
            assert ("mtp and lookup" in "".join(capsys.readouterr())) == ("none" not in flags)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"draft": ["auto", "mtp"]}, "names 2 drafters"),
        ({"draft": ["none", "lookup"]}, "both none and a drafter"),
        ({"draft": "none", "tree_budget": 4}, "name a draft with --draft"),
        ({"draft": "auto", "draft_quant": "q9"}, "cannot quantize to 'q9'"),
    ],
)
def test_bad_settings_are_refused(tiny_model, settings, complaint):
    with pytest.raises(InputError, match=complaint):
        planned(tiny_model(VARIANT), **settings)
