"""A checkpoint from a config alone, against the one that has weights."""

import json
import shutil
from contextlib import closing

import pytest
import tiny_models
from refusals import refusal

from sluice.checkpoint import meta_checkpoint, open_checkpoint
from sluice.errors import InputError, ModelError
from sluice.kernels.reference.backend import ReferenceBackend
from sluice.layers.decoder import Decoder
from sluice.layers.parameters import Parameters

FP8 = {"quantization_config": {"quant_method": "fp8"}}
EXL2 = {"quantization_config": {"quant_method": "exl2"}}


@pytest.fixture
def write_config(tiny_model, tmp_path):
    def write(name="shape.json", variant="llama3", **changes):
        stated = json.loads((tiny_model(variant) / "config.json").read_text())
        (tmp_path / name).write_text(json.dumps(stated | changes))
        return tmp_path / name

    return write


def shapes(checkpoint):
    return {name: weight.shape for name, weight in checkpoint.weights.items()}


def formats(checkpoint):
    return {name: weight.format.name for name, weight in checkpoint.weights.items() if len(weight.shape) > 1}


def opens_as_meta(model, **options):
    with closing(meta_checkpoint(model, **options)) as checkpoint:
        return checkpoint.is_meta


@pytest.mark.parametrize("quant", [None, "q8_0", "Q4_K"])
@pytest.mark.parametrize("variant", tiny_models.VARIANTS)
def test_a_meta_checkpoint_has_the_weights_of_the_real_model(tiny_model, write_config, variant, quant):
    meta = meta_checkpoint(write_config(variant=variant), quant=quant)
    with closing(open_checkpoint(tiny_model(variant), quant=quant)) as real:
        assert (meta.is_meta, real.is_meta) == (True, False)
        assert (meta.config, meta.stop_ids) == (real.config, real.stop_ids)
        assert (shapes(meta), formats(meta)) == (shapes(real), formats(real))
    assert all(weight.locate for weight in meta.weights.values())
    model = Decoder(Parameters(meta, ReferenceBackend(), 64))
    assert len(model.layers) == len(meta.config.layers)


@pytest.mark.parametrize(
    ("variant", "changes"),
    [
        ("deepseek_v3", {"q_lora_rank": None, "n_shared_experts": 1}),
        ("qwen3_moe", {"mlp_only_layers": [0], "attention_bias": True}),
    ],
)
def test_optional_tensors_follow_the_config(tmp_path, variant, changes):
    tiny_models.build(variant, tmp_path, **changes)
    with closing(open_checkpoint(tmp_path)) as real:
        assert shapes(meta_checkpoint(shutil.copy(tmp_path / "config.json", tmp_path / "x.json"))) == shapes(
            real
        )


def test_a_meta_checkpoint_cannot_be_read(write_config):
    for weight in meta_checkpoint(write_config(variant="qwen3_5_moe"), quant="q8_0").weights.values():
        with pytest.raises(ModelError, match=r"shape\.json gives a model's config without its weights; "):
            weight.read()


@pytest.mark.parametrize(
    ("changes", "format"),
    [
        ({"dtype": None}, "BF16"),
        ({"dtype": "float16"}, "F16"),
        ({"dtype": None, "torch_dtype": "float32"}, "F32"),
    ],
)
def test_the_format_is_the_stated_dtype(write_config, changes, format):
    assert set(formats(meta_checkpoint(write_config(**changes))).values()) == {format}


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(("changes", "named"), [(EXL2, "'exl2'"), ({"dtype": "float8_e4m3fn"}, "float8")])
def test_a_format_that_cannot_be_loaded_needs_a_quant(write_config, changes, named, nested):
    path = write_config(**changes)
    if nested:
        path.write_text(json.dumps({"text_config": json.loads(path.read_text())}))
    message = refusal(path, meta_checkpoint)
    assert named in message and "-q" in message
    assert set(formats(meta_checkpoint(path, quant="q4_k")).values()) == {"Q4_K", "Q6_K"}


@pytest.mark.parametrize("name", ["config.json", "My Model.JSON", "shape.txt", "shape"])
def test_a_config_may_have_any_name_and_a_byte_order_mark(write_config, name):
    path = write_config(name)
    path.write_bytes(b"\xef\xbb\xbf\r\n" + path.read_bytes())
    assert opens_as_meta(path)


def test_a_folder_is_meta_until_all_its_weights_are_there(tiny_pair, write_config, tmp_path):
    tiny_pair("llama3")[1].save_pretrained(tmp_path, max_shard_size="2MB")
    config, index = tmp_path / "config.json", tmp_path / "model.safetensors.index.json"
    assert not any(map(opens_as_meta, (tmp_path, config, index)))
    assert len(meta_checkpoint(write_config(num_hidden_layers=5)).config.layers) == 5
    for path in (*tmp_path.glob("*.safetensors"), index):
        path.unlink()
        assert opens_as_meta(tmp_path) and opens_as_meta(config)


def test_a_gguf_wins_over_the_config_beside_it(tiny_pair, write_config, tmp_path):
    write_config("config.json", **FP8)
    path = tiny_models.write_gguf(tiny_pair("llama3")[1], tmp_path / "tiny.gguf")
    assert not opens_as_meta(tmp_path) and not opens_as_meta(path.rename(tmp_path / "blob"))


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "is empty"),
        ("{", "not valid JSON"),
        ("[]", "JSON object"),
        ("{}", "does not state model_type"),
        ('{"model_type": "mamba"}', "'mamba'"),
        ('{"model_type": "llama"}', "does not state num_attention_heads"),
    ],
)
def test_a_bad_config_is_refused(tmp_path, text, problem):
    (tmp_path / "shape.json").write_text(text)
    assert problem in refusal(tmp_path / "shape.json", meta_checkpoint)


def test_what_is_no_config_is_refused(write_config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "does not exist" in refusal("shapes/missing.json", meta_checkpoint)
    assert "holds no .safetensors" in refusal(tmp_path, meta_checkpoint)
    with pytest.raises(InputError, match="cannot quantize"):
        meta_checkpoint(write_config("config.json"), quant="q3")
    (tmp_path / "pytorch_model.bin").write_bytes(b"PK")
    assert "only pickled weights" in refusal(tmp_path, meta_checkpoint)
