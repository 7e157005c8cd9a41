"""GGUF output, held to the gguf package's reader, to llama.cpp where that is at hand, and to a round trip."""

import json
import os
import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import engines
import gguf
import llama_tools
import numpy as np
import pytest
import tiny_conversion
import tiny_drafts
import tiny_models
import torch
from conversions import assert_same_text, converted, values
from draft_files import restate, rounded
from parity import PROMPT, assert_agrees, logits_of
from quantized_files import write_quantized

from sluice.checkpoint import open_checkpoint
from sluice.commands.convert.gguf_settings import hyperparameters
from sluice.commands.convert.gguf_tokenizer import PROBE, tokenizer_metadata
from sluice.commands.convert.gguf_types import in_ggml_types
from sluice.commands.convert.tiled_heads import with_tiled_heads
from sluice.errors import InputError, ModelError
from sluice.models import FAMILIES
from sluice.quant.formats import INT4
from sluice.quant.weight import Weight
from sluice.specs.blocks import Moe
from sluice.text import load_text
from sluice.text.tokenizer import bpe
from sluice.text.tokenizer.folder_vocabulary import vocabulary_from_folder
from sluice.text.tokenizer.pre_tokenizers import PRE_TOKENIZERS
from sluice.text.tokenizer.vocabulary import PRINTED_CONTROLS

YARN = {**tiny_models._YARN_ROPE, "rope_theta": 1e4}


def read(path):
    """The file's metadata, and its tensors as float32, by the gguf package alone."""
    reader = gguf.GGUFReader(path)
    tensors = {
        tensor.name: torch.from_numpy(np.array(gguf.dequantize(tensor.data, tensor.tensor_type)))
        for tensor in reader.tensors
    }
    return reader, tensors


def typed_keys(reader):
    return {key: (field.types, field.contents()) for key, field in reader.fields.items() if key.islower()}


@pytest.mark.filterwarnings("ignore:llama.cpp ignores the sliding window")
@pytest.mark.parametrize("variant", tiny_models.VARIANTS)
def test_it_holds_what_llama_cpps_converter_writes(tiny_pair, tmp_path, variant):
    folder, model = tiny_pair(variant)
    reader, tensors = read(path := converted(folder, tmp_path / "model.gguf"))
    twin, expected = read(tiny_models.write_gguf(model, tmp_path / "twin.gguf", "F32"))
    for name in [name for name in expected if "gate_up_exps" in name]:  # llama.cpp takes them apart too.
        parts = (name.replace("gate_up", part) for part in ("gate", "up"))
        expected |= zip(parts, expected.pop(name).chunk(2, 1), strict=True)
    torch.testing.assert_close(tensors, expected)
    keys = typed_keys(reader)
    # Two variants have no dense layer, and `full_attention_interval` stands for the list of DeltaNet layers.
    unneeded = (".feed_forward_length", ".recurrent_layers") if variant in ("qwen3_moe", "qwen3_next") else ()
    # llama.cpp does not read `yarn_truncate`, and Qwen3-VL's keys matter only for images.
    unneeded += (".yarn_truncate", "vl.rope.dimension_sections", "vlmoe.rope.dimension_sections")
    unneeded += (".n_deepstack_layers",)
    for key, (types, value) in typed_keys(twin).items():
        if key.endswith(".feed_forward_length") and type(value) is list and len(set(value)) == 1:
            types, value = [gguf.GGUFValueType.UINT32], value[0]
        if not key.endswith(unneeded):
            assert keys[key] == (types, pytest.approx(value) if isinstance(value, float) else value), key
    with closing(open_checkpoint(folder)) as source, closing(open_checkpoint(path)) as found:
        tiled = FAMILIES[source.config.architecture].gguf.tiled_heads
        config = replace(
            found.config, architecture=source.config.architecture
        )  # Families may share a GGUF name.
        assert rounded(config) == rounded((with_tiled_heads(source) if tiled else source).config)
        assert_same_text(found, source)


@pytest.mark.parametrize("through", ["safetensors", "stream", "gguf"])
def test_an_mtp_head_is_the_last_block_from_any_source(tiny_pair, tmp_path, through):
    folder, model = tiny_pair("qwen3_5")
    tiny_drafts.add_mtp(folder, model, folder := tmp_path / "with head")
    source = folder if through == "safetensors" else converted(folder, tmp_path / f"in.{through}")
    reader, tensors = read(path := converted(source, tmp_path / "model.gguf"))
    assert [reader.fields[f"qwen35.{key}"].contents() for key in ("block_count", "nextn_predict_layers")] == [
        4,
        1,
    ]
    expected = tiny_conversion.converted_tensors(model)
    torch.testing.assert_close({name: tensors[name] for name in expected}, expected)
    head, found = ({n: each for n, each in values(m).items() if n.startswith("mtp.")} for m in (folder, path))
    assert head and "blk.3.nextn.eh_proj.weight" in tensors
    torch.testing.assert_close(found, head)


@pytest.mark.parametrize("quant", [None, "fp4"])
def test_an_mtp_head_has_no_scale_tensors(tiny_pair, tmp_path, quant):
    tiny_drafts.add_mtp(*tiny_pair("qwen3_5"), folder := tmp_path / "with head")
    source = folder if quant else converted(folder, tmp_path / "stream", quant="fp4")
    path = converted(source, tmp_path / "model.gguf", quant=quant)
    scales = [tensor.name for tensor in gguf.GGUFReader(path).tensors if tensor.name.endswith(".scale")]
    assert scales and not [name for name in scales if name.startswith("blk.3.")]
    found, expected = (values(each)["mtp.blk.0.attn_output.weight"] for each in (path, source))
    assert (found - expected).norm() < (0.1 if quant else 0.01) * expected.norm()


def test_deepseeks_head_is_left_out_aloud(tiny_pair, tmp_path):
    tiny_drafts.add_mtp(*tiny_pair("deepseek_v3"), tmp_path / "with head")
    with pytest.warns(RuntimeWarning, match="MTP head is left out"):
        path = converted(tmp_path / "with head", tmp_path / "model.gguf")
    assert values(path).keys() == values(tiny_pair("deepseek_v3")[0]).keys()


@pytest.mark.parametrize("variant", ["yarn", "llama3", "deepseek_v3", "gemma3", "gemma4", "muse_glimmer"])
def test_scaled_rope_survives_every_format(tiny_model, tmp_path, variant):
    first = converted(tiny_model(variant), tmp_path / "first.gguf", quant="q8_0")
    again = converted(converted(first, tmp_path / "stream"), tmp_path / "again.gguf")
    (reader, expected), (other, found) = read(first), read(again)
    torch.testing.assert_close(found, expected)
    keys, expected_keys = (typed_keys(each) | {"general.name": None} for each in (other, reader))
    assert rounded(tuple(keys.items())) == rounded(tuple(expected_keys.items()))


def test_a_stream_without_a_rope_rule(tmp_path):
    source = Path(__file__).parents[2] / "data" / "stream-v1"
    with closing(open_checkpoint(source)) as checkpoint:
        config = replace(checkpoint.config, layers=checkpoint.config.layers[1:] * 2)
    assert hyperparameters("it", config, 0)[0]["qwen3moe.rope.freq_base"] == pytest.approx(10_000)


@pytest.mark.parametrize(
    ("variant", "changes", "problem"),
    [
        ("qwen3_moe", {"norm_topk_prob": False}, "`shape` `normalize`"),
        (
            "qwen2",
            {"use_sliding_window": True, "sliding_window": 8, "layer_types": None, "max_window_layers": 1},
            "`window`",
        ),
        ("qwen2", {"rope_parameters": tiny_models._LLAMA3_ROPE}, "`rope` `frequencies`"),
        ("deepseek_v3", {"rope_parameters": YARN}, "`rope` `magnitude`"),
        ("gemma3", {"query_pre_attn_scalar": 100}, "`scale`"),
        ("gemma4", {"num_kv_shared_layers": 1, "use_double_wide_mlp": False}, "KV caches of other layers"),
        ("gpt_oss", {"rope_parameters": {**YARN, "truncate": True}}, "`rope` `frequencies`"),
        ("gpt_oss", {"tie_word_embeddings": True}, "lacks output.weight"),
        ("gpt_oss", {"attention_bias": False}, "lacks blk.0.attn_output.bias"),
        ("muse_glimmer", {"post_norm_eps": 1e-5}, "`post_norm`"),
        ("muse_glimmer", {"layer_rope_theta": [1e4] * 3}, "`rope` `frequencies`"),
    ],
)
def test_a_config_that_gguf_cannot_state_is_refused(tmp_path, variant, changes, problem):
    tiny_models.build(variant, tmp_path / "model", **changes)
    with pytest.raises(ModelError, match=f"{problem}.*streaming format"):
        converted(tmp_path / "model", tmp_path / "model.gguf")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_unweighted_experts_are_refused(tiny_model):
    with closing(open_checkpoint(tiny_model("mixtral"))) as checkpoint:
        config = checkpoint.config.mapped(Moe, lambda moe: Moe(replace(moe.shape, weighted=False)))
    with pytest.raises(ModelError, match="unweighted experts"):
        hyperparameters("it", config, 0)


@pytest.mark.parametrize(
    ("variant", "layout", "kind"),
    [("llama3", "gptq", "Q4_0"), ("mixtral", "modelopt-nvfp4", "NVFP4"), ("llama3", "mxfp4", "MXFP4")],
)
def test_quantized_safetensors_keep_their_very_values(tiny_model, tmp_path, variant, layout, kind):
    source, twin = write_quantized(tiny_model(variant), tmp_path, layout)
    reader, found = read(converted(source, tmp_path / "model.gguf"))
    for name in [name for name in found if name.endswith(".scale")]:
        scales, matrices = found.pop(name), found[name.replace(".scale", ".weight")]
        matrices.view(len(scales), -1).mul_(scales[:, None])
    torch.testing.assert_close(found, read(converted(twin, tmp_path / "twin.gguf"))[1], rtol=3e-7, atol=0)
    assert {tensor.tensor_type.name for tensor in reader.tensors} == {"F32", kind}


@pytest.mark.filterwarnings("ignore:.*of its matrices are held as")
@pytest.mark.parametrize(
    ("variant", "layout", "obstacle"),
    [
        ("llama3", "fp8-block", "is FP8 with several scales"),
        ("llama3", "awq", "zero points"),
        ("granitemoe", "modelopt-nvfp4", "the scale of this NVFP4 matrix"),
    ],
)
def test_other_formats_are_rounded_only_when_asked(tiny_model, tmp_path, variant, layout, obstacle):
    source, twin = write_quantized(tiny_model(variant), tmp_path, layout)
    with pytest.raises(ModelError, match=f"{obstacle}; give -q q8_0"):
        converted(source, tmp_path / "model.gguf")
    found = values(converted(source, tmp_path / "model.gguf", quant="q8_0"))
    assert all((found[name] - each).norm() < 0.01 * each.norm() for name, each in values(twin).items())


def test_one_zero_point_in_the_midst_of_a_matrix_is_found(tiny_model, tmp_path):
    with closing(open_checkpoint(tiny_model("llama3"), quant="int4")) as checkpoint:
        blocks = checkpoint.weights["blk.0.attn_v.weight"].read()
    zeros = blocks.view(-1, INT4.block_bytes).view(torch.float16)[:, 1]
    zeros.fill_(8)[9] = 7
    [weight] = in_ggml_types(
        {"matrix": Weight.from_blocks(INT4, blocks)}, FAMILIES["llama"], None, {}
    ).values()
    with pytest.raises(ModelError, match="zero points"):
        weight.read()


@pytest.mark.parametrize("quant", ["q4_k", "fp4"])
def test_columns_are_moved_even_within_blocks(tmp_path, quant):
    sizes = {"linear_num_value_heads": 4, "linear_key_head_dim": 64, "linear_value_head_dim": 64}
    tiny_models.build("qwen3_5", tmp_path / "model", num_hidden_layers=2, **sizes)
    source, name = converted(tmp_path / "model", tmp_path / "stream", quant=quant), "blk.0.ssm_out.weight"
    with closing(open_checkpoint(source)) as checkpoint:
        heads = checkpoint.weights[name].decode().view(-1, 2, 2, 64)
        found = with_tiled_heads(checkpoint).weights[name].decode()
    torch.testing.assert_close(found, heads.transpose(1, 2).flatten(1), rtol=1e-3, atol=1e-7)


@pytest.mark.parametrize(
    "pre", ["gpt-2", "smollm", "llama-bpe", "smaug-bpe", "qwen35", "deepseek-v3", "kimi-k2", "tekken"]
)
def test_each_pre_tokenizer_gets_its_name(tiny_model, tmp_path, pre):
    stated = json.loads((tiny_model("llama") / "tokenizer.json").read_text(encoding="utf-8"))
    family = json.loads(bpe.byte_level([], [], [], PRE_TOKENIZERS[pre]).to_str())
    stated |= {key: family[key] for key in ("pre_tokenizer", "normalizer")}
    stated["model"]["ignore_merges"] = family["model"]["ignore_merges"]
    (tmp_path / "tokenizer.json").write_text(json.dumps(stated))
    with closing(open_checkpoint(tiny_model("llama"))) as checkpoint:
        checkpoint = replace(checkpoint, text=tmp_path, stop_ids=frozenset([7, tiny_models.EOS_ID]))
    metadata = tokenizer_metadata(checkpoint)
    assert [metadata[f"tokenizer.ggml.{key}"] for key in ("pre", "eot_token_id")] == [pre, 7]

    stated["normalizer"] = {"type": "Lowercase"}
    (tmp_path / "tokenizer.json").write_text(json.dumps(stated))
    with pytest.raises(ModelError, match="no name for the way"):
        tokenizer_metadata(checkpoint)


@pytest.mark.parametrize(("reachable", "pre"), [(True, "gpt-4o"), (False, "granite-embed-multi-97m")])
def test_gpt_osss_pre_tokenizer_keeps_its_usual_name_unless_ignoring_merges_matters(
    tiny_model, tmp_path, reachable, pre
):
    folder = shutil.copytree(tiny_model("gpt_oss"), tmp_path / "model")
    stated = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    family = json.loads(bpe.byte_level([], [], [], PRE_TOKENIZERS["gpt-4o"]).to_str())
    stated |= {key: family[key] for key in ("pre_tokenizer", "normalizer")}
    merges = stated["model"]["merges"]
    stated["model"] |= {"ignore_merges": True, "merges": merges if reachable else merges[:-1]}
    (folder / "tokenizer.json").write_text(json.dumps(stated))
    path = converted(folder, tmp_path / "model.gguf")
    assert gguf.GGUFReader(path).fields["tokenizer.ggml.pre"].contents() == pre
    assert_same_tokens(folder, path)


def assert_same_tokens(folder, path):
    text = tiny_models.CORPUS + PROBE
    with closing(open_checkpoint(folder)) as source, closing(open_checkpoint(path)) as found:
        expected = load_text(source)[0].encode(text)
        assert load_text(found)[0].encode(text) == expected
    if llama_tools.has_programs():
        assert llama_tools.tokenize(path, text) == expected


@pytest.mark.parametrize(("variant", "kind"), [("gemma3", "llama"), ("gemma4", "gemma4")])
def test_gemmas_tokenizers(tiny_model, tmp_path, variant, kind):
    """They add no space. Gemma 3 has runs of white space as user-defined pieces, and Gemma 4 only merges."""
    sentencepiece = pytest.importorskip("sentencepiece")
    folder = shutil.copytree(
        tiny_model(variant), tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*")
    )
    spaces = ["\n", "\n\n", "▁▁", "▁▁▁"]
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(tiny_models.CORPUS.split("\n")), model_writer=file, model_type="bpe",
            vocab_size=450, byte_fallback=True, normalization_rule_name="identity", add_dummy_prefix=False,
            remove_extra_whitespaces=False, minloglevel=2, bos_piece="<bos>", eos_piece="<eos>",
            user_defined_symbols=spaces if variant == "gemma3" else sorted(PRINTED_CONTROLS),
        )  # fmt: skip
    (folder / "tokenizer_config.json").write_text('{"add_bos_token": true, "bos_token": "<bos>"}')
    path = converted(folder, tmp_path / "model.gguf")
    assert gguf.GGUFReader(path).fields["tokenizer.ggml.model"].contents() == kind
    assert_same_tokens(folder, path)


@pytest.fixture
def pieces(tiny_model, tmp_path):
    """A model with SentencePiece's tokenizer, and that tokenizer."""
    sentencepiece = pytest.importorskip("sentencepiece")
    folder = shutil.copytree(
        tiny_model("llama"), tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*")
    )
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(tiny_models.CORPUS.split("\n")), model_writer=file, model_type="bpe",
            vocab_size=450, byte_fallback=True, normalization_rule_name="identity",
            remove_extra_whitespaces=False, minloglevel=2,
        )  # fmt: skip
    return folder, sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))


@pytest.mark.parametrize("as_json", [False, True], ids=["tokenizer.model", "tokenizer.json"])
@pytest.mark.parametrize("reader", ["sluice", "llama.cpp"])
def test_sentencepiece(pieces, tmp_path, as_json, reader):
    folder, oracle = pieces
    if as_json:
        vocabulary_from_folder(folder).backend.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text('{"add_bos_token": true, "bos_token": "<s>"}')
        (folder / "tokenizer.model").unlink()
    path, text = converted(folder, tmp_path / "model.gguf"), tiny_models.CORPUS + " žluť"
    with closing(open_checkpoint(path)) as checkpoint:
        found = (
            load_text(checkpoint)[0].encode(text) if reader == "sluice" else llama_tools.tokenize(path, text)
        )
    assert found == oracle.encode(text, add_bos=True)


def assert_llama_cpp_agrees(path, limit):
    tokens, expected = llama_tools.last_logits(path, tiny_models.CORPUS[:300])
    with engines.load(path, "cpu-reference") as engine:
        assert engine.encode(tiny_models.CORPUS[:300]) == tokens
        distance = float((engine.logits(tokens)[-1] - expected).norm() / expected.norm())
    print(f"{distance:.2e} from llama.cpp")
    assert distance < limit


@pytest.mark.filterwarnings("ignore:llama.cpp ignores the sliding window", "ignore:the MTP head")
@pytest.mark.parametrize("quant", [None, "q4_k", "int4", "fp4", "mxfp4"])
@pytest.mark.parametrize("variant", [variant for variant in tiny_models.VARIANTS if variant != "mistral"])
def test_llama_cpp_gives_the_same_logits(tiny_pair, tmp_path, variant, quant):
    """With quantized weights, llama.cpp rounds activations to 8 bits."""
    llama_tools.program("llama-debug")
    folder, model = tiny_pair(variant)
    if variant.startswith(("qwen3_5", "deepseek")):
        tiny_drafts.add_mtp(folder, model, folder := tmp_path / "with head")
    if variant == "phi3":  # llama.cpp looks for Phi-3's own tokens in any model that is named so.
        folder = shutil.copytree(folder, tmp_path / "model")
    if quant == "fp4" and not FAMILIES[model.config.model_type].gguf.applies_scales:
        with pytest.raises(InputError, match="second scale"):
            converted(folder, tmp_path / "model.gguf", quant=quant)
        return
    path = converted(folder, tmp_path / "model.gguf", quant=quant)
    assert_llama_cpp_agrees(path, 0.003 if quant is None else 0.06)


@pytest.mark.parametrize(
    ("variant", "changes"),
    [
        ("yarn", {"rope_parameters": {**YARN, "attention_factor": 1.4}}),
        ("yarn", {"rope_parameters": {**YARN, "beta_fast": 4.0, "beta_slow": 2.0}}),
        ("yarn", {"rope_parameters": {**YARN, "truncate": False}}),
        ("qwen2", {"rope_parameters": YARN}),
        ("qwen2", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}}),
        ("granitemoe", {"rope_parameters": tiny_models._LLAMA3_ROPE}),
        ("mistral", {"sliding_window": None}),
        ("deepseek_v3", {"q_lora_rank": None}),
        (
            "deepseek_v3",
            {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}, "n_group": 1, "topk_group": 1},
        ),
    ],
    ids=str,
)
def test_llama_cpp_follows_rarer_settings(tmp_path, variant, changes):
    llama_tools.program("llama-debug")
    model = tiny_models.build(variant, tmp_path / "model", **changes)
    path = converted(tmp_path / "model", tmp_path / "model.gguf")
    assert_llama_cpp_agrees(path, 0.003)
    with engines.load(path, "cpu-reference") as engine:
        assert_agrees(engine, logits_of(model, PROMPT), "whole")


def test_kimis_yarn_needs_a_flag_in_llama_cpp(tiny_model, tmp_path, monkeypatch):
    rope = {**YARN, **tiny_models.VARIANTS["deepseek_v3"]["rope_parameters"], "beta_fast": 1.0}
    source = restate(shutil.copytree(tiny_model("deepseek_v3"), tmp_path / "model"), rope_parameters=rope)
    with pytest.warns(RuntimeWarning, match="--yarn-beta-fast 1$"):
        path = converted(source, tmp_path / "model.gguf")
    monkeypatch.setenv("LLAMA_ARG_YARN_BETA_FAST", "1")
    if "LLAMA_CPP_BIN" in os.environ:
        assert_llama_cpp_agrees(path, 0.003)


def test_deltanets_decay_and_write_strength_are_not_quantized_when_they_are_fused(tiny_model, tmp_path):
    output = converted(tiny_model("qwen3_next"), tmp_path / "model.gguf", quant="q4_k")
    with closing(open_checkpoint(output)) as model:
        for part in ("alpha", "beta"):
            assert model.weights[f"blk.0.ssm_{part}.weight"].format.name == "F32"


@pytest.mark.parametrize("quant", [None, "q4_k", "q2_k", "fp16"])
def test_gpt_osss_experts_keep_their_mxfp4_and_their_biases_stay_floats(tiny_pair, tmp_path, quant):
    folder, model = tiny_pair("gpt_oss")
    state = {
        name: each.mT.contiguous() if each.ndim == 3 else each for name, each in model.state_dict().items()
    }
    source, _ = write_quantized(
        folder, tmp_path, "mxfp4", state=state, choose=lambda name: "experts" in name and "mxfp4"
    )
    path = converted(source, tmp_path / "model.gguf", quant=quant)
    kinds = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}
    assert {kind for name, kind in kinds.items() if name.endswith("_exps.weight")} == {"MXFP4"}
    small = (".bias", "attn_sinks.weight", "ffn_gate_inp.weight")
    assert {kind for name, kind in kinds.items() if name.endswith(small)} == {"F32"}
    found = values(path)
    assert all(torch.equal(found[name], each) for name, each in values(source).items() if "_exps" in name)
    if llama_tools.has_programs():
        assert_llama_cpp_agrees(path, 0.06)


@pytest.mark.parametrize("outputs", [("out", "out.gguf"), ("out.gguf", "out", "again.gguf")])
def test_suppressed_tokens_survive(tiny_model, tmp_path, outputs):
    source = shutil.copytree(tiny_model("gemma4_unified"), tmp_path / "model")
    (source / "generation_config.json").write_text('{"suppress_tokens": [7, 5]}')
    for output in outputs:
        with closing(open_checkpoint(source := converted(source, tmp_path / output))) as checkpoint:
            assert checkpoint.suppressed_ids == {5, 7}
