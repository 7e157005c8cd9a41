"""Conversations that outgrow a tiny model's context, through Ollama's official client."""

import engines
import ollama
import pytest
import servers
import tiny_models

from sluice.engine.intake import Intake

CONTEXT = 512
SYSTEM = {"role": "system", "content": "Be brief."}
ONE_TOKEN = {"num_predict": 1}


@pytest.fixture(scope="module")
def shared_server(tiny_model):
    with (
        engines.load(tiny_model("llama3"), "cpu", context=CONTEXT) as engine,
        servers.scripted(engine=engine) as server,
        ollama.Client(server.url, trust_env=False) as server.ollama,
    ):
        yield server


@pytest.fixture
def read(shared_server, monkeypatch):
    """Asks for an answer, and returns the prompt that the model read and the reply."""
    prompts, start = [], Intake.start

    def noted(self, prepared, options):
        prompts.append(prepared[0].encoded().chat.text)
        return start(self, prepared, options)

    def read(messages, **options):
        reply = shared_server.ollama.chat("any", messages, options=ONE_TOKEN | options)
        return prompts[-1], reply

    monkeypatch.setattr(Intake, "start", noted)
    return read


def chat(turns):
    pairs = [(("user", f"Q{turn}."), ("assistant", f"A{turn}.")) for turn in range(turns)]
    return [SYSTEM, *[{"role": role, "content": text} for pair in pairs for role, text in pair][:-1]]


def test_the_oldest_turns_go_and_the_rest_stay_the_same_for_some_turns(shared_server, read):
    firsts = []
    for turns in range(1, 60):
        prompt, reply = read(chat(turns))
        first = next(turn for turn in range(turns) if f"Q{turn}." in prompt)
        kept = [SYSTEM, *chat(turns)[1 + 2 * first :]]
        assert shared_server.engine.encode(prompt) == shared_server.engine.encode_chat(kept)
        assert (first == 0) == (len(shared_server.engine.encode_chat(chat(turns))) < CONTEXT)
        assert first == 0 or CONTEXT * 0.7 < reply.prompt_eval_count < CONTEXT
        firsts.append(first)
    assert firsts == sorted(firsts) and 2 < len(set(firsts)) < sum(map(bool, firsts)) / 2


def test_room_is_left_for_the_answer(read):
    _, reply = read(chat(60), num_predict=-1, ignore_eos=True)
    assert reply.eval_count >= CONTEXT // 8 and reply.prompt_eval_count + reply.eval_count == CONTEXT


def test_an_agents_oldest_calls_go_and_its_task_stays(read):
    messages = [SYSTEM, {"role": "user", "content": "The task."}]
    for step in range(30):
        call = {"function": {"name": "look", "arguments": {"at": f"C{step}."}}}
        messages += [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": f"R{step}."}]
    prompt, _ = read(messages)
    assert all(text in prompt for text in ("Be brief.", "The task.", "R29.")) and "R0." not in prompt
    assert all((f"C{step}." in prompt) == (f"R{step}." in prompt) for step in range(30))


def test_what_must_not_be_shortened_is_refused(shared_server, read):
    long_question = [*chat(3), {"role": "user", "content": "word " * CONTEXT}]
    for messages, options in (long_question, {}), (chat(60), {"num_ctx": CONTEXT + 1}):
        with pytest.raises(ollama.ResponseError, match="raise --context"):
            read(messages, **options)
    response = shared_server.http.post("/api/chat", json={"messages": chat(60), "truncate": False})
    assert response.status_code == 400 and "raise --context" in response.json()["error"]
    assert "Q0." in read(chat(3), num_ctx=tiny_models.CONTEXT)[0]


def test_a_num_ctx_beyond_the_models_own_limit_means_that_limit(tiny_model):
    with (
        engines.load(tiny_model("llama3"), "cpu", context=tiny_models.CONTEXT) as engine,
        servers.scripted(engine=engine) as server,
        ollama.Client(server.url, trust_env=False) as client,
    ):
        reply = client.chat("any", chat(200), options=ONE_TOKEN | {"num_ctx": 1 << 17})
        assert reply.prompt_eval_count < tiny_models.CONTEXT < len(engine.encode_chat(chat(200)))
