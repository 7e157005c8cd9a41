"""Conversations with images, and what transformers makes of them."""

import threading
from contextlib import contextmanager

import tiny_vision
import tokenizers
import torch
from engines import GREEDY, finished
from tiny_vision import drawing

WIDE, TALL, OTHER = drawing(90, 50), drawing(40, 70, seed=1), drawing(90, 50, seed=2)
SCORED = {**GREEDY, "logprobs": 0, "logit_bias": dict.fromkeys((11, 12, 13), 30)}
LOGPROB_MARGIN = 0.08


def asking(*parts, role="user"):
    """Return a conversation of one message. A part is a text, or anything else for an image."""
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part}
        for part in parts
    ]
    return [{"role": role, "content": content}]


def reference_tokens(kind, parts):
    images = [part for part in parts if not isinstance(part, str)]
    texts = iter(tiny_vision.reference_texts(kind, images) if images else ())
    content = "".join(part if isinstance(part, str) else next(texts) for part in parts)
    tokenizer = tokenizers.Tokenizer.from_file(str(tiny_vision.tiny_vlm(kind) / "tokenizer.json"))
    text = f"<|im_start|>user\n{content}<|im_end|>\n<|im_start|>assistant\n"
    return tokenizer.encode(text, add_special_tokens=False).ids


def reference_logits(kind, parts, answer=()):
    model, images = tiny_vision.reference_model(kind), [part for part in parts if not isinstance(part, str)]
    tokens = torch.tensor([reference_tokens(kind, parts) + list(answer)])
    inputs = tiny_vision.reference_inputs(kind, images) if images else {}
    if images and kind.startswith(("qwen", "gemma")):
        name = "token_type_ids" if kind == "gemma3" else "mm_token_type_ids"
        inputs[name] = (tokens == model.config.image_token_id).long()
    if kind == "gemma4_unified":  # Its `forward` alone would make every layer two-way, unlike its `generate`.
        shape = torch.zeros(1, tokens.shape[1], 1)
        inputs["attention_mask"] = model.create_masks_for_generate(
            model.config, shape, None, None, None, inputs["mm_token_type_ids"]
        )
    with torch.no_grad():
        return model(input_ids=tokens, use_cache=False, **inputs).logits[0]


def assert_scored_alike(kind, parts, generation):
    """The answer, which was made with SCORED, has the log-probabilities that transformers gives it."""
    answer = finished(generation).token_ids
    rows = reference_logits(kind, parts, answer)[-len(answer) - 1 : -1].log_softmax(1)
    found = torch.tensor([entry.logprob for entry in generation.logprobs])
    torch.testing.assert_close(found, rows[range(len(answer)), answer], atol=LOGPROB_MARGIN, rtol=0)


def watch_tower(engine):
    """Return a list that gains each image that the tower starts on."""
    vision, seen = engine._loaded.image_encoder.vision, []
    encode = vision.encode
    vision.encode = lambda picture, *others: (seen.append(picture.source), encode(picture, *others))[1]
    return seen


@contextmanager
def endless_tower(engine):
    """Inside the block, an encoding never ends. Yields the events of one's start and of its being dropped."""
    vision, started, dropped, released = (
        engine._loaded.image_encoder.vision,
        *(threading.Event() for _ in "123"),
    )
    encode = vision.encode

    def held(*arguments):
        started.set()
        try:
            while not released.wait(0.001):
                yield
        except GeneratorExit:
            dropped.set()
            raise
        return (yield from encode(*arguments))

    vision.encode = held
    try:
        yield started, dropped
    finally:
        released.set()
