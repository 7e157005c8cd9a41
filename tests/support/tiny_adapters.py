"""Seeded LoRA adapters for the tiny models, made and applied by peft."""

import copy
import json
import re
import tempfile
import warnings
from pathlib import Path

import llama_tools
import peft
import torch
from safetensors.torch import load_file, save_file

STRENGTH = 0.3  # the size of an update beside its matrix, which moves logits by whole units
LINEAR = re.compile(r"(?!.*(expert|router|mlp\.gate$|kv_b_proj|lm_head))")  # the layers that Sluice adapts


def build(model, folder, seed=0, **settings):
    """Save an adapter in `folder`, and return a copy of the model that peft has applied it to."""
    if "target_modules" not in settings:
        linear = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
        settings["target_modules"] = list(filter(LINEAR.match, linear))
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 12, "task_type": "CAUSAL_LM", **settings})
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        tuned = peft.get_peft_model(copy.deepcopy(model), config).eval().requires_grad_(False)
        for layer in tuned.modules():
            if isinstance(layer, peft.tuners.lora.Linear):
                size = STRENGTH * layer.base_layer.weight.norm()
                layer.lora_B["default"].weight.normal_()
                layer.lora_B["default"].weight *= size / layer.get_delta_weight("default").norm()
        tuned.save_pretrained(folder, save_embedding_layers=False)
    return tuned


def converted(folder, base, path):
    """Run llama.cpp's converter. It takes only the base's config, in which Qwen3.5 must state an MTP head."""
    stated = json.loads((base / "config.json").read_text()) | {"mtp_num_hidden_layers": 1}
    with tempfile.TemporaryDirectory() as place:
        Path(place, "config.json").write_text(json.dumps(stated))
        return llama_tools.convert(folder, path, "--base", place, script="convert_lora_to_gguf.py")


def edit(folder, tensors=None, **settings):
    """Change an adapter's settings, and its tensors by a function."""
    config, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    if tensors:
        save_file({name: each.clone() for name, each in tensors(load_file(weights)).items()}, weights)
    return folder
