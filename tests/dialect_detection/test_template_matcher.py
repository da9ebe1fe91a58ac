from dataclasses import replace

import pytest

import tailrace
from tailrace.dialect_detection.resolver import resolve_dialect
from tailrace.structured_output.spec import get_call_prefill
from tailrace.templates.template import ChatTemplate
from tests.corpus import parametrize_corpus_files
from tests.corpus_templates import load_corpus_template
from tests.dialect_detection.templates import build_template, load_dialect_index
from tests.parser_helpers import parse_and_verify

HERMES_CALL = '<tool_call>{"name": "{{ name }}", "arguments": {{ arguments | tojson }}}</tool_call>'


@pytest.mark.parametrize("path", parametrize_corpus_files("templates/*.jinja"))
def test_a_public_template_is_detected(path):
    source = path.read_text(encoding="utf-8")
    dialect = tailrace.detect(source)
    assert (dialect.name if dialect else "none") == load_dialect_index()[path.name]
    if dialect:
        assert resolve_dialect(load_corpus_template(path.stem), None).dialect == dialect
        built_in = tailrace.get_dialect(dialect.name)
        assert set(dialect.calls) == set(built_in.calls)
        assert replace(dialect, calls=built_in.calls) == built_in


@pytest.mark.parametrize("name", [None, "mistral", "ministral"])
def test_call_is_written_in_template_version_of_dialect(name):
    older = '[TOOL_CALLS][{"name": "{{ name }}", "arguments": {{ arguments | tojson }}, "id": "abcdefghi"}]'
    dialect = resolve_dialect(ChatTemplate(build_template(older)), name).dialect
    assert dialect == tailrace.detect(build_template(older))
    assert (dialect.name, get_call_prefill(dialect, "f")) == ("mistral", '[TOOL_CALLS][{"name": "f", "arguments":')


def test_detection_uses_rendered_output_not_source():
    source = "{# [TOOL_CALLS] <function= #}" + build_template(
        HERMES_CALL.replace("<tool_call>", "{{ '<tool' ~ '_call>' }}")
    )
    assert tailrace.detect(source).name == "hermes"


def test_template_that_only_describes_calls_is_detected_by_instructions():
    assert tailrace.detect("Call with <tool_call>JSON</tool_call>." + build_template("")).name == "hermes"


def test_tools_on_system_message_are_a_signature():
    listing = "{% if messages[0].tools %}<|tool|>{{ messages[0].tools }}<|/tool|>{% endif %}"
    dialect = tailrace.detect(listing + build_template("", thinking=""))
    assert dialect.name == "phi4-mini"
    assert get_call_prefill(dialect, "f").startswith("<|tool_call|>[")  # `functools` needs a prompt that asks for it


def test_lfm_is_detected_by_unmarked_tool_list():
    listing = "{% if tools %}<|im_start|>system\nList of tools: {{ tools | tojson }}<|im_end|>{% endif %}"
    assert tailrace.detect(listing + build_template("")).name == "lfm2"


def test_a_template_that_queues_its_call_ids_is_detected():
    call = (
        "{% set _ = waiting.append(call.id) %}<|tool_call_begin|>{{ waiting.pop(0) }}"
        "<|tool_call_argument_begin|>{{ arguments | tojson }}<|tool_call_end|>"
    )
    source = "{% set waiting = [] %}" + build_template(
        call, "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
    )
    assert tailrace.detect(source).name == "kimi-k2"


@pytest.mark.parametrize(
    "source", ["", "{{ broken", build_template(""), build_template(HERMES_CALL.replace("tool_call", "act"))]
)
def test_unknown_template_is_not_detected(source):
    assert tailrace.detect(source) is None


def test_a_fine_tune_keeps_its_own_reasoning_markers():
    resolution = resolve_dialect(ChatTemplate(build_template(HERMES_CALL)), None)
    assert (resolution.dialect.name, resolution.origin, resolution.warning) == ("hermes", "detected", None)
    assert parse_and_verify("<muse>Why</muse>So.", resolution.dialect).reasoning == "Why"
    assert tailrace.detect(build_template(HERMES_CALL)) == resolution.dialect
    assert resolve_dialect(ChatTemplate(build_template(HERMES_CALL)), "hermes").dialect == resolution.dialect


def test_named_dialect_takes_precedence_with_warning():
    resolution = resolve_dialect(ChatTemplate(build_template(HERMES_CALL)), "glm47")
    assert (resolution.dialect.name, resolution.origin) == ("glm", "named")
    assert "the template writes hermes" in resolution.warning


def test_server_falls_back_to_inference_with_warning():
    resolution = resolve_dialect(ChatTemplate(build_template(HERMES_CALL.replace("tool_call", "act"))), None)
    assert (resolution.origin, "learned" in resolution.warning) == ("learned", True)


def test_with_no_calls_reasoning_is_still_parsed():
    resolution = resolve_dialect(ChatTemplate(build_template("")), None)
    assert (resolution.origin, resolution.dialect.calls, "--dialect" in resolution.warning) == ("none", (), True)
    assert parse_and_verify("<muse>Why</muse>So.", resolution.dialect).content == "So."


@pytest.mark.parametrize("function", [tailrace.detect, tailrace.learn])
@pytest.mark.parametrize("name", ["Qwen/Qwen3-8B", "qwen3:8b", "./chat_template.jinja"])
def test_model_name_is_rejected_as_template(function, name):
    with pytest.raises(ValueError, match="looks like a model's name"):
        function(name)
