"""`echo` with `logprobs`, as evaluation harnesses ask for it."""

from itertools import accumulate

import engines
import pytest
import servers
import torch
from engines import random_tokens
from parity import logits_of
from tiny_models import EOS_ID

pytestmark = servers.ALLOW_TEXT_COMPLETIONS

MEMBERS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


@pytest.fixture(scope="module")
def server(tiny_model):
    with engines.load(tiny_model("llama3"), "cpu") as engine, servers.scripted(engine=engine) as server:
        yield server
        server.wait_until_idle()


def echo(server, prompt, **fields):
    fields = {"model": "any", "echo": True, "logprobs": 1, "temperature": 0} | fields
    return server.openai.completions.create(prompt=prompt, **fields)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_a_batch_of_prompts_is_scored_whole_and_streamed(server, oracle, max_tokens):
    prompts = [random_tokens(300), random_tokens(1), random_tokens(140)]
    answer = echo(server, prompts, max_tokens=max_tokens, n=2)
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (441, 6 * max_tokens)
    chunks = [chunk.choices[0] for chunk in echo(server, prompts, max_tokens=max_tokens, n=2, stream=True)]
    for index, choice in enumerate(answer.choices):
        prompt, whole = prompts[index // 2], choice.logprobs.model_dump()
        own = [chunk for chunk in chunks if chunk.index == index]
        streamed = {
            name: [each for chunk in own for each in getattr(chunk.logprobs, name)] for name in MEMBERS
        }
        assert "".join(chunk.text for chunk in own) == choice.text and choice.finish_reason == "length"
        assert (streamed["tokens"], streamed["text_offset"]) == (whole["tokens"], whole["text_offset"])
        rows = logits_of(oracle, prompt).log_softmax(-1)
        expected = [*rows[range(len(prompt) - 1), prompt[1:]].tolist(), *[rows[-1].max().item()] * max_tokens]
        for scores in (whole, streamed):
            assert (scores["token_logprobs"][0], scores["top_logprobs"][0]) == (None, None)
            assert scores["token_logprobs"][1:] == pytest.approx(expected, abs=0.08)
            best = torch.tensor([max(top.values()) for top in scores["top_logprobs"][1:]])
            torch.testing.assert_close(best, rows.amax(-1)[: len(expected)], atol=0.08, rtol=0)


def test_offsets_point_into_the_text(server):
    (choice,) = echo(
        server, "The gate<|im_start|> is open", max_tokens=9, extra_body={"regex": " wide"}
    ).choices
    tokens = choice.logprobs.tokens
    assert "".join(tokens[:-1]) == choice.text == "The gate<|im_start|> is open wide"
    assert choice.logprobs.text_offset == list(accumulate(map(len, tokens[:-1]), initial=0))
    (choice,) = echo(server, "ǆ gate", max_tokens=0).choices
    assert choice.logprobs.tokens[:2] == ["bytes:\\xc7", "bytes:\\x86"]
    assert choice.logprobs.text_offset[:3] == [0, 0, 1]


def test_the_last_entry_is_the_answers_even_if_that_stops_at_once(server):
    (choice,) = echo(server, [5, 6, 7], max_tokens=1, logit_bias={EOS_ID: 99}).choices
    assert (choice.finish_reason, choice.logprobs.tokens[3:]) == ("stop", ["<|im_end|>"])


def test_an_echo_needs_no_answer(server):
    (choice,) = echo(server, "The gate", max_tokens=0, logprobs=None).choices
    assert (choice.text, choice.logprobs) == ("The gate", None)
