"""What `Engine.embed` and `Engine.rerank` promise, besides the right numbers."""

import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import backends
import mock_hub
import numpy as np
import pytest
from model_stores import Stores
from refusals import refusal
from safetensors.torch import load_file, save_file
from tiny_embedders import LAST, restate
from tiny_models import CORPUS

import sluice
from sluice import CapacityError, ContextError, InputError, SluiceError
from sluice.catalog import describe, local_models, readout
from sluice.embedding.inputs import Framer, Input, in_steps, packed
from sluice.embedding.runner import EncoderRunner
from sluice.engine import embedders
from sluice.engine.engine import SharedEngine
from sluice.models import ENCODERS
from sluice.planner.sharing import Neighbours, Process

PASSAGES = [CORPUS[at : at + 7 * at % 300] for at in range(60)]


@pytest.fixture(scope="module")
def engine(tiny):
    with sluice.Engine(tiny("bert").folder, device="cpu", quant="q8_0", threads=2) as opened:
        yield opened


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny("bert").folder, tmp_path / "copy")


def test_a_vector_has_the_same_bits_whatever_is_packed_with_it(engine):
    alone = np.concatenate([engine.embed([text]).vectors for text in PASSAGES])
    mixed = [engine.encode(text) if number % 3 else text for number, text in enumerate(PASSAGES)]
    assert np.array_equal(engine.embed(mixed).vectors, alone)


def test_steps_are_full_and_hold_every_input_once():
    lengths = [700, *(1 + 37 * at % 256 for at in range(500))]
    steps = list(packed(lengths, 576))
    assert sorted(index for step in steps for index in step) == list(range(501)) and steps[0] == [0]
    assert max(sum(lengths[index] for index in step) for step in steps[1:]) == 576
    assert len(steps) < 1.02 * sum(lengths) / 576 + 1


def test_inputs_that_are_read_as_they_are_needed_also_fill_their_steps():
    lengths = [1 + 37 * at % 256 for at in range(500)]
    inputs = (Input(np.zeros(length), 0) for length in lengths)
    steps = in_steps(inputs, 2048, 50)
    first = next(steps)
    assert max(first) < 50
    steps = [first, *steps]
    assert sorted((at, len(step[at].tokens)) for step in steps for at in step) == list(enumerate(lengths))
    assert max(sum(lengths[at] for at in step) for step in steps) == 2048
    assert len(steps) < 1.02 * sum(lengths) / 2048 + 1


def test_dimensions_are_cut_before_normalizing(engine):
    raw = engine.embed(PASSAGES[1:4], normalize=False).vectors[:, :10]
    cut = engine.embed(PASSAGES[1:4], dimensions=10).vectors
    assert np.allclose(cut, raw / np.linalg.norm(raw, axis=1, keepdims=True)) and not np.allclose(cut, raw)
    assert engine.embed([], dimensions=10).vectors.shape == (0, 10)


def test_a_long_input_is_refused_or_truncated_without_reading_it_all(engine, monkeypatch):
    read, tokenize, long = [], Framer._tokenize, CORPUS * 5000
    tokens = engine.encode(CORPUS * 2)
    monkeypatch.setattr(Framer, "_tokenize", lambda *given: read.extend(given[1]) or tokenize(*given))
    for each in (long, tokens):
        with pytest.raises(ContextError, match="input 1 is longer than the model's context of 200 tokens"):
            engine.embed(["a", each])
    result = engine.embed([long, tokens, [*tokens[:199], LAST]], truncate=True)
    assert result.tokens == 600 and (result.vectors == result.vectors[2]).all()
    assert sum(map(len, read)) < 20_000


@pytest.mark.parametrize(
    ("inputs", "options", "problem"),
    [
        ("text", {}, "is not a list of texts"),
        ([7], {}, "is not a list of token ids"),
        ([[]], {}, "input 0 has no tokens"),
        ([[515]], {}, "from 0 to 514"),
        ([[-1]], {}, "from 0 to 514"),
        (["\ud800"], {}, "lone surrogate"),
        (["a"], {"dimensions": 97}, "from 1 to 96"),
        (["a"], {"truncate": "no"}, "true or false"),
    ],
)
def test_bad_input(engine, inputs, options, problem):
    with pytest.raises(InputError, match=problem):
        engine.embed(inputs, **options)


def test_a_model_refuses_what_it_cannot_do(engine, tiny, tiny_model):
    for call in (
        lambda: engine.generate("a"),
        lambda: engine.chat([("user", "a")]),
        lambda: engine.logits([1]),
    ):
        with pytest.raises(InputError, match="only gives embeddings; use a model that writes text"):
            call()
    with pytest.raises(InputError, match="use a model that reranks"):
        engine.rerank("a", ["b"])
    with sluice.Engine(tiny_model("llama3")) as other:
        with pytest.raises(InputError, match="only writes text"):
            other.embed(["a"])
        assert (other.task, other.load(tiny("bert-reranker").folder).task) == ("generate", "rerank")
        with pytest.raises(InputError, match="is not text"):
            other.rerank("a", [[1]])
        with pytest.raises(SluiceError, match="writes no text"):
            other.load(tiny_model("llama3"), draft=tiny("qwen").folder)


def test_a_small_call_passes_a_large_one_which_can_be_cancelled(tiny, monkeypatch):
    steps, run, cancelled = [], EncoderRunner.start, threading.Event()

    def watched(runner, inputs):
        steps.append(len(inputs[0].tokens))
        while len(steps) == 1 and not engine.status().waiting:
            time.sleep(0.001)
        if steps[-1] == 1:
            cancelled.set()
        return run(runner, inputs)

    monkeypatch.setattr(EncoderRunner, "start", watched)
    with sluice.Engine(tiny("bert").folder, device="cpu") as engine, ThreadPoolExecutor(1) as pool:
        large = pool.submit(engine.embed, [[5] * 100] * 500, cancelled=cancelled)
        while not steps:
            time.sleep(0.001)
        engine.embed([[5]])
        assert "cancelled" in str(large.exception()) and steps[:2] == [100, 1] and len(steps) <= 3


@pytest.mark.parametrize(("variant", "device"), [("bert", "cpu"), ("qwen", None)])
def test_threads_reloading_and_closing(tiny, variant, device):
    with sluice.Engine(tiny(variant).folder, device=device) as engine, ThreadPoolExecutor(4) as pool:
        expected = engine.embed(PASSAGES[:12]).vectors
        engine.reload()
        found = pool.map(lambda at: engine.embed(PASSAGES[at : at + 3]).vectors, range(0, 12, 3))
        assert np.allclose(np.concatenate(list(found)), expected, atol=1e-3)
        unfinished = pool.submit(engine.embed, [[5] * 100] * 5000)
        while not engine.status().running:
            time.sleep(0.001)
        engine.close()
        assert isinstance(unfinished.exception(), InputError)


@pytest.mark.parametrize(("variant", "context"), [("bert", 200), ("qwen", 400)])
def test_a_servers_settings_do_not_stop_it_from_loading(tiny, tmp_path, variant, context):
    common = {"cache_tokens": "auto", "max_batch": 4, "kv_quant": "q8", "prompt_cache": tmp_path}
    common |= {"draft": "lookup", "tree_budget": 4, "context": "32k"}
    with SharedEngine(Process(), str(tiny(variant).folder), **common) as engine:
        engine.prepare_grammars()
        assert (engine.context, engine.draft, engine.compress, engine.failure) == (context, None, None, None)
        assert engine.embed(["a"]).tokens == engine.status().prefill_tokens and engine.status().max_batch == 4
        assert engine.plan.ram_bytes + engine.plan.vram_bytes > engine.tiers().weight_bytes.total > 0
    for name in ("draft", "context"):
        with pytest.raises(InputError, match=f"^{name} is "):
            sluice.Engine(tiny(variant).folder, **{name: common[name]})


def test_an_encoder_is_planned_and_evicts_a_neighbour(tiny):
    folder = str(tiny("bert").folder)
    with pytest.raises(CapacityError, match="raise --ram"):
        sluice.Engine(folder, device="cpu", ram=50)
    with SharedEngine(Process(), folder, device="cpu") as first:
        plans = [replace(first.plan, parts=first.plan.parts | {"weights": 1 << 50})]
    with SharedEngine(Process(Neighbours(lambda: plans, plans.pop)), folder, device="cpu"):
        assert not plans


@pytest.fixture
def emulated_card(monkeypatch):
    create = embedders.create_backend
    monkeypatch.setattr("sluice.system.devices.why_no_card", lambda: None)
    monkeypatch.setattr("sluice.kernels.cuda.backend.CudaBackend.compiles_kernels", False)
    monkeypatch.setattr(
        embedders,
        "create_backend",
        lambda own: backends.create("emulated") if own.device == "cuda" else create(own),
    )


def test_an_encoder_counts_against_vram_and_leaves_a_full_card(tiny, emulated_card):
    folder = tiny("bert").folder
    with pytest.raises(CapacityError, match="raise --vram"):
        sluice.Engine(folder, device="cuda", vram=100)
    with pytest.warns(RuntimeWarning, match="MiB of VRAM, .* so it runs on the CPU"):
        engine = sluice.Engine(folder, vram=100)
    with engine:
        engine.reload()
        assert engine.device == "cpu" and engine.description.startswith("CPU")


def test_an_encoder_unloads_a_neighbour_from_the_card_only_if_the_card_was_asked_for(tiny, emulated_card):
    folder = str(tiny("bert").folder)
    with SharedEngine(Process(), folder) as first:
        assert first.device == "cuda" and first.plan.vram_bytes > first.tiers().weight_bytes.vram > 0
        plans = [first.plan]
    process, size = Process(Neighbours(lambda: plans, plans.pop)), plans[0].vram_bytes >> 20
    with SharedEngine(process, folder, vram=2 * size + 10) as engine:
        assert engine.device == "cuda" and plans
    with pytest.warns(RuntimeWarning, match="does not fit beside"):
        SharedEngine(process, folder, vram=size + 10).close()
    assert plans
    with SharedEngine(process, folder, vram=size + 10, device="cuda"):
        assert not plans


@pytest.mark.parametrize(
    ("file", "changes", "problem"),
    [
        ("config.json", {"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ("config.json", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("config.json", {"num_hidden_layers": 1}, "have no place"),
        ("config.json", {"max_position_embeddings": 300}, "where the config implies"),
        ("1_Pooling/config.json", {"pooling_mode_max_tokens": True}, "a pooling that Sluice does not run"),
        ("1_Pooling/config.json", {"pooling_mode": "max"}, "pooling_mode is 'max'"),
    ],
)
def test_loading_is_strict(copy, file, changes, problem):
    restate(copy / file, **changes)
    assert problem in refusal(copy, sluice.Engine)


@pytest.mark.parametrize(
    ("listed", "problem"),
    [
        ("{}", "list of modules"),
        ('[{"type": "x.Splade"}]', "Splade"),
        ('[{"type": "x", "path": ".."}]', "path"),
    ],
)
def test_other_modules_are_refused(copy, listed, problem):
    (copy / "modules.json").write_text(listed)
    assert problem in refusal(copy, sluice.Engine)


def test_a_missing_bias_is_refused(copy):
    tensors = load_file(copy / "model.safetensors")
    del tensors["encoder.layer.1.output.dense.bias"]
    save_file(tensors, copy / "model.safetensors")
    assert "blk.1.ffn_down.bias is missing" in refusal(copy, sluice.Engine)


def test_the_catalog_lists_each_models_task(tiny, converted, tmp_path, monkeypatch):
    assert set(ENCODERS) == readout.ENCODER_TYPES | {"gemma3_text"}
    names = {name for each in ENCODERS.values() for name in each.gguf.names}
    assert names == readout.ENCODER_ARCHITECTURES | {"gemma3"}
    tasks = {"nomic": "embed", "qwen": "embed", "xlm-roberta-reranker": "rerank", "Qwen3-Reranker": "rerank"}
    files = {variant: converted(variant).read_bytes() for variant in tasks}
    stores = Stores(tmp_path, monkeypatch)
    for variant, task in tasks.items():
        stores.ollama(f"{variant}/latest", files[variant])
        assert describe(tiny(variant).folder).task == task
    assert {model.name.removesuffix(":latest"): model.task for model in local_models()} == tasks
    with sluice.Engine("nomic") as engine:
        assert engine.embed(["a"]).vectors.shape == (1, 128)


@pytest.mark.parametrize("variant", ["gemma", "qwen"])
def test_a_hub_model_gets_its_modules_once(tiny, variant, tmp_path, monkeypatch):
    model, _ = tiny(variant), Stores(tmp_path, monkeypatch)
    paths = [path for path in model.folder.rglob("*") if path.is_file()]
    with mock_hub.serving(monkeypatch) as hub:
        hub.files = {path.relative_to(model.folder).as_posix(): path.read_bytes() for path in paths}
        hub.files["sentence_bert_config.json"] = b'{"max_seq_length": 77}'
        for _ in range(2):
            hub.requests.clear()
            with sluice.Engine(mock_hub.REPO) as engine:
                assert np.allclose(engine.embed(["a"]).vectors, model.vector(engine.encode("a")), atol=1e-3)
        assert not hub.requests and describe(local_models()[0].location).context == 77
