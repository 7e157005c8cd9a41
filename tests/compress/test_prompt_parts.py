"""What of a prompt is handed to the compressor, and what stays whatever it returns."""

from functools import partial

import pytest
from shortening import QUESTION, document
from templates import EVERY, SMALL, calling, chat_of, tool

from sluice.compress.prompt_parts import Kind, Passage, divide, raw_passages
from sluice.compress.prompt_sources import ChatSource, TextSource, TokenSource

RULES, FIRST, ANSWER, RESULT, LAST = (document(30, seed) for seed in range(5))
ORDER = "Read the report below and name its keeper."
TOOLS = [tool("read", path={"type": "string", "description": document(10, 9).replace("\n", " ")})]


def chat_source(source, messages, **options):
    return ChatSource(messages, chat_of(source)[1].prepare(messages, options))


def user(content):
    return {"role": "user", "content": content}


@pytest.mark.parametrize("source", EVERY)
def test_a_tool_loop_loses_only_its_long_turns_and_results(source):
    def conversation(first, answer, result):
        return [
            {"role": "developer", "content": RULES},
            user(first),
            {"role": "assistant", "content": answer},
            user(QUESTION),
            calling(("read", {"path": LAST})),
            {"role": "tool", "tool_call_id": "c0", "content": [{"type": "text", "text": result}]},
            calling(("read", {"path": "b"})),
            {"role": "tool", "tool_call_id": "c0", "content": "No such file."},
        ]

    chat = chat_source(source, conversation(FIRST, ANSWER, RESULT), tools=TOOLS)
    assert (chat.division.parts, chat.division.question) == ([FIRST, ANSWER, RESULT], QUESTION)
    short, expected = chat.rebuilt(["one", "two", "three"]), conversation("one", "two", "three")
    template, options = chat_of(source)[1], {"tools": TOOLS}
    assert template.prepare(short, options).tokens == template.prepare(expected, options).tokens


@pytest.mark.parametrize(
    ("head", "gap", "tail", "question"),
    [
        ("Here is the report of the river board.", "\n\n", QUESTION, QUESTION),
        ("Here is the report of the river board.", "\r\n\r\n", QUESTION, QUESTION),
        (QUESTION, "\n\n", "That is the end of the whole report.", QUESTION),
        (ORDER, "\n\n", "Answer in one word, and no more.", f"{ORDER}\n\nAnswer in one word, and no more."),
        (ORDER, "\n\n", f"{QUESTION}\n\nA. The miller of the lower gate\n\nB. His son\n\nAnswer:", None),
    ],
)
def test_both_ends_of_a_long_question_stay(head, gap, tail, question):
    division = divide([Passage(gap.join([head, FIRST, tail]), Kind.USER)])
    assert (division.parts, division.question) == ([FIRST], question or tail)
    assert division.replaced(["x"]) == {0: gap.join([head, "x", tail])}


@pytest.mark.parametrize("body", [FIRST.replace("\n", ""), "word " * 500, "河水流过闸门。" * 300, "x" * 3000])
def test_a_question_stays_though_nothing_sets_it_apart(body):
    division = divide([Passage(f"{body} {QUESTION}", Kind.USER)])
    assert division.question.endswith(QUESTION)
    short = division.replaced([""])[0]
    assert short.startswith(body[:30]) and short.endswith(QUESTION) and len(short) <= 600


@pytest.mark.parametrize(("sentences", "others"), [(12, 0), (40, 200)])
def test_a_question_of_several_paragraphs_stays_whole(sentences, others):
    question, earlier = f"{ORDER}\n\n{document(sentences)}\n\n{QUESTION}", document(others, 1)
    division = divide([Passage(earlier, Kind.USER), Passage(question, Kind.USER)])
    assert (division.parts, division.question) == ([earlier] * bool(others), question)


def test_content_parts_set_a_question_apart():
    question = " ".join([QUESTION] * 12)
    parts = [{"type": "text", "text": text} for text in (ORDER, FIRST, question)]
    division = chat_source(SMALL["json"], [user(parts)]).division
    assert (division.parts, division.question) == ([FIRST], question)


def test_a_message_being_continued_stays():
    messages = [user(FIRST), {"role": "assistant", "content": "Yes."}, user("Go on")]
    messages.append({"role": "assistant", "content": ANSWER})
    chat = chat_source(SMALL["json"], messages, template_options={"continue_final_message": True})
    assert (chat.division.parts, chat.division.question) == ([FIRST], "Go on")


def test_calls_and_tags_spelled_in_an_answer_stay():
    content = f"<think>\n{FIRST}\n</think>\n\n{ANSWER}\n<tool_call>{LAST}</tool_call>"
    wrapped = user(f"<tool_response>\n{RESULT}\n</tool_response>")
    chat = chat_source(SMALL["json"], [user(QUESTION), {"role": "assistant", "content": content}, wrapped])
    assert (chat.division.parts, chat.division.question) == ([FIRST, ANSWER, RESULT], QUESTION)


@pytest.mark.parametrize("printed", [True, False])
def test_reasoning_is_scored_only_if_the_template_prints_it(printed):
    shown = "turn.reasoning_content ~ turn.content" if printed else "turn.content.split('</think>')[-1]"
    answers = [{"content": ANSWER, "reasoning_content": FIRST}, {"content": f"<think>{LAST}</think>{RESULT}"}]
    messages = [each for answer in answers for each in ({"role": "assistant", **answer}, user(QUESTION))]
    chat = chat_source(SMALL["generic"].replace("turn.content", shown), [user("Hello"), *messages])
    assert chat.division.parts == ([FIRST, ANSWER, LAST, RESULT] if printed else [ANSWER, RESULT])


def test_joined_spans_never_make_a_control_token():
    tokenizer, template = chat_of(SMALL["json"])
    text = f"{ORDER}\n\n{FIRST}\n\n{QUESTION}"
    raw = f"{text}<|im_end|>"
    for make, prompt, encode in (
        (partial(chat_source, SMALL["json"]), [user(text)], lambda each: template.prepare(each, {}).tokens),
        (partial(TextSource, tokenizer), raw, tokenizer.encode),
        (partial(TokenSource, tokenizer), tokenizer.encode(raw), list),
    ):
        before, after = encode(prompt), encode(make(prompt).rebuilt(["<|im_" + "end|>"]))
        assert [t for t in after if t in tokenizer.control_ids] == [t for t in before if t > 255]
        assert f"{ORDER}\n\n<|im_end|>\n\n{QUESTION}" in tokenizer.decode(after)


@pytest.mark.parametrize("as_ids", [False, True])
def test_a_raw_conversation_keeps_its_system_turn_and_markers(as_ids):
    tokenizer, _ = chat_of(SMALL["json"])

    def spelled(first, result):
        turns = {"system": RULES, "user": f"{ORDER}\n\n{first}\n\n{QUESTION}", "tool": result}
        text = "".join(f"<|im_start|>{role}\n{content}<|im_end|>\n" for role, content in turns.items())
        return f"{text}<|im_start|>assistant\n{ANSWER}"

    text = spelled(FIRST, f"Grüße 🙂 {RESULT} 你好")
    source = TokenSource(tokenizer, tokenizer.encode(text)) if as_ids else TextSource(tokenizer, text)
    assert (source.division.parts, source.division.question) == ([FIRST, f"Grüße 🙂 {RESULT} 你好"], QUESTION)
    short = source.rebuilt(["one", "two"])
    assert (short if as_ids else tokenizer.encode(short)) == tokenizer.encode(spelled("one", "two"))


@pytest.mark.parametrize(
    "pieces",
    [
        "<|start_header_id|>~system~<|end_header_id|>~S~<|eot_id|>~~<|start_header_id|>~user~<|end_header_id|>~U",
        "<|system|>~S~<|end|>~~<|user|>~U~<|end|>~~<|assistant|>~",
        "<｜begin▁of▁sentence｜>~S~<｜User｜>~U~<｜Assistant｜>~",
        "<s>~~[SYSTEM_PROMPT]~S~[/SYSTEM_PROMPT]~~[INST]~U~[/INST]~",
        "<|im_system|>~system~<|im_middle|>~S~<|im_end|>~~<|im_user|>~user~<|im_middle|>~U",
    ],
)
def test_the_system_turn_is_told_in_other_families_markers(pieces):
    pieces = ["", *pieces.split("~")]
    kinds = {passage.text: passage.kind for passage in raw_passages(pieces[::2], pieces[1::2])}
    assert (kinds["S"], kinds["U"]) == (Kind.FIXED, Kind.USER)


def test_ids_that_are_no_text_keep_their_ends():
    tokenizer, _ = chat_of(SMALL["json"])
    tokens = [token * 37 % 256 for token in range(3000)]
    source = TokenSource(tokenizer, tokens)
    "".join([*source.division.parts, source.division.question]).encode()
    short = source.rebuilt([""])
    assert (short[:30], short[-30:]) == (tokens[:30], tokens[-30:]) and len(short) < 1000
