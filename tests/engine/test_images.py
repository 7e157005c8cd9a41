"""Images in steps: each family against transformers, and together with the engine's other features."""

import json
from contextlib import ExitStack
from dataclasses import replace

import engines
import pytest
import tiny_drafts
import tiny_vision
import torch
from backends import needs_gpu
from drafting import follow_sizes, foretell, watch_drafts
from engines import await_saved, finished, limit_chunks, paused, random_tokens, watch_steps
from image_chats import (
    OTHER,
    SCORED,
    TALL,
    WIDE,
    asking,
    assert_scored_alike,
    endless_tower,
    reference_logits,
    reference_tokens,
    watch_tower,
)
from squeezing import squeezing
from tiny_vision import KINDS, tiny_vlm

from sluice import CapacityError, InputError, ModelError
from sluice.cli import main
from sluice.engine import image_encoder
from sluice.planner import plan, tower
from sluice.runtime import snapshot_points
from sluice.vision.weights import Loaded

TWO_IMAGES = ("Here is one", WIDE, "and the river has another", TALL, "Which gate is open?")
ONE_IMAGE = ("The boats wait at the gate. " * 3, WIDE, "What is this?")
TEXT = ("The boats wait at the gate until the river rises.",)
CARD = pytest.param("cuda", marks=needs_gpu)
PATIENCE = 60


@pytest.fixture
def seeing():
    with ExitStack() as cleanup:

        def load(kind, mode="cpu", **settings):
            engine = cleanup.enter_context(engines.load(tiny_vlm(kind), mode, **{"context": 448, **settings}))
            cleanup.callback(engines.assert_nothing_leaked, engine)
            return engine

        yield load


def start(engine, parts, tokens=6, **options):
    return engine.stream_chat(asking(*parts), max_tokens=tokens, **SCORED, **options)


def assert_same_logits(engine, kind, parts, tolerance):
    assert engine.encode_chat(asking(*parts)) == reference_tokens(kind, parts)
    found, expected = engine.chat_logits(asking(*parts)), reference_logits(kind, parts)
    assert ((found - expected).norm(dim=1) / expected.norm(dim=1)).max() < tolerance


@pytest.mark.parametrize("mode", ["cpu-reference", "cpu", CARD])
@pytest.mark.parametrize("kind", KINDS)
def test_logits_match_transformers(seeing, kind, mode):
    engine = seeing(kind, mode)
    limit_chunks(
        engine, 90 if kind.startswith("gemma") else 23
    )  # Causal images are cut, and Gemma's are not.
    assert_same_logits(engine, kind, TWO_IMAGES, 0.02)


@pytest.mark.parametrize("kind", ["qwen3_vl", "gemma3"])
def test_the_kernels_of_a_card_read_images(seeing, kind):
    parts = (TALL, "Which?")
    assert_scored_alike(kind, parts, start(seeing(kind, "cpu-emulated"), parts, 3))


@pytest.mark.parametrize("mode", ["cpu-overlapped", CARD])
@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_vl", "gemma4"])
def test_images_and_text_share_steps(seeing, kind, mode):
    engine, chats = seeing(kind, mode, cache_tokens=1024), [TEXT, TWO_IMAGES, ONE_IMAGE, (TALL, "And this?")]
    finished(start(engine, TWO_IMAGES, 1, reuse_prefix=False))
    if (
        kind != "gemma4"
    ):  # Otherwise a card reads all the prompts in one step. Gemma's images must stay whole.
        limit_chunks(engine, 48)
    steps = watch_steps(engine)
    with paused(engine):
        answers = [start(engine, parts, 12, token_filter=lambda _: [11, 12]) for parts in chats]
    for parts, answer in zip(chats, answers, strict=True):
        assert_scored_alike(kind, parts, answer)
    lengths = [[len(span.tokens) for span in step.spans] for step in steps]
    assert any(1 in step and max(step) > 20 for step in lengths)


@pytest.mark.parametrize("kind", ["qwen3_5", "gemma3"])
def test_a_preempted_request_reads_its_images_again(seeing, kind):
    engine, chats = seeing(kind, context=256), [(WIDE, "One?"), (OTHER, "Two?"), (TALL, "Three?")]
    for parts in chats:  # With their features at hand, they start together.
        finished(start(engine, parts, 1, reuse_prefix=False))
    with paused(engine):
        answers = [start(engine, parts, 130) for parts in chats]
    for parts, answer in zip(chats, answers, strict=True):
        assert_scored_alike(kind, parts, answer)
    assert engine.status().preemptions


def test_text_keeps_its_recordings_and_loads_no_tower(seeing):
    engine = seeing("qwen3_vl")
    finished(start(engine, TEXT))
    runner = engine._loaded.loop._runner
    assert runner._recordings
    assert not any("ImageKind" in repr(key) for key in runner._recordings)
    assert "_tables" not in vars(runner._images)
    assert not engine._loaded.image_encoder.vision.loaded


# Drafts and offload


@pytest.mark.parametrize("mode", ["cpu", "cpu-overlapped", CARD])
def test_trees_follow_an_image_at_shifted_positions(seeing, mode):
    engine, chats = (
        seeing("qwen3_5", mode, draft="lookup", cache_tokens=1024),
        [TWO_IMAGES, TEXT, (TALL, "?")],
    )
    follow_sizes(engine, [1])
    plain = [finished(start(engine, parts, 20)).token_ids for parts in chats]
    follow_sizes(engine, [8, 4, 1, 16])
    prompts = [engine.encode_chat(asking(*parts)) for parts in chats]
    ranks = foretell(engine, list(map(list.__add__, prompts, plain)))
    with paused(engine):
        answers = [start(engine, parts, 20) for parts in chats]
    for parts, answer in zip(chats, answers, strict=True):
        assert_scored_alike("qwen3_5", parts, answer)
    assert any(len(path) > 1 and any(path) for path in ranks)


def test_a_model_that_drafts_for_itself_shifts_its_guesses(seeing):
    engine = seeing("qwen3_vl", draft="self")
    drafter = engine._loaded.loop._runner.drafter
    drafter._layers = drafter._target.layers  # Its first guess must then be the model's own logits.
    follow_sizes(engine, [2])
    seen, answer = watch_drafts(engine), start(engine, TWO_IMAGES, 8)
    assert_scored_alike("qwen3_vl", TWO_IMAGES, answer)
    expected = reference_logits("qwen3_vl", TWO_IMAGES, answer.token_ids)
    assert len(seen) > 2
    for (text,), logits, _ in seen:
        torch.testing.assert_close(logits[0], expected[len(text) - 1], atol=0.1, rtol=0)


@pytest.mark.parametrize(
    ("kind", "draft"), [("qwen3_vl", "dflash"), ("qwen3_vl", "model"), ("gemma4", "self")]
)
def test_drafts_with_weights_change_no_answer(seeing, tmp_path, kind, draft):
    if draft == "dflash":
        model = tiny_vision.reference_model(kind)
        tiny_drafts.build_dflash(type("Text", (), {"config": model.config.text_config}), tmp_path)
    engine = seeing(kind, draft={"dflash": tmp_path, "model": tiny_vlm(kind)}.get(draft, draft))
    follow_sizes(engine, [4, 1, 8])
    seen = watch_drafts(engine)
    assert_scored_alike(kind, TWO_IMAGES, start(engine, TWO_IMAGES, 16))
    assert seen


def test_an_mtp_head_changes_no_answer(tiny_pair, tmp_path):
    tiny_drafts.add_mtp(tiny_vlm("qwen3_5"), tiny_pair("qwen3_5")[1], tmp_path)
    with engines.load(tmp_path, "cpu", context=448, draft="mtp") as engine:
        follow_sizes(engine, [4, 1, 8])
        seen = watch_drafts(engine)
        assert_scored_alike("qwen3_5", TWO_IMAGES, start(engine, TWO_IMAGES, 16))
    assert seen


@pytest.mark.parametrize("mode", ["cpu", CARD])
@pytest.mark.parametrize("kind", ["qwen3_vl", "gemma4"])
def test_offloaded_weights_read_images(seeing, kind, mode):
    with squeezing(vram=(0.3, 0.3), ram=0.2):
        engine = seeing(kind, mode)
    assert engine._loaded.plan.placement
    assert_scored_alike(kind, TWO_IMAGES, start(engine, TWO_IMAGES))


def test_a_prompt_with_images_is_not_compressed(seeing):
    engine = seeing("smolvlm", compress=tiny_vlm("smolvlm"), compress_above=16)
    parts = ("The boats wait at the gate until the river rises. " * 12, WIDE, "What is this?")
    assert finished(start(engine, (parts[0] * 2,))).kept_tokens
    assert_scored_alike("smolvlm", parts, answer := start(engine, parts))
    assert answer.kept_tokens is None
    with pytest.raises(InputError, match="a prompt with images cannot be compressed"):
        start(engine, parts, compress=True)


# Caches


@pytest.mark.parametrize("kind", ["smolvlm", "qwen3_5", "gemma3"])
def test_an_image_is_part_of_the_prefix(seeing, kind):
    engine, swapped = seeing(kind, cache_tokens=1024), (ONE_IMAGE[0], OTHER, ONE_IMAGE[2])
    assert engine.encode_chat(asking(*ONE_IMAGE)) == engine.encode_chat(asking(*swapped))
    before = len(engine.encode_chat(asking(ONE_IMAGE[0])))
    encoded, first = watch_tower(engine), finished(start(engine, ONE_IMAGE))
    engine._loaded.image_encoder._remembered.clear()

    assert_scored_alike(kind, ONE_IMAGE, again := start(engine, ONE_IMAGE))
    assert again.cached_tokens == first.prompt_tokens - 1
    assert_scored_alike(kind, swapped, other := start(engine, swapped))
    assert other.cached_tokens < before
    assert finished(engine.stream(engine.encode_chat(asking(*swapped)), max_tokens=1)).cached_tokens < before
    assert_scored_alike(kind, ("Look:", OTHER), start(engine, ("Look:", OTHER)))
    assert encoded == [WIDE, OTHER]


@pytest.mark.parametrize("kind", ["qwen3_vl", "gemma3"])
def test_a_prefix_may_end_inside_an_image(seeing, kind):
    engine, parts = seeing(kind), ("The boats wait at the gate. " * 2, WIDE, "What is this?")
    tokens = engine.encode_chat(asking(*parts))
    assert tokens[62:66] == [tiny_vision.reference_model(kind).config.image_token_id] * 4
    finished(start(engine, parts))
    index = engines.scheduler_of(engine)._memory._prefixes
    longest = index.longest
    index.longest = lambda key: longest(key.head(64))
    assert_scored_alike(kind, parts, again := start(engine, parts))
    assert again.cached_tokens == 64


def test_a_hybrid_model_resumes_after_an_image(seeing, monkeypatch):
    monkeypatch.setattr(snapshot_points, "MIN_SHARED_GAIN", 32)
    engine, parts = seeing("qwen3_5"), (WIDE, "Is it open?")
    finished(start(engine, (WIDE, "What is this?")))
    assert_scored_alike("qwen3_5", parts, again := start(engine, parts))
    end = tiny_vision.reference_model("qwen3_5").config.vision_end_token_id
    assert again.cached_tokens == reference_tokens("qwen3_5", parts).index(end)


def test_the_prompt_cache_on_disk_tells_images_apart(seeing, tmp_path):
    parts, swapped = ((image, "The boats wait at the gate. " * 6) for image in (WIDE, OTHER))
    first = seeing("qwen3_vl", prompt_cache=tmp_path)
    finished(start(first, parts))
    await_saved(first)
    engine = seeing("qwen3_vl", prompt_cache=tmp_path)
    encoded = watch_tower(engine)
    assert_scored_alike("qwen3_vl", swapped, other := start(engine, swapped))
    assert_scored_alike("qwen3_vl", parts, again := start(engine, parts))
    assert (other.cached_tokens, encoded) == (0, [OTHER])
    assert again.cached_tokens >= 128


# The tower


def test_others_go_on_during_an_encoding_and_it_can_be_cancelled(seeing):
    engine = seeing("smolvlm")
    with endless_tower(engine) as (started, dropped):
        cancelled, waiting = start(engine, ONE_IMAGE), start(engine, (TALL, "And this?"))
        assert started.wait(PATIENCE)
        assert len(finished(engine.stream(random_tokens(9), max_tokens=5, ignore_eos=True)).token_ids) == 5
        cancelled.cancel()
        assert dropped.wait(PATIENCE)
        assert (finished(cancelled).finish_reason, waiting.finish_reason) == ("cancelled", None)
    assert_scored_alike("smolvlm", (TALL, "And this?"), waiting)
    assert not engine.status().preemptions


def test_closing_ends_an_encoding():
    engine = engines.load(tiny_vlm("smolvlm"), "cpu", context=256)
    with endless_tower(engine) as (started, dropped):
        answer = start(engine, ONE_IMAGE)
        assert started.wait(PATIENCE)
        engine.close()
        assert dropped.wait(PATIENCE)
    with pytest.raises(InputError, match="closed"):
        answer.wait()


def test_a_failure_of_the_tower_ends_only_its_request(seeing, monkeypatch):
    engine = seeing("smolvlm")
    with monkeypatch.context() as patch:
        patch.setattr(image_encoder, "available_ram", lambda: 0)
        with pytest.raises(CapacityError, match=r"vision tower .* needs \d+ MiB of RAM"):
            start(engine, ONE_IMAGE).wait()
    with monkeypatch.context() as patch:
        patch.setattr(engine._loaded.image_encoder.vision, "identity", "another")
        with pytest.raises(ModelError, match="has changed"):
            start(engine, ONE_IMAGE).wait()
    assert_scored_alike("smolvlm", ONE_IMAGE, start(engine, ONE_IMAGE))


def test_a_tower_beyond_the_budget_is_not_kept(seeing, monkeypatch):
    monkeypatch.setattr(tower, "FEATURE_BYTES", 1 << 50)
    engine = seeing("smolvlm")
    with pytest.warns(RuntimeWarning, match="loaded anew whenever images come"):
        assert_scored_alike("smolvlm", ONE_IMAGE, start(engine, ONE_IMAGE))
    engine._loaded.image_encoder._pool.submit(int).result()
    assert not engine._loaded.image_encoder.vision.loaded


@pytest.mark.parametrize("spare", [0, 1 << 40])
def test_a_tower_runs_on_the_cpu_beside_a_full_card(seeing, spare):
    """With VRAM to spare in the plan, the card turns out to have none."""
    loaded = (engine := seeing("smolvlm", "cpu-overlapped"))._loaded
    on_card = replace(loaded.plan, device="cuda", budget=loaded.plan.total + spare, host_budget=1 << 40)
    vision = loaded.image_encoder.vision
    assert tower.place_tower(vision, on_card).device.type == ("cuda" if spare else "cpu")
    loaded.image_encoder = image_encoder.ImageEncoder(vision, on_card, loaded.backend, loaded.loop, 1)
    with pytest.warns(RuntimeWarning, match="does not fit the card, so it runs on the CPU"):
        assert_scored_alike("smolvlm", ONE_IMAGE, start(engine, ONE_IMAGE))
    loaded.image_encoder.close()


@pytest.mark.parametrize("mode", ["cpu-overlapped", CARD])
def test_a_tower_visits_a_card_that_has_room_for_one_layer(seeing, mode, monkeypatch, recwarn):
    loaded, visits = (engine := seeing("qwen3_vl", mode))._loaded, []
    vision, backend, of_layer = loaded.image_encoder.vision, loaded.backend, Loaded.of_layer
    room = vision.visiting_bytes(vision.max_rows, backend.device)
    monkeypatch.setattr(vision, "working_bytes", lambda device: room)
    monkeypatch.setattr(Loaded, "of_layer", lambda own, name: visits.append(own.card) or of_layer(own, name))
    if mode != "cuda":
        monkeypatch.setattr(backend, "device_capacity", lambda: room)
    full = replace(loaded.plan, device="cuda", budget=loaded.plan.total + room, host_budget=1 << 40)
    loaded.image_encoder = image_encoder.ImageEncoder(vision, full, backend, loaded.loop, 1)
    assert_scored_alike("qwen3_vl", ONE_IMAGE, start(engine, ONE_IMAGE))
    assert {each.device for each in visits} == {backend.device}
    assert not [each for each in recwarn if "vision tower" in str(each.message)]
    loaded.image_encoder.close()


def test_plan_shows_where_the_tower_would_go(capsys):
    flags = ["plan", "-m", str(tiny_vlm("gemma3")), "--ram", "32G", "--gpu"]
    assert main([*flags, "rtx-4070", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["tower"]["device"] == "cuda"
    assert main([*flags, "none"]) == 0
    assert "MiB more of RAM, on the CPU, from the first image on" in capsys.readouterr().out


def test_a_prompt_chunk_holds_a_two_way_image_or_it_is_refused(seeing, monkeypatch):
    monkeypatch.setitem(plan.MAX_WORKING_BYTES, "cpu", 0)
    assert seeing("qwen3_vl")._loaded.plan.chunk_tokens == plan.MIN_CHUNK_TOKENS
    engine = seeing("gemma3")
    assert engine._loaded.plan.chunk_tokens == 81
    with paused(engine):
        decoding = start(engine, TEXT, 100)
    assert_scored_alike("gemma3", TWO_IMAGES, start(engine, TWO_IMAGES))
    assert_scored_alike("gemma3", TEXT, decoding)

    monkeypatch.setattr(plan, "_tiers_used", lambda plan: plan.chunk_tokens)
    engine = seeing("gemma3")
    assert not engine.sees_images
    with pytest.raises(InputError, match=r"needs a prompt chunk of 81 tokens.*lower --context"):
        start(engine, ONE_IMAGE)
