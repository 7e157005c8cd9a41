"""Builds the Lark rules for a call's arguments, which accept the parameters in any order.

llguidance holds an object's properties to the schema's order. A model that began with a later parameter could
then never write an earlier one. So objects are spelled out here, with a bit for each property that has been
written, and llguidance compiles only the values inside them.
"""

import json
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from sluice.text.tool_calls.syntaxes import TAG, Element
from sluice.text.tool_calls.tools import Schema, Tool, choices

MAX_TRACKED = 64  # The parameter of a rule has this many bits.
MAX_COUNTED = 256  # the longest unquoted string whose length is enforced; each character costs lexer states
MAX_COPIED = 1 << 20  # the most characters of a tool's `$defs` that are copied into its values in all
ANY = "/(?s:.*)/"

# White space is one optional blank after a separator, so that a weak model cannot fill its answer with it.
_COMMA, _COLON = "/, ?/", "/: ?/"
_JSON_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    "json_allow_general_unicode_escapes": True,  # Otherwise \u00e9 would be forced into a control character.
}
_COMBINING = {"$ref", "allOf", "anyOf"}
LEFT_TO_LLGUIDANCE = {
    *_COMBINING,
    "enum",
    "patternProperties",
    "minProperties",
    "maxProperties",
    "prefixItems",
}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f") if text else ""


def counted_text(schema: Schema, closer: str) -> str:
    """Return a terminal for text without `closer` within the schema's lengths, or "" if it bounds none."""
    low, high = (
        str(length) if type(length) is int and 0 <= length <= MAX_COUNTED else ""
        for length in (schema.get("minLength"), schema.get("maxLength"))
    )
    return f"(/(?s:.{{{low or 0},{high}}})/ & ~({ANY} {literal(closer)} {ANY}))" if low or high else ""


class Rules:
    """The rules of one grammar. Equal rules are written once."""

    def __init__(self, controls: Mapping[str, int]) -> None:
        self.controls = controls  # the id of each tag that is a control token
        self.lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._count = 0

    def new_name(self, stem: str = "rule") -> str:
        self._count += 1
        return f"{stem}{self._count}"

    def define(self, body: str, stem: str = "rule", lazy: bool = False) -> str:
        """Define a rule and return its name. A stem in capitals makes it a terminal."""
        if (stem, body) not in self._names:
            self._names[stem, body] = name = self.new_name(stem)
            self.lines.append(f"{name}{'[lazy]' * lazy}: {body}")
        return self._names[stem, body]

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self.lines])

    def spelled(self, text: str) -> str:
        """Return Lark for `text`, in which a tag that is a control token is named by its id."""
        ids = self.controls
        pieces = filter(None, TAG.split(text)) if any(tag in text for tag in ids) else [text]
        return " ".join(f"<[{ids[piece]}]>" if piece in ids else literal(piece) for piece in pieces)

    def text_through(self, tag: str) -> str:
        """Return the rule for free text and then `tag`."""
        if tag in self.controls:
            return f"{ANY}? {self.spelled(tag)}"
        return self.define(f"{ANY} {literal(tag)}", lazy=True)

    def json(self, schema: Schema) -> str:
        return self.define(f"%json {json.dumps({**schema, 'x-guidance': _JSON_OPTIONS})}")

    def any_order(self, required: list[str], optional: list[str], others: list[str], separator: str) -> str:
        """Return a rule with each of `required` once, of `optional` at most once, and any of `others`."""
        members = [*required, *optional]
        tracked, others = members[:MAX_TRACKED], [*members[MAX_TRACKED:], *others]
        if not tracked:
            other = self.define(" | ".join(others) or '""')
            return f"({other} ({separator} {other})*)?" if others else ""
        member, rest = self.new_name(), self.new_name()
        ways = [f"{each} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, each in enumerate(tracked)]
        complete = f"%if is_ones([0:{min(len(required), MAX_TRACKED)}])" if required else ""
        room = "" if others else f"%if not(is_ones([0:{len(tracked)}]))"
        self.lines += [
            f"{member}::_: {' | '.join([*ways, *(f'{each} {rest}::_' for each in others)])}",
            f'{rest}::_: "" {complete} | {separator} {member}::_ {room}',
        ]
        first = self.define(f"{member}::0x0")
        return first if required else f"{first}?"


class ArgumentRules:
    """Writes the rules for one tool.

    `loosened` brings a schema to a form that llguidance compiles, in which no keyword is a mere note and
    every reference leads into `$defs`.
    """

    def __init__(self, rules: Rules, tool: Tool, loosened: Callable[[Any], Any]) -> None:
        self._rules, self._tool, self._loose = rules, tool, Tool(tool.name, loosened(tool.schema))
        self._definitions = self._loose.schema.get("$defs", {})
        self._referred: dict[tuple[str, bool], str] = {}
        self._unwritten: list[tuple[str, bool]] = []
        self._copies_left = MAX_COPIED // len(json.dumps(self._definitions))

    def as_json(self) -> str:
        return self._finished(self._value(self._loose.schema, outermost=True))

    def as_elements(self, element: Element) -> str:
        tool, rules = self._tool, self._rules
        middle, gap = element.middle + element.padding, literal(element.gap)
        required = _required(tool.object_schema)
        elements = {
            key: rules.define(f"{literal(element.opener + key + middle)} {self._element(key, element)} {gap}")
            for key in {**tool.properties, **required}
            if self._loose.properties.get(key) is not False and tool.parameter(key).types
        }
        others = []
        if "properties" not in tool.object_schema and not required:
            key = rf"/[^<>\n{element.middle[0]}]{{1,64}}/"
            any_key = rules.define(f"{literal(element.opener)} {key} {literal(middle)}", "KEY")
            others.append(f"{any_key} {self._any_text(element)} {gap}")
        return self._finished(rules.any_order(*_divided(elements, required), others, ""))

    def _finished(self, body: str) -> str:
        """Write the rules that `$ref`s lead to, in a loop, since a chain of references can be long."""
        while self._unwritten:
            reference, outermost = key = self._unwritten.pop()
            self._rules.lines.append(
                f"{self._referred[key]}: {self._value(self._loose.target(reference), outermost)}"
            )
        return self._rules.define(body or '""')

    def _value(self, schema: Any, outermost: bool = False) -> str:
        """Return the rule for a JSON value. `outermost` says that the value is the whole of the arguments."""
        given = {key: schema[key] for key in schema if key != "$defs"} if isinstance(schema, Mapping) else {}
        match given:
            case {"x-lexeme": str(lexeme)}:  # `loosened` gives it for numbers that llguidance would round.
                return self._rules.define(lexeme, "NUMBER")
            case {"$ref": reference, **rest} if not rest:
                if (key := (reference, outermost)) not in self._referred:
                    self._referred[key] = self._rules.new_name()
                    self._unwritten.append(key)
                return self._referred[key]
            case {"anyOf": forms, **rest} | {"allOf": [_] as forms, **rest} if not rest and any(forms):
                return self._either((form for form in forms if form is not False), outermost)
        given = _closed(given) if outermost else given
        if outermost and (own := self._own_arguments(given)):
            return own
        if not given.keys() & LEFT_TO_LLGUIDANCE:
            match given:
                case {"type": [_, *_] as kinds} if "properties" in given or "items" in given:
                    return self._either(({**given, "type": kind} for kind in kinds), outermost)
                case {"properties": _} if given.get("type", "object") == "object":
                    return self._object(given)
                case {"type": "object", "additionalProperties": {}}:
                    return self._object(given)
                case {"type": "array", "items": {}} if given.get("maxItems") != 0:
                    return self._array(given)
        return self._compiled(given)

    def _either(self, forms: Iterable[Any], outermost: bool) -> str:
        return self._rules.define(" | ".join(self._value(form, outermost) for form in forms))

    def _own_arguments(self, schema: Schema) -> str:
        """Return the rule for the whole of the arguments, if the notation has a form for that."""
        return ""

    def _object(self, schema: Schema) -> str:
        return self._rules.define(f'"{{" {self._members(schema, self._key, self._other_key, _COLON)} "}}"')

    def _members(
        self,
        schema: Schema,
        key_of: Callable[[str], str],
        other_key: Callable[[Collection[str]], str],
        colon: str,
    ) -> str:
        rules, required = self._rules, _required(schema)
        properties, unlisted = schema.get("properties", {}), schema.get("additionalProperties", True)
        values = {key: properties.get(key, unlisted) for key in {**properties, **required}}
        members = {
            key: rules.define(f"{key_of(key)} {colon} {self._value(value)}")
            for key, value in values.items()
            if value is not False
        }
        others = []
        if unlisted is not False:
            others.append(f"{other_key(values)} {colon} {self._value(unlisted)}")
        return rules.any_order(*_divided(members, required), others, _COMMA)

    def _key(self, key: str) -> str:
        return literal(json.dumps(key, ensure_ascii=False))

    def _other_key(self, listed: Collection[str]) -> str:
        others = f" & ~({' | '.join(map(self._key, listed))})" if listed else ""
        return self._rules.define(r'/"[^"\\\x00-\x1f]*"/' + others, "KEY")

    def _array(self, schema: Schema) -> str:
        low, high, item = schema.get("minItems", 0), schema.get("maxItems"), self._value(schema["items"])
        count = f"{{{max(low - 1, 0)},{'' if high is None else high - 1}}}"
        more = "" if high == 1 else f"({_COMMA} {item}){count}"
        return self._rules.define(f'"[" ({item} {more}){"" if low else "?"} "]"')

    def _compiled(self, schema: Schema) -> str:
        """Let llguidance compile the schema, with a copy of the tool's `$defs` if it refers to them."""
        if '"$ref"' not in json.dumps(schema):
            return self._rules.json(schema)
        self._copies_left -= 1
        return self._rules.json({**schema, "$defs": self._definitions} if self._copies_left >= 0 else {})

    def _element(self, key: str, element: Element) -> str:
        """Return the rule for the value of an XML parameter, with its closing tag."""
        if not (parameter := self._tool.parameter(key)).is_text:
            return (
                f"{self._value(self._loose.properties.get(key))} {literal(element.padding + element.closer)}"
            )
        texts = [text for form in parameter.forms for text in self._texts(form, element)]
        return self._any_text(element) if "" in texts else self._rules.define(" | ".join(texts), "TEXT")

    def _texts(self, form: Schema, element: Element) -> list[str]:
        """Return the rules for a string without quotes. An empty rule means that any text will do."""
        end = element.padding + element.closer
        values = [None] if form.get("type") == "null" else choices(form)
        if values is not None:
            return [literal(("null" if value is None else value) + end) for value in values]
        text = counted_text(form, element.closer)
        return [text and f"{text} {literal(end)}"]

    def _any_text(self, element: Element) -> str:
        return self._rules.define(f"{ANY} {literal(element.closer)}", lazy=True)


def _closed(schema: Schema) -> dict[str, Any]:
    """Forbid unlisted parameters if a tool lists any, so that the model does not invent others."""
    if "properties" not in schema or schema.keys() & {*_COMBINING, "patternProperties"}:
        return {**schema, "type": "object"}
    unlisted = dict.fromkeys(_required(schema), schema.get("additionalProperties", True))
    return {
        "additionalProperties": False,
        **schema,
        "type": "object",
        "properties": unlisted | schema["properties"],
    }


def _required(schema: Schema) -> dict[str, None]:
    required = schema.get("required")
    return dict.fromkeys(map(str, required)) if isinstance(required, list | tuple) else {}


def _divided(members: Mapping[str, str], required: Mapping[str, None]) -> tuple[list[str], list[str]]:
    optional = [member for key, member in members.items() if key not in required]
    return [member for key, member in members.items() if key in required], optional
