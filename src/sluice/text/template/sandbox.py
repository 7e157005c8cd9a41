"""Runs the Jinja dialect of chat templates in a sandbox, where it can reach only its arguments."""

import json
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from jinja2 import TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import SandboxedEnvironment, SecurityError

from sluice.errors import InputError, ModelError, one_line
from sluice.portability.process import strftime_now
from sluice.text.template import render_limits
from sluice.text.template.messages import map_text

REPLACE = "correct it, or give another with --chat-template"


class _Refusal(Exception):
    """The template called `raise_exception`."""


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no output."""

    tags = {"generation"}  # noqa: RUF012 (the base class declares it so)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Environment(SandboxedEnvironment):
    """A template may change lists and mappings, as Kimi's do, so it is given copies of its variables."""

    intercepted_binops = frozenset({"*", "**", "%"})

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        render_limits.check_operation(operator, left, right)
        return super().call_binop(context, operator, left, right)


def compile_template(source: str, title: str) -> Callable[[Mapping[str, Any]], str]:
    """Return a function from the template's variables to its text. Errors call the template `title`."""
    environment = _Environment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters.update(render_limits.FILTERS, tojson=_to_json)
    del environment.globals["lipsum"]
    environment.globals.update(
        range=render_limits.bounded_range,
        raise_exception=_refuse,
        strftime_now=strftime_now,
    )
    try:
        template = environment.from_string(render_limits.guarded(environment.parse(source)))
    except TemplateSyntaxError as error:
        problem = f"line {error.lineno}: {one_line(error.message)}"
        raise ModelError(f"{title} is not valid ({problem}); {REPLACE}") from None
    except (SyntaxError, RecursionError) as error:  # Python raises these as it compiles Jinja's output.
        raise ModelError(f"{title} is not valid ({one_line(error)}); {REPLACE}") from None

    def render(variables: Mapping[str, Any]) -> str:
        try:
            return template.render({**map_text(str, variables), render_limits.BUDGET: render_limits.Budget()})
        except render_limits.Exceeded as excess:
            raise InputError(
                f"{title} {excess} on these messages; shorten them, or if the template is at fault, {REPLACE}"
            ) from None
        except _Refusal as refusal:
            raise InputError(
                f"{title} refuses these messages ({one_line(refusal)}); change them to suit it"
            ) from None
        except SecurityError as error:
            raise ModelError(f"{title} is unsafe ({one_line(error)}); {REPLACE}") from None
        except Exception as error:  # A template can fail in any way that a Python expression can.
            raise InputError(
                f"{title} fails on these messages ({one_line(error)}); check their roles and contents"
            ) from error

    return render


def _refuse(message: str) -> NoReturn:
    raise _Refusal(message)


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Write JSON as models saw it in training. Jinja's own filter sorts keys and escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)
