"""Text models with a head, for the families that transformers has only inside a multimodal wrapper."""

import functools

import torch
import transformers
from transformers.modeling_outputs import CausalLMOutputWithPast

# llama.cpp's converter knows a model by the name of its class.
WRAPPERS = {
    "muse_glimmer_text": "MuseGlimmerForConditionalGeneration",
    "qwen3_vl_text": "Qwen3VLForConditionalGeneration",
    "qwen3_vl_moe_text": "Qwen3VLMoeForConditionalGeneration",
}


class TextOnly(transformers.PreTrainedModel, transformers.GenerationMixin):
    """Other tests compare Sluice with the real wrappers too."""

    base_model_prefix = "model"

    def __init__(self, config):
        super().__init__(config)
        self.model = transformers.AutoModel.from_config(config, attn_implementation="eager")
        self.lm_head = torch.nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def forward(self, input_ids=None, logits_to_keep=0, **options):
        outputs = self.model(input_ids=input_ids, **options)
        logits = self.lm_head(outputs.last_hidden_state[:, -logits_to_keep:])
        if cap := getattr(self.config, "final_logit_softcapping", None):
            logits = cap * torch.tanh(logits * self.config.output_multiplier / cap)
        others = {name: value for name, value in outputs.items() if name != "last_hidden_state"}
        return CausalLMOutputWithPast(logits=logits, **others)

    def save_pretrained(self, folder, **options):
        """Stacks of experts are transposed, as Qwen published them."""
        state = {
            name: each.mT.contiguous() if each.ndim == 3 else each for name, each in self.state_dict().items()
        }
        super().save_pretrained(folder, state_dict=state, save_original_format=False, **options)


@functools.cache
def _named(name):
    return type(name, (TextOnly,), {})


def causal_model(config):
    if config.model_type not in WRAPPERS:
        return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    config._attn_implementation = "eager"
    return _named(WRAPPERS[config.model_type])(config)
