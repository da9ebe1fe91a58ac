import json
from pathlib import Path

import pytest

from tailrace import Call, Dialect, parse
from tailrace.cli import main
from tests.dialect_detection.templates import NAMED

TEMPLATE = (
    "{{ tools | tojson }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
    "{% for c in m.tool_calls %}<do>{{ c.function.name }}<with>{{ c.function.arguments | tojson }}</do>{% endfor %}"
    "<|stop|>{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}"
)


def test_printed_dialect_parses_template_format(tmp_path, capsys):
    (tmp_path / "new.jinja").write_text(TEMPLATE, encoding="utf-16")
    assert main(["learn", str(tmp_path / "new.jinja")]) == 0
    exec(capsys.readouterr().out, namespace := {})
    [dialect] = [value for value in namespace.values() if isinstance(value, Dialect)]
    [call] = parse('<do>f<with>{"a": 1}</do>', dialect, [{"type": "function", "function": {"name": "f"}}]).calls
    assert (call.name, call.arguments) == ("f", '{"a": 1}')


@pytest.mark.parametrize(
    ("source", "expected_message"), [("{{ messages[-1].content }}", "cannot learn"), ("{% if", "compile")]
)
def test_inference_failure_reports_reason(tmp_path, capsys, source, expected_message):
    (tmp_path / "t.jinja").write_text(source)
    assert main(["learn", str(tmp_path / "t.jinja")]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert expected_message in line


@pytest.mark.parametrize("has_chat_template", [True, False])
@pytest.mark.parametrize("argument", [".", "tokenizer_config.json"])
def test_response_template_takes_precedence_over_inference(tmp_path, capsys, argument, has_chat_template):
    calls = {"open_pattern": r"<do>(?P<name>\w+)<with>", "close": "</do>", "content": "json", "transform": NAMED}
    config = {"response_template": {"start_anchor": "<|assistant|>", "fields": {"tool_calls": calls}}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    if has_chat_template:
        (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    assert main(["learn", str(tmp_path / argument)]) == 0
    out, err = capsys.readouterr()
    exec(out, namespace := {})
    assert (namespace["dialect"].name, "response_template" in err) == ("declared", True)
    assert parse('<do>f<with>{"a": 1}</do>', namespace["dialect"], [{"name": "f"}]).calls == [Call("f", '{"a": 1}')]


def test_dialect_printed_by_first_release_loads_and_parses():
    """Users keep this output in their own packages. Never regenerate the sample."""
    exec(Path(__file__).with_name("learned_by_0.1.0.txt").read_text(encoding="utf-8"), namespace := {})
    text = '<muse>Why.</muse>So.<do tide><set k="port" as="string">007</set><set k="days" as="json">3</set></do>'
    reply = parse(text, namespace["dialect"], [{"name": "tide"}])
    assert (reply.reasoning, reply.content) == ("Why.", "So.")
    assert reply.calls == [Call("tide", '{"port": "007", "days": 3}')]
