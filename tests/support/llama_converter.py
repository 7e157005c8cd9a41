"""Runs llama.cpp's converter once for each line of JSON on standard input, and prints each exit status.

Importing the converter takes seconds and converting a tiny model does not, so one process serves every test.
Each conversion runs in a fork, because the converter keeps some of its options in its classes.
"""

import json
import multiprocessing
import os
import runpy
import sys
from pathlib import Path

sys.path.insert(0, sys.argv[1])

import convert_hf_to_gguf  # isort: skip (it puts its own copy of the gguf package on the path)
import torch._dynamo  # noqa: F401 (each fork would otherwise import it, which takes a second)
from conversion import TEXT_MODEL_MAP, load_all_models
from conversion.base import ModelBase, TextModel
from conversion.bert import NomicBertModel
from conversion.gemma import Gemma3Model, Gemma4UnifiedModel
from transformers import AutoConfig, AutoTokenizer, Qwen2Tokenizer  # noqa: F401 (these load lazily)


def subclasses(parent):
    return [each for child in parent.__subclasses__() for each in (child, *subclasses(child))]


def convert(arguments, tiny, log, script):
    output = os.open(log, os.O_WRONLY)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(output, stream.fileno())
    if tiny:
        # The converter knows published tokenizers by a hash. That of the tiny models splits as Qwen2's does.
        TextModel.get_vocab_base_pre = lambda self, tokenizer: "qwen2"
        for model in subclasses(TextModel):
            if "set_vocab" in vars(model) and "impl" not in vars(model).get("__annotations__", ()):
                model.set_vocab = TextModel._set_vocab_gpt2
        NomicBertModel._is_tokenizer_xlmroberta = lambda self: False
        # It would cut Gemma's embedding to the tokenizer's size, to which the vocabulary above is not cut.
        modify = Gemma3Model.modify_tensors
        Gemma3Model.modify_tensors = lambda self, data, name, layer: (
            TextModel.modify_tensors if "embed_tokens.weight" in name else modify
        )(self, data, name, layer)
    sys.argv[1:] = arguments
    if script:
        runpy.run_path(str(Path(convert_hf_to_gguf.__file__).with_name(script)), run_name="__main__")
    else:
        convert_hf_to_gguf.main()


load_all_models()
# The converter knows Gemma 4 12B only in its multimodal wrapper.
TEXT_MODEL_MAP["Gemma4UnifiedForCausalLM"] = "gemma"
ModelBase.register("Gemma4UnifiedForCausalLM")(Gemma4UnifiedModel)
for line in sys.stdin:
    conversion = multiprocessing.get_context("fork").Process(target=convert, args=json.loads(line))
    conversion.start()
    conversion.join()
    print(conversion.exitcode, flush=True)
