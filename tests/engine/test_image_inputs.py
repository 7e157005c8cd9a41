"""How images get into a prompt: their forms, published templates, refusals, and a trained model."""

import base64
from urllib.parse import quote

import engines
import hub_models
import pytest
import templates
import tiny_vision
import torch
import transformers
from engines import finished
from image_chats import OTHER, TALL, WIDE, asking
from PIL import Image, ImageDraw
from tiny_vision import SPECS, tiny_vlm
from transformers.utils.chat_template_utils import render_jinja_template

from sluice import ContextError, InputError
from sluice.text.template.images import MAX_IMAGES

DATA_URL = f"data:image/png;base64,{base64.b64encode(WIDE).decode()}"
PUBLISHED = {
    "smolvlm": "smolvlm",
    "qwen3.5": "qwen3_5",
    "qwen3.8": "qwen3_5",
    "gemma-3": "gemma3",
    "gemma-4-31b": "gemma4",
    "mistral-small-3.2": "mistral3",
    "ministral-3-reasoning": "mistral3",
}


@pytest.fixture(scope="module")
def engine():
    with engines.load(tiny_vlm("qwen3_vl"), "cpu", context=256) as engine:
        yield engine


def part(**fields):
    return [
        {"role": "user", "content": [{"type": next(iter(fields)), **fields}, {"type": "text", "text": "Hi"}]}
    ]


def test_every_form_of_an_image_gives_the_same_logits(engine, tmp_path):
    (path := tmp_path / "wide.png").write_bytes(WIDE)
    sources = bytearray(WIDE), path, Image.open(path), DATA_URL, DATA_URL.rstrip("="), f"DATA:,{quote(WIDE)}"
    chats = [
        *(part(image=each) for each in sources),
        part(image_url={"url": DATA_URL}),
        part(image_url=DATA_URL),
    ]
    expected = engine.chat_logits(asking(WIDE, "Hi"))
    assert all(torch.equal(engine.chat_logits(chat), expected) for chat in chats)
    assert not torch.allclose(engine.chat_logits(asking(OTHER, "Hi"))[-1], expected[-1], atol=0.05)


def test_generate_puts_its_images_first_in_a_chat_turn(engine):
    options = {"max_tokens": 8, **engines.GREEDY}
    answer = finished(engine.stream("Hi", images=[WIDE, TALL], **options))
    assert answer.prompt_tokens == len(engine.encode_chat(asking(WIDE, TALL, "Hi")))
    assert answer.text == engine.chat(asking(WIDE, TALL, "Hi"), **options)


def test_a_string_opens_nothing(engine, tmp_path):
    (path := tmp_path / "wide.png").write_bytes(WIDE)
    for source in (
        str(path),
        path.as_uri(),
        "https://example.invalid/a.png",
        base64.b64encode(WIDE).decode(),
    ):
        with pytest.raises(InputError, match="is not an image, and Sluice fetches no URL"):
            engine.encode_chat(part(image=source))


def test_bad_images_are_refused(engine, tmp_path):
    for messages, reason in [
        (asking(tmp_path / "absent.png"), "cannot read .*absent.png"),
        (asking(WIDE, b"no image"), "^image 2: "),
        (part(image="data:image/png;base64,abcde"), "not valid base64"),
        (part(image=None), "None is not an image"),
        ([{"role": "user", "content": [{"type": "image"}]}], "holds no image"),
        ([{"role": "user", "content": "Hi", "images": [WIDE]}], "as a part of its content"),
        (asking(WIDE, role="system"), "only a user's message or a tool's result"),
        (asking(*[b"never decoded"] * (MAX_IMAGES + 1)), f"over {MAX_IMAGES} images"),
    ]:
        with pytest.raises(InputError, match=reason):
            engine.stream_chat(messages)
    with pytest.raises(InputError, match="not a list of images"):
        engine.generate("Hi", images=WIDE)
    with pytest.raises(ContextError):
        engine.stream_chat(asking(*[WIDE] * 8))


def test_a_text_model_refuses_images(load, engine):
    blind = load("cpu")
    assert (engine.sees_images, engine.image_refusal, blind.sees_images) == (True, None, False)
    with pytest.raises(InputError, match="reads only text") as refusal:
        blind.chat(asking(WIDE, "Hi"))
    assert str(refusal.value) == blind.image_refusal


def test_text_that_spells_an_image_stays_text(engine):
    marker, pad = SPECS["qwen3_vl"].marker, tiny_vision.reference_model("qwen3_vl").config.image_token_id
    plain, spelled = (engine.encode_chat(asking(text, WIDE, text)) for text in ("Hi", marker + "<|image_"))
    assert plain.count(pad) == spelled.count(pad)
    assert pad not in engine.encode_chat(asking(marker))
    assert engine.decode(spelled).count(marker) == 2


def with_template(kind, source, tmp_path):
    (path := tmp_path / "template.jinja").write_text(source)
    return engines.load(tiny_vlm(kind), "cpu", context=256, chat_template=str(path))


def shown(engine, kind, messages, images, **options):
    """Return the prompt's text, with each image, in the order of `images`, as the family's marker."""
    text = engine._loaded.tokenizer.decode(engine.encode_chat(messages, **options))
    for expanded in tiny_vision.reference_texts(kind, images):
        assert expanded in text
        text = text.replace(expanded, SPECS[kind].marker, 1)
    runs = engine._loaded.template.prepare(messages, options).tokenize().image_runs
    assert [run.picture.source for run in runs if not run.first] == images
    return text


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_templates_place_images_as_in_transformers(name, tmp_path):
    kind, folders = PUBLISHED[name], (templates.ROOT, templates.ROOT.parent)
    paths = [path for folder in folders for path in folder.glob(f"shared/templates/{name}.jinja")]
    if not paths:
        pytest.skip("there is no shared/templates folder")
    source, answer = paths[0].read_text(encoding="utf-8"), asking("A gate.", role="assistant")
    messages = [*asking("What is this?", WIDE), *answer]
    messages += asking(TALL, "or", OTHER, "?")
    with with_template(kind, source, tmp_path) as engine:
        roles = engine._loaded.template._plain._variables
        (expected,), _ = render_jinja_template([messages], chat_template=source, **roles)
        found = shown(engine, kind, messages, [WIDE, TALL, OTHER])
        assert found == engine.decode(engine.encode(expected, special=False))

        result = {**asking("The screen:", TALL, role="tool")[0], "tool_call_id": "c0"}
        looked = [*asking(WIDE, "Look."), templates.calling(("look", {})), result]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("sluice.text.template.template.Template.warn", lambda *_: None)
            found = shown(engine, kind, looked, [WIDE, TALL], tools=[templates.tool("look")])
        assert "The screen:" in found
        assert "'type'" not in found


def test_a_template_of_plain_text_gets_each_image_where_it_stands(tmp_path):
    source = "{% for turn in messages[-1:] %}[{{ turn.content | trim }}]{% endfor %}"
    with with_template("gemma3", source, tmp_path) as engine:
        assert shown(engine, "gemma3", asking(WIDE, "a", "b"), [WIDE]) == "[<start_of_image>a\nb]"
        with pytest.raises(InputError, match="drops a message that has an image"):
            engine.encode_chat([*asking(WIDE), ("assistant", "Yes"), ("user", "And?")])


def shape_on_white(shape, colour):
    image = Image.new("RGB", (400, 300), "white")
    getattr(ImageDraw.Draw(image), shape)((110, 60, 290, 240), fill=colour)
    return image


def test_smolvlm_matches_transformers_and_names_what_is_drawn(tmp_path):
    """Each image is one tile here, since the tower takes seconds for each of the usual thirteen."""
    folder = tmp_path
    for file in hub_models.fetch_or_skip("HuggingFaceTB/SmolVLM-256M-Instruct").iterdir():
        if file.name == "preprocessor_config.json":
            (folder / file.name).write_text(file.read_text().replace("2048", "512"))
        else:
            (folder / file.name).symlink_to(file)
    circle, question = shape_on_white("ellipse", "red"), "What shape is this?"
    processor = transformers.AutoProcessor.from_pretrained(folder)
    text = processor.apply_chat_template(asking(circle, question), add_generation_prompt=True)
    inputs = processor(text=text, images=[circle], return_tensors="pt")
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        expected = model(**inputs).logits[0].log_softmax(1)

    with engines.load(folder, "cpu", context=512) as engine:
        assert engine.encode_chat(asking(circle, question)) == inputs.input_ids[0].tolist()
        found = engine.chat_logits(asking(circle, question)).log_softmax(1)
        assert (expected.exp() * (expected - found)).sum(1).mean() < 0.01
        assert "circle" in engine.generate(question, images=[circle], temperature=0, max_tokens=16).lower()
        for colour in ("red", "blue"):
            images = [shape_on_white("ellipse", colour)]
            answer = engine.generate("What color is the circle?", images=images, temperature=0, max_tokens=16)
            assert colour in answer.lower()
