"""Images through every protocol: what a scripted engine gets, and the official clients with a real one."""

import base64
import json

import ollama
import openai
import pytest
import servers
from PIL import Image
from servers import refusal
from tiny_vision import drawing, encoded, tiny_vlm

import sluice
from sluice.server.http.bodies import MAX_TEXT_BYTES
from sluice.text.template.images import MAX_IMAGES

CHAT, RESPONSES, MESSAGES, OLLAMA = "/v1/chat/completions", "/v1/responses", "/v1/messages", "/api/chat"
HI, SEEN = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Seen."}
FIRST, SECOND = drawing(48, 40), drawing(48, 40, seed=1)
CONTEXT, TOKENS, QUESTION = 1024, 6, "What is this?"


def b64(file):
    return base64.b64encode(file).decode()


def image(path, source):
    """Returns the protocol's part for a file's bytes, or for an address."""
    is_file = isinstance(source, bytes)
    url = f"data:image/png;base64,{b64(source)}" if is_file else source
    data = {"type": "base64", "media_type": "image/png", "data": b64(source)} if is_file else None
    return {
        CHAT: {"type": "image_url", "image_url": {"url": url, "detail": "low"}},
        RESPONSES: {"type": "input_image", "image_url": url, "detail": "auto"},
        MESSAGES: {"type": "image", "source": data or {"type": "url", "url": url}},
    }[path]


def message(path, *pieces, role="user"):
    """A string is text, and a tuple holds the source of an image."""
    if path == OLLAMA:
        sources = [each[0] for each in pieces if isinstance(each, tuple)]
        images = [b64(each) if isinstance(each, bytes) else each for each in sources]
        return {
            "role": role,
            "images": images,
            "content": "".join(each for each in pieces if isinstance(each, str)),
        }
    text = "input_text" if path == RESPONSES else "text"
    parts = [
        {"type": text, "text": each} if isinstance(each, str) else image(path, each[0]) for each in pieces
    ]
    return {"role": role, "content": parts}


def result(path, *pieces):
    tool = message(path, *pieces, role="tool")
    if path == RESPONSES:
        return {"type": "function_call_output", "call_id": "a", "output": tool["content"]}
    if path == MESSAGES:
        return HI | {"content": [{"type": "tool_result", "tool_use_id": "a", "content": tool["content"]}]}
    return tool | {"tool_call_id": "a"}


def post(server, path, history, **fields):
    key = "input" if path == RESPONSES else "messages"
    fields = {key: history, "max_tokens": 1, "stream": False, "truncate": False, **fields}
    return server.http.post(path, json=fields)


def given(server, response):
    """Returns the parts of each message that the engine received."""
    assert response.status_code == 200, response.text
    contents = [each["content"] for each in server.engine.started[-1].prompt]
    return [each if isinstance(each, str) else [part[part["type"]] for part in each] for each in contents]


@pytest.fixture(scope="module")
def scripted():
    with servers.scripted() as server:
        server.engine.sees_images, server.engine.check_image = True, lambda file: None
        yield server


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES, OLLAMA])
def test_the_images_of_users_and_tools_reach_the_engine(scripted, path):
    history = [message(path, (FIRST,), (SECOND,), "Compare"), SEEN, result(path, (SECOND,), "A file")]
    assert given(scripted, post(scripted, path, history)) == [
        [FIRST, SECOND, "Compare"],
        "Seen.",
        [SECOND, "A file"],
    ]


@pytest.mark.parametrize(("path", "gap"), [(CHAT, "\n"), (RESPONSES, "\n\n"), (MESSAGES, "\n\n")])
def test_text_stays_where_it_is_among_images(scripted, path, gap):
    asked = message(path, "One", "Two ", (FIRST,), "\nThree", (SECOND,))
    assert given(scripted, post(scripted, path, [asked])) == [[f"One{gap}Two ", FIRST, "\nThree", SECOND]]


def test_images_inside_other_blocks_are_found(scripted):
    document = {
        "type": "document",
        "title": "Map",
        "source": {"type": "content", "content": [image(MESSAGES, FIRST)]},
    }
    failed = {"type": "tool_result", "tool_use_id": "a", "is_error": True, "content": [document]}
    assert given(scripted, post(scripted, MESSAGES, [HI | {"content": [failed]}])) == [["Error: Map", FIRST]]

    url = image(RESPONSES, FIRST)["image_url"]
    items = [
        HI | {"content": [{"type": "input_file", "filename": "map.png", "file_data": url}]},
        {
            "type": "computer_call_output",
            "call_id": "a",
            "output": {"type": "computer_screenshot", "image_url": url},
        },
        {"type": "image_generation_call", "id": "b", "result": b64(SECOND)},
    ]
    assert given(scripted, post(scripted, RESPONSES, items)) == [[FIRST], [FIRST], "", [SECOND]]


def test_a_note_does_not_tell_a_model_that_it_is_blind(scripted):
    recording = HI | {"content": [{"type": "input_audio"}]}
    history = [message(CHAT, (FIRST,), role="system"), recording, SEEN, HI]
    (system,), (user,), *_ = given(scripted, post(scripted, CHAT, history))
    assert "only the images of the user" in system and "only text and images" in user
    assert "is a recording" in refusal(post(scripted, CHAT, [recording])).message


def test_base64_is_read_however_a_client_writes_it(scripted):
    photo = bytes(range(256)) * (MAX_TEXT_BYTES // 256) + b"1"
    sources = [base64.encodebytes(photo).decode(), f"DATA:;BASE64,{b64(b'1').rstrip('=')}"]
    body = json.dumps({"messages": [HI | {"images": sources}], "stream": False, "truncate": False})
    response = scripted.http.post(OLLAMA, content=body.replace("/", "\\/").replace("+", "\\u002B"))
    assert given(scripted, response) == [[photo, b"1", "Hi"]]


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES, OLLAMA])
def test_no_address_or_path_is_opened(scripted, path, tmp_path):
    (file := tmp_path / "photo.png").write_bytes(FIRST)
    for source in f"{scripted.url}/health", file.as_uri(), str(file), "":
        response = post(scripted, path, [message(path, (FIRST,)), SEEN, message(path, (source,))])
        assert (
            response.status_code == 400
            and "image 2 is not base64, and this server opens no URL" in response.text
        )
        assert "left out" in given(scripted, post(scripted, path, [HI, SEEN, result(path, (source,))]))[2][0]
    assert scripted.metric("sluice_http_requests_total", route="/health") == 0


def test_ollamas_generate_has_no_place_for_an_image_in_a_raw_prompt_or_a_context(scripted):
    body = {"images": [b64(FIRST)], "stream": False, "truncate": False}
    first = scripted.http.post("/api/generate", json=body)
    assert given(scripted, first) == [[FIRST]]
    more = body | {"images": [], "prompt": "More", "context": first.json()["context"]}
    assert "shown only once" in given(scripted, scripted.http.post("/api/generate", json=more))[0]
    assert "raw prompt" in scripted.http.post("/api/generate", json=body | {"raw": True}).json()["error"]


@pytest.fixture(scope="module")
def server():
    with (
        servers.serve(tiny_vlm("gemma3"), "-c", CONTEXT, "--temp", 0, "--no-reasoning", "-v") as server,
        ollama.Client(server.url, trust_env=False) as server.ollama,
    ):
        yield server


@pytest.fixture(scope="module")
def expected():
    """The engine's own answer about each image, and the length of its prompt."""
    with sluice.Engine(tiny_vlm("gemma3"), device="cpu", context=CONTEXT, threads=1) as engine:
        options = {"temperature": 0, "max_tokens": TOKENS, "reasoning": False}
        answers = {file: engine.stream(QUESTION, images=[file], **options) for file in (FIRST, SECOND)}
        for answer in answers.values():
            answer.wait()
        assert answers[FIRST].reply.content != answers[SECOND].reply.content
        return {file: (answer.reply.content, answer.prompt_tokens) for file, answer in answers.items()}


@pytest.mark.parametrize("file", [FIRST, SECOND], ids=["first", "second"])
def test_every_client_gets_the_engines_answer_and_count(server, expected, file):
    text, count = expected[file]
    asked = {path: [message(path, (file,), QUESTION)] for path in (CHAT, RESPONSES, MESSAGES)}

    reply = server.openai.chat.completions.create(model="m", messages=asked[CHAT], max_tokens=TOKENS)
    assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == (text, count)
    assert server.http.post("/tokenize", json={"messages": asked[CHAT]}).json()["count"] == count

    reply = server.openai.responses.create(model="m", input=asked[RESPONSES], max_output_tokens=TOKENS)
    assert reply.output_text == text and reply.usage.input_tokens_details.cached_tokens > count / 2
    assert server.openai.responses.input_tokens.count(model="m", input=asked[RESPONSES]).input_tokens == count

    with server.anthropic.messages.stream(model="m", messages=asked[MESSAGES], max_tokens=TOKENS) as stream:
        assert stream.get_final_text() == text
    assert server.anthropic.messages.count_tokens(model="m", messages=asked[MESSAGES]).input_tokens == count

    options = {"num_predict": TOKENS}
    reply = server.ollama.chat(
        "m", [{"role": "user", "content": QUESTION, "images": [file]}], options=options
    )
    assert (reply.message.content, reply.prompt_eval_count) == (text, count)
    assert server.ollama.generate("m", QUESTION, images=[file], options=options).response == text


def test_a_tools_image_is_read(server):
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]}

    def answer(file):
        history = [HI, call, result(MESSAGES, (file,))]
        tools = [{"name": "look", "input_schema": {"type": "object"}}]
        return server.anthropic.messages.create(model="m", messages=history, tools=tools, max_tokens=TOKENS)

    first, second = answer(FIRST), answer(SECOND)
    assert first.content != second.content and answer(FIRST).content == first.content
    assert answer(FIRST[:-200]).content == answer(b"<svg/>").content  # Both become the same note.


def test_the_lists_say_that_the_model_sees(server):
    assert "vision" in server.ollama.show("m").capabilities
    assert "vision" in server.http.get("/api/tags").json()["models"][0]["capabilities"]
    assert server.openai.models.list().data[0].vision


def test_ollama_drops_the_oldest_turns_when_there_are_too_many_images(server):
    turn = [{"role": "user", "content": "Hi", "images": [drawing(8, 8)] * 8}, SEEN]
    reply = server.ollama.chat("m", [*turn * (MAX_IMAGES // 8 + 1), HI], options={"num_predict": 1})
    assert 100 < reply.prompt_eval_count < CONTEXT


def test_a_bad_image_is_a_400_and_stays_out_of_the_log(server):
    huge = encoded(Image.new("1", (20_000, 20_000)))
    faults = {"not of a kind": [b"My secret notes"], "damaged": [FIRST[:-200]], "pixels": [huge]}
    for fault, files in (faults | {f"over {MAX_IMAGES} images": [FIRST] * (MAX_IMAGES + 1)}).items():
        with pytest.raises(openai.BadRequestError, match=fault):
            asked = message(CHAT, *((file,) for file in files))
            server.openai.chat.completions.create(model="m", messages=[asked], stream=True)
    assert post(server, OLLAMA, [HI | {"images": b64(FIRST)}]).status_code == 400
    servers.wait_until(lambda: "/api/chat 400" in server.log())
    for text in "secret", b64(b"My secret"), b64(FIRST)[:12], "IHDR":
        assert text not in server.log()
