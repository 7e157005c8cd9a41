"""Call grammars, run by llguidance: what one accepts, the parser reads as arguments that fit the schema."""

import json
import random

import jsonschema
import llguidance
import pytest
from templates import SIZE, SMALL, chat_of, tool

from sluice.sampling import schemas
from sluice.text.replies import Reply

ASK = [{"role": "user", "content": "Go."}]
TEXT = {"type": "string"}
POINT = {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"]}


def function(name, parameters):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


TOOLS = [
    {"type": "function", "function": {"name": "now"}},
    tool(
        "now_or.never", ["on"], on={"type": "boolean"}, ratio={"type": "number", "minimum": 0, "maximum": 1}
    ),
    tool(
        "write",
        ["text", "mode", "title"],
        text=TEXT,
        mode={"enum": ["a", "ab", 'é"\\', "5"]},
        title={"type": "string", "minLength": 2, "maxLength": 4},
        note={"anyOf": [TEXT, {"type": "null"}], "default": None},
        level={"anyOf": [{"enum": ["low"]}, {"type": "null"}]},
        either={"type": ["string", "integer"]},
    ),
    function(
        "mcp__maps__route",
        {
            "$schema": "http://json-schema.org/draft-07/schema#",
            "type": "object",
            "$defs": {"Point": POINT | {"additionalProperties": False}},
            "properties": {
                "start": {"$ref": "#/$defs/Point"},
                "stops": {"type": "array", "items": {"$ref": "#/properties/start"}, "maxItems": 2},
                "day": {"type": "string", "format": "date"},
                "code": {"type": "string", "pattern": "^[A-Z]{2}$"},
                "pattern": {"oneOf": [{"const": 1}, {"const": "one"}]},
            },
            "required": ["start", "stops", "code"],
            "additionalProperties": False,
        },
    ),
]
AWKWARD = [
    function("free", {"type": "object"}),
    function("empty", {}),
    function("referred", {"$ref": "#/definitions/P", "definitions": {"P": POINT}}),
    function("union", {"anyOf": [POINT, {"type": "object", "required": ["y"]}]}),
    tool("tree", children={"type": "array", "items": {"$ref": "#"}}, anything={}, whatever=True),
    tool("mail", to={"type": "string", "format": "email", "pattern": r"^(?!\.)\S+@\S+$"}),
    tool("odd", ["unlisted"], path={"type": "string", "format": "path"}, url=TEXT | {"format": "uri"}),
    tool("sets", tags={"type": "array", "uniqueItems": True}, env={"type": "object", "propertyNames": TEXT}),
    tool(
        "long", text=TEXT | {"minLength": 1, "maxLength": 100_000}, **{'a "b" é': TEXT | {"nullable": True}}
    ),
    tool("count", n={"type": "integer", "exclusiveMinimum": 0, "maximum": 9007199254740991}),
    tool("never", no=False, nothing={"not": {}}, none={"type": "string", "enum": []}),
]


class Judge:
    """llguidance, over the small vocabulary."""

    bos_token_id = None

    def __init__(self, source, answer=None, **options):
        self.tokenizer, template = chat_of(source)
        self.prompt = template.prepare(ASK, {"tool_choice": "required", "reasoning": False} | options)
        self.tokens = list(map(self.tokenizer.token_bytes, range(SIZE)))
        self.special_token_ids = sorted(self.tokenizer.control_ids)
        (self.eos_token_id,) = self.tokenizer.stop_ids
        vocabulary = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self))
        grammar = self.prompt.call_grammar
        if answer:
            forms = schemas.either(schemas.lark_form(grammar), schemas.check_form({"json_schema": answer}))
            grammar = json.dumps({"grammars": forms})
        self.matcher = llguidance.LLMatcher(vocabulary, grammar, log_level=0)
        assert not self.matcher.is_error(), self.matcher.get_error()

    def __call__(self, text):
        return self.tokenizer.encode(text.decode(errors="replace") if isinstance(text, bytes) else text)

    def accepts(self, text):
        matcher, tokens = self.matcher.deep_copy(), self(text)
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    def wander(self, rng):
        """A random reply that the grammar allows, which is often led towards an end."""
        matcher, tokens, plan = self.matcher.deep_copy(), [], []
        while len(tokens) < 5000:
            allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
            assert not matcher.is_error(), matcher.get_error()
            if not plan and rng.random() < 0.4:
                plan = self(rng.choice(['"', "}", "]", ",", "\n</parameter>", "<|im_end|>"]))
            plan = plan if plan and plan[0] in allowed else [rng.choice(allowed)]
            if (token := plan.pop(0)) == self.eos_token_id:
                assert set(tokens) & self.tokenizer.control_ids <= self.prompt.markers
                return self.tokenizer.decode(tokens)
            matcher.consume_token(token)
            tokens.append(token)
        raise AssertionError(f"no end to {self.tokenizer.decode(tokens)!r}")

    def read(self, text):
        parser = self.prompt.parser()
        return Reply.of(parser.push(text) + parser.finish())


@pytest.mark.parametrize("syntax", SMALL)
@pytest.mark.parametrize(("tools", "replies"), [(TOOLS, 30), (AWKWARD, 30)], ids=["usual", "awkward"])
def test_whatever_the_grammar_allows_is_read_as_calls(syntax, tools, replies):
    judge, rng = Judge(SMALL[syntax], tools=tools), random.Random(syntax)
    by_name = {each["function"]["name"]: each["function"].get("parameters", {}) for each in tools}
    names = []
    for _ in range(replies):
        text = judge.wander(rng)
        reply = judge.read(text)
        assert reply.tool_calls and not reply.content, text
        for call in reply.tool_calls:
            names.append(call.name)
            arguments = json.loads(call.arguments)
            assert isinstance(arguments, dict)
            if tools is TOOLS:  # the others have keywords that are not enforced
                jsonschema.validate(arguments, by_name[call.name])
    assert len(set(names)) >= 3
    assert (len(names) > replies) == (syntax != "bare")


@pytest.mark.parametrize("syntax", SMALL)
def test_a_named_tool_is_called_once_if_calls_are_not_parallel(syntax):
    choice = {"type": "function", "function": {"name": "now"}}
    judge = Judge(SMALL[syntax], tools=TOOLS, tool_choice=choice, parallel_tool_calls=False)
    rng = random.Random(0)
    for text in {judge.wander(rng) for _ in range(10)}:
        assert text.count("now") == 1
        assert [(call.name, json.loads(call.arguments)) for call in judge.read(text).tool_calls] == [
            ("now", {})
        ]


def test_white_space_is_bounded_and_no_parameter_is_invented():
    judge = Judge(SMALL["generic"], tools=TOOLS)
    call = '<tool_call>\n{"name": "now_or.never", "arguments": %s}\n</tool_call>'
    assert judge.accepts(call % '{"on": true, "ratio": 0.5}') and judge.accepts(
        call % '{"on":true,"ratio":1}'
    )
    assert not judge.accepts(call % '{"on":  true}') and not judge.accepts(call % '{"on": true, "off": 1}')


def test_a_bare_call_and_a_json_answer_are_both_possible():
    judge = Judge(SMALL["bare"], {"properties": {"name": {"const": "Ada"}}}, tools=TOOLS)
    for text in ('{"name": "now", "parameters": {}}', '{"name": "Ada"}', '{"age": 36}'):
        assert judge.accepts(text)
    assert not judge.accepts('{"name": "Bob"}')


def test_granite_may_open_its_calls_either_way():
    judge = Judge(SMALL["list"], tools=TOOLS)
    for opener in ("<|tool_call|>", "<tool_call>"):
        assert judge.accepts(opener + '[{"name": "now", "arguments": {}}]')


def test_xml_strings_are_written_without_quotes():
    judge = Judge(SMALL["xml"], tools=TOOLS)
    arguments = {"text": 'if a < b:\n    print("</p>")\n', "mode": "ab", "title": "Hi"}
    elements = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    text = f"<tool_call>\n<function=write>\n{elements}</function>\n</tool_call>"
    assert judge.accepts(text) and not judge.accepts(text.replace("Hi", "Hello"))
    assert json.loads(judge.read(text).tool_calls[0].arguments) == arguments


def test_a_schema_is_not_copied_for_each_of_very_many_references():
    parameters = {f"p{index}": {"$ref": f"#/properties/p{index + 1}"} for index in range(2000)}
    prompt = chat_of(SMALL["xml"])[1].prepare(ASK, {"tools": [tool("chain", **parameters)]})
    assert len(prompt.call_grammar) < 100 * len(parameters)
