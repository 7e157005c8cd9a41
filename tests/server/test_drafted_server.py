"""Through the official client, a server with a draft answers as one without does."""

import json
from contextlib import ExitStack

import jsonschema
import pytest
import servers
from engines import DEVICES

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 8}, "open": {"type": "boolean"}},
    "required": ["name", "open"],
    "additionalProperties": False,
}
LOGPROB_TOLERANCE = 0.02


@pytest.fixture(scope="module", params=DEVICES)
def pair(request, tiny_model):
    """The model drafts for itself, so most steps give several tokens."""
    model = tiny_model("llama3")
    flags = "--draft", model, "--draft", "lookup", "--tree-budget", 12
    with ExitStack() as cleanup:
        yield [
            cleanup.enter_context(servers.serve(model, *more, device=request.param))
            for more in (("--draft", "none"), flags)
        ]


def ask(server, **fields):
    fields = {"max_tokens": 40, "temperature": 0} | fields
    return server.openai.chat.completions.create(
        model="any", messages=[{"role": "user", "content": "Hi"}], **fields
    )


def streamed(server, **fields):
    *chunks, last = ask(server, stream=True, stream_options={"include_usage": True}, **fields)
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    return text, chunks[-1].choices[0].finish_reason, last.usage.completion_tokens


def counters(server):
    server.wait_until_idle()
    return [server.metric(f"sluice_decode_{name}_total") for name in ("tokens", "steps")]


def test_a_stream_is_the_same_in_fewer_steps(pair):
    before = list(map(counters, pair))
    plain, drafted = map(streamed, pair)
    assert drafted == plain and plain[1:] == ("length", 40)
    (plain_tokens, plain_steps), (tokens, steps) = (
        [now - then for now, then in zip(counters(server), earlier, strict=True)]
        for server, earlier in zip(pair, before, strict=True)
    )
    assert plain_tokens == plain_steps == tokens == 39 and 0 < steps < 30


def test_a_stop_string_ends_the_answer_within_a_step(pair):
    text = streamed(pair[0])[0]
    stops = [text[at : at + 2] for at in range(8, len(text) - 2) if text[at : at + 2].isascii()][:6]
    assert stops
    for stop in stops:
        plain, drafted = (streamed(server, stop=stop) for server in pair)
        assert drafted == plain and plain[:2] == (text.partition(stop)[0], "stop")


def test_a_schema_holds(pair):
    before = counters(pair[0])
    form = {"type": "json_schema", "json_schema": {"name": "gate", "schema": SCHEMA}}
    plain, drafted = (streamed(server, response_format=form, max_tokens=300) for server in pair)
    assert drafted == plain
    assert counters(pair[0]) == [count + plain[2] for count in before]  # -1 first token, +1 stop token
    jsonschema.validate(json.loads(drafted[0]), SCHEMA)
    for choice in ask(pair[1], response_format=form, max_tokens=300, temperature=1, n=3, seed=1).choices:
        jsonschema.validate(json.loads(choice.message.content), SCHEMA)


def test_each_token_has_its_own_logprobs(pair):
    plain, drafted = (
        ask(server, logprobs=True, top_logprobs=2).choices[0].logprobs.content for server in pair
    )
    assert len(plain) == 40
    for expected, entry in zip(plain, drafted, strict=True):
        assert entry.bytes == expected.bytes
        scores, wanted = ([one.logprob for one in (it, *it.top_logprobs)] for it in (entry, expected))
        assert scores == pytest.approx(wanted, abs=LOGPROB_TOLERANCE)
