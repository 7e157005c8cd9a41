"""Ollama's templates. Where Go is installed, it checks the expected texts."""

import json
import shutil
import subprocess

import pytest
from templates import calling, chat_of, tool

from sluice import InputError, ModelError
from sluice.text import ChatTemplate
from sluice.text.template.go.execution import Execution
from sluice.text.template.go.syntax import parse

DATA = {"items": [{"name": "a"}, {"name": "é"}, {"name": ""}], "map": {"z": "1", "b": "2"}, "none": []}
CASES = {
    "a \n{{- `}}` -}}\n b {{-3}} {{/* }} */ -}} c{{- /* x */}}": "a}}b -3 c",
    '{{ "\\u00e9\\n\\"" }}{ {{ true }}}': 'é\n"{ true}',
    "{{ range $i, $x := .items }}{{ $i }}{{ $x.name }}{{ len .name }}"
    "{{ len (slice $.items $i) }};{{ end }}": ("0a13;1é22;201;"),
    "{{ range $key, $value := .map }}{{ $key }}={{ . }}{{ end }}"
    "{{ range $v := .map }}{{ $v }}{{ end }}": "b=2z=121",
    "{{ range .none }}x{{ else }}none{{ end }}{{ with .map }}{{ .z }}{{ end }}": "none1",
    "{{ with $m := .none }}x{{ else }}{{ len $m }}{{ end }}": "0",
    '{{ range .items }}{{ if eq .name "a" }}{{ continue }}'
    "{{ else if not .name }}{{ break }}{{ end }}{{ .name }}{{ end }}": "é",
    "{{ $a := 1 }}{{ $b := 1 }}{{ range .items }}{{ $a = .name }}{{ $b := 2 }}{{ end }}"
    "[{{ $a }}{{ $b }}]": "[1]",
    '{{ or "" "x" (index .none 5) }}{{ and 1 0 (index .none 5) }}'
    "{{ eq 2 1 2 }}{{ ne 1 1 }}{{ le 1 2 }}": "x0truefalsetrue",
    '{{ (index .items 1).name | printf "%s-%d%% %q" "n" 3 }}{{ index .map "b" }}': 'n-3% "é"2',
    '{{ print "a" 1 2 "b" }}{{ println "c" 3 }}{{ slice "hello" 1 3 }}': "a1 2bc 3\nel",
}
GO_PROGRAM = """package main
import ("encoding/json"; "os"; "strings"; "text/template")
func main() {
    var given struct { Sources []string; Data any }
    json.NewDecoder(os.Stdin).Decode(&given)
    texts := map[string]string{}
    for _, source := range given.Sources {
        var text strings.Builder
        template.Must(template.New("").Parse(source)).Execute(&text, given.Data)
        texts[source] = text.String()
    }
    json.NewEncoder(os.Stdout).Encode(texts)
}"""
AGENT = """{{ if .Tools }}Tools:{{ range .Tools }} {{ .Function }}
{{- range $name, $schema := .Function.Parameters.Properties }} {{ $name -}}
: {{ $schema | toTypeScriptType }}{{ end }}
{{- end }}
{{ end }}
{{- range .Messages }}<|im_start|>{{ .Role }}{{ .ToolName }}
{{ .Content }}
{{- range .ToolCalls }}<tool_call>
{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}
</tool_call>{{ end }}<|im_end|>{{ end }}<|im_start|>assistant {{ or .ThinkLevel "medium" }}
{{ if .Think }}<think>{{ end }}"""
ASK = [{"role": "user", "content": "Time?"}]


def prepared(source, messages, **options):
    tokenizer = chat_of("")[0]
    return ChatTemplate("blob", source, {}, tokenizer, in_go=True).prepare(messages, options)


@pytest.mark.parametrize("source", CASES)
def test_the_language(source):
    (execution := Execution()).run(parse(source), DATA)
    assert "".join(execution.pieces) == CASES[source]


@pytest.mark.skipif(not shutil.which("go"), reason="needs Go")
def test_go_gives_the_expected_texts(tmp_path):
    (tmp_path / "main.go").write_text(GO_PROGRAM)
    given = json.dumps({"Sources": list(CASES), "Data": DATA})
    done = subprocess.run(
        ["go", "run", "main.go"], cwd=tmp_path, input=given.encode(), capture_output=True, check=True
    )
    assert json.loads(done.stdout) == CASES


def test_tools_calls_and_reasoning_are_the_templates_own():
    history = [
        *ASK,
        calling(("now", {"zone": "é"})),
        {"role": "tool", "content": "Noon", "tool_call_id": "c0"},
    ]
    now = tool("now", zone={"type": ["integer", "null"]})
    prompt = prepared(AGENT, history, tools=[now], reasoning_effort="high")
    assert prompt.text == (
        f"Tools: {json.dumps(now['function'], separators=(',', ':'))} zone: number | null\n"
        "<|im_start|>user\nTime?<|im_end|><|im_start|>assistant\n<tool_call>\n"
        '{"name": "now", "arguments": {"zone":"é"}}\n</tool_call><|im_end|>'
        "<|im_start|>toolnow\nNoon<|im_end|><|im_start|>assistant high\n<think>"
    )
    assert prompt.reasoning.open and prepared(AGENT, ASK, reasoning=False).text.endswith("medium\n")


def test_an_older_template_runs_for_each_exchange_and_stops_at_the_answer():
    source = "{{ if .System }}S:{{ .System }} {{ end }}Q:{{ .Prompt }} A:{{ .Response }}</s>"
    turns = [("system", "s"), ("user", "a"), ("assistant", "b"), ("user", "c"), ("user", "d")]
    messages = [{"role": role, "content": content} for role, content in turns]
    assert prepared(source, messages).text == "S:s Q:a A:b</s>Q:c\n\nd A:"
    assert prepared("Q:{{ .Prompt }} A:", messages[1:4]).text == "Q:a A:bQ:c A:"
    assert prepared(source, messages[1:3], continue_final_message=True).text == "Q:a A:b"


@pytest.mark.parametrize(
    "source", ["{{ if .A }}", "{{ end }}", "{{ .A", "{{ (.A }}", "{{ }}", "{{ .A | }}", "{{ # }}"]
)
def test_an_invalid_template_is_refused(source):
    with pytest.raises(ModelError, match=r"not a valid Go template .*; give a Jinja template"):
        prepared(source, ASK)


@pytest.mark.parametrize(
    "source",
    ['{{ template "x" }}', "{{ index .Messages 9 }}", '{{ $a := "aa" }}' + "{{ $a = print $a $a }}" * 27],
    ids=["unknown function", "bad index", "huge text"],
)
def test_a_failing_template_is_explained(source):
    with pytest.raises(InputError, match="on these messages; give a Jinja template"):
        prepared(source, ASK)
