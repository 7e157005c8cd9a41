"""Seeded DFlash drafts and MTP heads for the models of tiny_models.py, with their oracles and GGUF twins."""

import copy
import json
import re
import shutil
from pathlib import Path

import pytest
import tiny_models
import tiny_routing
import torch
import transformers
from safetensors.torch import load_file, save_file

MASK_TOKEN = tiny_models.VOCABULARY - 2  # one of the padding rows
STREAM_SIZE = 0.25  # the root mean square of a tiny model's embeddings
DFLASH_DIALECTS = ("dflash", "dflash-draft", "qwen35-dflash-draft")

SECOND_VERSION = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 32, "selector_top_k": 8}
# A key of `dflash_config`, and its name in a GGUF.
SCALES = {
    "input_embedding_scale": "embedding_scale",
    "output_multiplier": "logit_scale",
    "final_logit_softcapping": "final_logit_softcapping",
}
# The tensors that the gguf package has no table for. The rest are Qwen3's.
DFLASH_NAMES = {
    r"^fc\.": "fc.",
    r"^hidden_norm\.": "enc.output_norm.",
    r"^layers\.(\d+)\.attention_conv\.base_kernel": r"blk.\1.attn_conv_base",
    r"^layers\.(\d+)\.attention_conv\.kernel_projection": r"blk.\1.attn_conv_proj",
    r"^layers\.(\d+)\.mlp_conv\.base_kernel": r"blk.\1.ffn_conv_base",
    r"^layers\.(\d+)\.mlp_conv\.kernel_projection": r"blk.\1.ffn_conv_proj",
    r"^candidate_selector\.([a-z]+)_[a-z]+": r"selector_\1",
}
DIALECT_NAMES = {
    "dflash": {},
    "qwen35-dflash-draft": {"fc.": "dflash.fc.", "enc.output_norm": "dflash.hidden_norm"},
    "dflash-draft": {
        "fc.": "dflash_fc.",
        "enc.output_norm": "dflash_hidden_norm",
        "ffn_norm": "post_attention_norm",
    },
}
# An attribute of MtpHead, which is its GGUF name, then Qwen's name and DeepSeek's.
HEAD_NAMES = {
    "enorm": ("pre_fc_norm_embedding", "enorm"),
    "hnorm": ("pre_fc_norm_hidden", "hnorm"),
    "eh_proj": ("fc", "eh_proj"),
    "shared_head_norm": ("norm", "shared_head.norm"),
}


def build_dflash(target_model, folder: Path, *, version: int = 1, **overrides):
    """Save a draft in `folder` as published ones are, in float32, and return the authors' module.

    `overrides` alter its config, and go into `dflash_config` if they belong there. By default it taps every
    layer but the last, whose entry in transformers' `hidden_states` has passed the final norm.
    """
    authors = pytest.importorskip("dflash.model")
    target = target_model.config
    own = {
        "block_size": 8,
        "mask_token_id": min(MASK_TOKEN, target.vocab_size - 1),
        "target_layer_ids": list(range(max(target.num_hidden_layers - 1, 1))),
        **(SECOND_VERSION if version == 2 else {}),
    }
    own |= {key: overrides.pop(key) for key in [*own, *SCALES] if key in overrides}
    layers = overrides.get("num_hidden_layers", 2)
    settings = {
        "num_hidden_layers": layers,
        "hidden_size": target.hidden_size,
        "intermediate_size": 224,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 48,
        "vocab_size": target.vocab_size,
        "max_position_embeddings": tiny_models.CONTEXT,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {"rope_type": "default", "rope_theta": 30_000.0},
        "use_sliding_window": True,
        "sliding_window": 24,
        "layer_types": ["sliding_attention"] * (layers - 1) + ["full_attention"],
        "num_target_layers": target.num_hidden_layers,
        "dflash_config": {key: value for key, value in own.items() if value is not None},
        **({"is_causal": False} if version == 2 else {}),
        **copy.deepcopy(overrides),
    }
    kind = authors.DFlash2DraftModel if version == 2 else authors.DFlashDraftModel
    with torch.random.fork_rng(devices=[]):
        draft = kind(transformers.Qwen3Config(**settings))
    draft.eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(version)
    for name, parameter in draft.named_parameters():
        parameter.copy_(_seeded(name, torch.randn(parameter.shape, generator=generator), draft.config))
    transformers.utils.logging.disable_progress_bar()
    draft.save_pretrained(folder)
    tensors = {
        name.replace("_codebook.weight", "_codebook"): each for name, each in draft.state_dict().items()
    }
    save_file(tensors, Path(folder) / "model.safetensors", {"format": "pt"})
    return draft


def _seeded(name, noise, config):
    """Masked rows all start alike, so blocks write as loudly as the embedding does."""
    if name.endswith("base_kernel"):
        return noise / 4 + (torch.arange(noise.shape[1]) == 0)[:, None]
    if "kernel_projection" in name:
        return noise * noise.shape[-1] ** -0.5 / 4
    if "codebook" in name:
        return noise * noise.shape[-1] ** -0.25 * 1.5  # so that the selector's scores rival the logits
    gain = 1 / tiny_models.BRANCH_GAIN if name.endswith(tiny_routing.WRITERS) else 1
    return tiny_models._seeded(f"model.{name}", noise, config) * gain


def dflash_tensors(draft):
    """Return the module's tensors by llama.cpp's names, which are Sluice's."""
    import gguf

    qwen3 = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, draft.config.num_hidden_layers)

    def renamed(name):
        for pattern, usual in DFLASH_NAMES.items():
            if re.match(pattern, name):
                return re.sub(pattern, usual, name)
        return qwen3.get_name(f"model.{name}", try_suffixes=(".weight",))

    return {renamed(name): tensor for name, tensor in draft.state_dict().items()}


def write_dflash_gguf(draft, path: Path, dialect: str = "dflash", kind: str = "F32", *, edit=None) -> Path:
    """Write a module from `build_dflash`. `kind` and `edit` are those of `tiny_models.write_gguf`."""
    import gguf
    import tiny_conversion

    config, own = draft.config, draft.config.dflash_config
    writer = gguf.GGUFWriter(path, dialect)
    tiny_conversion.add_hyperparameters(writer, config)
    if config.sliding_window:
        writer.add_sliding_window_pattern([each == "sliding_attention" for each in config.layer_types])
    if getattr(config, "is_causal", None) is not None:
        writer.add_causal_attention(config.is_causal)
    for key in own.keys() & SCALES:
        writer.add_float32(f"{dialect}.{SCALES[key]}", own[key])
    prefix = "dflash" if dialect == "dflash" else f"{dialect}.dflash"
    writer.add_uint32(f"{prefix}.block_size", draft.block_size)
    for key in own.keys() & SECOND_VERSION:
        writer.add_uint32(f"{prefix}.{key}", own[key])
    if dialect == "dflash":
        tiny_models._add_tokenizer(writer, config.vocab_size)
        writer.add_mask_token_id(draft.mask_token_id)
        writer.add_array("dflash.target_layers", [tap + 1 for tap in draft.target_layer_ids])
    else:
        writer.add_vocab_size(config.vocab_size)
        writer.add_uint32(f"{prefix}.mask_token_id", draft.mask_token_id)
        writer.add_uint32(f"{prefix}.n_target_layers", len(draft.target_layer_ids))
        writer.add_array(f"{prefix}.target_layer_ids", draft.target_layer_ids)
    for name, tensor in dflash_tensors(draft).items():
        for usual, spelling in DIALECT_NAMES[dialect].items():
            name = name.replace(usual, spelling)
        _add_tensor(writer, name, tensor, kind)
    if edit:
        edit(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(path)


def _add_tensor(writer, name, tensor, kind):
    import gguf

    small = tensor.ndim == 1 or "ffn_gate_inp" in name or name.endswith("conv_base")
    stored = gguf.GGMLQuantizationType["F32" if small else kind]
    writer.add_tensor(name, gguf.quantize(tensor.contiguous().numpy(), stored), raw_dtype=stored)


class MtpHead(torch.nn.Module):
    """A head made of the model's own decoder layer and norm classes.

    `head(hidden, next_tokens)` takes `[T, H]` and `[T]` at positions 0 and on, and gives the layer's output.
    `head.norm` is the final norm as a module, and `head.norm_weight` what it multiplies by.
    `head.logits(output)` applies that norm and the model's output matrix.
    """

    def __init__(self, model):
        super().__init__()
        self._models = [model]  # in a list, to keep its tensors out of the head's
        config, hidden = copy.deepcopy(model.config), model.config.hidden_size
        self.is_qwen = config.model_type.startswith("qwen3")
        if self.is_qwen:
            config.layer_types = [*config.layer_types, "full_attention"]
        if hasattr(config, "mlp_layer_types"):
            config.mlp_layer_types = [*config.mlp_layer_types, "sparse"]
        self.layer = type(model.model.layers[0])(config, config.num_hidden_layers)
        self.enorm, self.hnorm, self.shared_head_norm = (copy.deepcopy(model.model.norm) for _ in range(3))
        self.eh_proj = torch.nn.Linear(2 * hidden, hidden, bias=False)

    @property
    def model(self):
        return self._models[0]

    @property
    def norm(self):
        return self.shared_head_norm

    @property
    def norm_weight(self):
        return self.norm.weight + self.is_qwen

    def forward(self, hidden, next_tokens):
        body, count = self.model.model, len(hidden)
        embedded = body.embed_tokens(torch.as_tensor(next_tokens))
        stream = self.eh_proj(torch.cat([self.enorm(embedded), self.hnorm(hidden)], -1))[None]
        positions = torch.arange(count)[None]
        turns = body.rotary_emb(
            stream,
            positions.expand(3, 1, count) if "mrope_section" in body.config.rope_parameters else positions,
        )
        mask = torch.full((1, 1, count, count), -torch.inf).triu(1)
        return self.layer(stream, attention_mask=mask, position_embeddings=turns)[0]

    def logits(self, output):
        return self.model.lm_head(self.norm(output))


def add_mtp(folder: Path, model, out_folder: Path, *, fused_experts: bool = False) -> MtpHead:
    """Copy a tiny model of a family that has MTP heads, add a seeded head, and return its oracle."""
    with torch.random.fork_rng(devices=[]):
        head = MtpHead(model).eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(len(tiny_models.SEEDS))
    for name, parameter in head.named_parameters():
        role = "model.norm.weight" if name == "shared_head_norm.weight" else name
        noise, offset = torch.randn(parameter.shape, generator=generator), head.is_qwen and "norm" in name
        parameter.copy_(tiny_models._seeded(role, noise, model.config, offset))
    head.eh_proj.weight *= STREAM_SIZE
    if tiny_routing.routers(model):
        _route_as_a_layer_does(head)

    out_folder = Path(shutil.copytree(folder, out_folder, dirs_exist_ok=True))
    tensors = load_file(Path(folder) / "model.safetensors") | _published_tensors(head, fused_experts)
    save_file(
        {name: each.clone() for name, each in tensors.items()},
        out_folder / "model.safetensors",
        {"format": "pt"},
    )
    config = json.loads((out_folder / "config.json").read_text())
    config["mtp_num_hidden_layers" if head.is_qwen else "num_nextn_predict_layers"] = 1
    (out_folder / "config.json").write_text(json.dumps(config))
    return head


def _route_as_a_layer_does(head):
    """Give the head the model's first router and the same input to it, so that its choices are as clear."""
    count, (router, _) = tiny_routing.DIMENSIONS, tiny_routing.routers(head.model)[0]
    layers = head.model.model.layers
    norm = next(layer.post_attention_layernorm for layer in layers if router in layer.modules())
    head.layer.mlp.gate.load_state_dict(router.state_dict())
    head.layer.post_attention_layernorm.weight[:count] = norm.weight[:count]
    for name, parameter in head.layer.named_parameters():
        if name.endswith(tiny_routing.WRITERS):
            (parameter.transpose(0, 1) if parameter.ndim == 3 else parameter)[:count] = 0
    head.eh_proj.weight[:count] = 0
    head.eh_proj.weight[:count, :count] = (STREAM_SIZE / (head.enorm.weight[:count] + head.is_qwen)).diag()


def _published_tensors(head, fused_experts):
    own = "mtp." if head.is_qwen else f"model.layers.{head.model.config.num_hidden_layers}."
    layer, state = own + "layers.0." * head.is_qwen, head.layer.state_dict()
    if "mlp.experts.down_proj" in state and not fused_experts:
        gates, ups = state.pop("mlp.experts.gate_up_proj").chunk(2, 1)
        for matrix, stack in {"gate": gates, "up": ups, "down": state.pop("mlp.experts.down_proj")}.items():
            state |= {f"mlp.experts.{number}.{matrix}_proj.weight": each for number, each in enumerate(stack)}
    tensors = {layer + name: tensor for name, tensor in state.items()}
    for part, (qwen, deepseek) in HEAD_NAMES.items():
        tensors[f"{own}{qwen if head.is_qwen else deepseek}.weight"] = getattr(head, part).weight
    if not head.is_qwen:
        tensors[f"{own}embed_tokens.weight"] = head.model.model.embed_tokens.weight
        tensors[f"{own}shared_head.head.weight"] = head.model.lm_head.weight
    return tensors


def write_mtp_gguf(head: MtpHead, path: Path, kind: str = "F32", *, edit=None) -> Path:
    """Write the head's model with the head as its last block, as `tiny_models.write_gguf` does."""
    import tiny_conversion

    model, last = head.model, head.model.config.num_hidden_layers
    state = {f"model.layers.{last}.{name}": tensor for name, tensor in head.layer.state_dict().items()}
    tensors = tiny_conversion.converted(state, model.config)
    for part in HEAD_NAMES:
        offset = head.is_qwen and part.endswith("norm")
        tensors[f"blk.{last}.nextn.{part}.weight"] = getattr(head, part).weight + offset
    if not head.is_qwen:
        tensors[f"blk.{last}.nextn.embed_tokens.weight"] = model.model.embed_tokens.weight
        tensors[f"blk.{last}.nextn.shared_head_head.weight"] = model.lm_head.weight

    def add_head(writer):
        del writer.kv_data[0][f"{writer.arch}.block_count"]
        writer.add_block_count(last + 1)
        writer.add_nextn_predict_layers(1)
        for name, tensor in tensors.items():
            _add_tensor(writer, name, tensor, kind)
        if edit:
            edit(writer)

    return tiny_models.write_gguf(model, path, kind, edit=add_head)
