"""Tiny seeded embedding models and rerankers, laid out as the published ones are."""

import json

import tiny_models
import tokenizers
import torch
import transformers
from safetensors.torch import save_file

from sluice.models import ENCODERS, FAMILIES

END, FIRST, LAST = range(tiny_models.MERGED_TOKENS, tiny_models.MERGED_TOKENS + 3)
NOMICS_OWN = {
    "n_positions": 8192, "activation_function": "swiglu", "causal": False, "prenorm": False,
    "qkv_proj_bias": False, "mlp_fc1_bias": False, "mlp_fc2_bias": False, "rotary_emb_fraction": 1.0,
    "rotary_emb_interleaved": False, "rotary_emb_scale_base": None, "rotary_emb_base": 1000,
    "layer_norm_epsilon": 1e-12,
}  # fmt: skip
# Each has its family, the class that builds it, and the flag of its pooling.
VARIANTS = {
    "bert": ("bert", "AutoModel", "cls_token"),
    "xlm-roberta": ("xlm-roberta", "AutoModel", "mean_tokens"),
    "nomic": ("nomic_bert", "AutoModel", "mean_tokens"),
    "gemma": ("gemma3_text", "AutoModel", "mean_tokens"),
    "qwen": ("qwen3", "AutoModel", "lasttoken"),
    "bert-reranker": ("bert", "AutoModelForSequenceClassification", None),
    "xlm-roberta-reranker": ("xlm-roberta", "AutoModelForSequenceClassification", None),
    "Qwen3-Reranker": ("qwen3", "AutoModelForCausalLM", None),
}


class Tiny:
    """A model's folder, with transformers' account of what it computes."""

    def __init__(self, variant, folder):
        kind, builder, self.pooling = VARIANTS[variant]
        settings = {**(ENCODERS.get(kind) or FAMILIES[kind]).tiny, "vocab_size": tiny_models.VOCABULARY}
        if kind == "qwen3":
            settings |= {"max_position_embeddings": 400, "tie_word_embeddings": False}
        config = transformers.AutoConfig.for_model(kind, num_labels=1, **settings)
        if kind == "xlm-roberta":
            config.pad_token_id = 1
        self.folder, self.dense = folder, []
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(list(VARIANTS).index(variant))
            self.model = getattr(transformers, builder).from_config(config).eval().requires_grad_(False)
            for name, parameter in self.model.named_parameters():
                noise = torch.randn(parameter.shape)
                is_scale = "norm" in name.lower() and name.endswith("weight") and kind != "gemma3_text"
                parameter.copy_(noise * noise.shape[-1] ** -0.5 if noise.ndim > 1 else is_scale + noise / 4)
            if kind == "gemma3_text":
                self.dense = [torch.randn(160, 96) / 10, torch.randn(96, 160) / 10]
        transformers.utils.logging.disable_progress_bar()
        self.model.save_pretrained(folder)
        if kind == "nomic_bert":
            restate(folder / "config.json", **NOMICS_OWN)
        if variant == "qwen":  # The published config names this class, although the file has no head.
            restate(folder / "config.json", architectures=["Qwen3ForCausalLM"])
        self._save_tokenizer(kind)
        if self.pooling:
            self._save_modules()

    def vector(self, tokens):
        states = self.model(torch.tensor([tokens])).last_hidden_state[0]
        x = {"cls_token": states[0], "mean_tokens": states.mean(0), "lasttoken": states[-1]}[self.pooling]
        for matrix in self.dense:
            x = matrix @ x
        return (x / x.norm()).numpy()

    def _save_tokenizer(self, kind):
        tiny_models._save_tokenizer(self.folder)
        stated = json.loads((self.folder / "tokenizer.json").read_text())
        # The reranker needs these two words as tokens. They replace the last that training merged.
        vocabulary, merges = stated["model"]["vocab"], stated["model"]["merges"]
        wanted = [pair for pair in (["n", "o"], ["y", "e"], ["ye", "s"]) if "".join(pair) not in vocabulary]
        for pair, old in zip(wanted, merges[-len(wanted) :], strict=True):
            vocabulary["".join(pair)] = vocabulary.pop("".join(old))
        stated["model"]["merges"] = wanted + merges[: -len(wanted)]
        self.tokenizer = tokenizers.Tokenizer.from_str(json.dumps(stated))
        first, last, end = "<|im_start|>", "<|im_end|>", "<|endoftext|>"
        second = f"$B:1 {last}:1" if kind == "bert" else f"{last} $B {last}"
        self.tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            f"$A {end}" if kind == "qwen3" else f"{first} $A {last}",
            f"{first} $A {last} {second}",
            [(end, END), (first, FIRST), (last, LAST)],
        )
        self.tokenizer.save(str(self.folder / "tokenizer.json"))
        restate(self.folder / "tokenizer_config.json", bos_token=first)

    def _save_modules(self):
        modules = [("Transformer", ""), ("Pooling", "1_Pooling")]
        restate(self.folder / "1_Pooling/config.json", **{f"pooling_mode_{self.pooling}": True})
        for number, matrix in enumerate(self.dense, 2):
            modules.append(("Dense", name := f"{number}_Dense"))
            sizes = dict(zip(("out_features", "in_features"), matrix.shape, strict=True))
            identity = "torch.nn.modules.linear.Identity"
            restate(self.folder / name / "config.json", **sizes, bias=False, activation_function=identity)
            save_file({"linear.weight": matrix}, self.folder / name / "model.safetensors")
        modules.append(("Normalize", "9_Normalize"))
        listed = [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in modules]
        (self.folder / "modules.json").write_text(json.dumps(listed))


def restate(path, **changes):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))
