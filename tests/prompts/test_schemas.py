"""With any template, the prompt contains every name, enum value and description of the tools."""

import copy
import json
import re

import pytest

from tailrace.dialects.registry import get_dialect
from tailrace.prompts import tool_definition_renderer
from tailrace.prompts.conversation import Conversation
from tailrace.prompts.renderer import PromptRenderer
from tailrace.prompts.schema_simplifier import format_schema, simplify_schema
from tailrace.templates.probes import TemplateProber
from tailrace.templates.template import ChatTemplate
from tests.corpus import parametrize_corpus_files
from tests.corpus_templates import load_corpus_template
from tests.prompts.samples import (
    build_template_source,
    make_system_message,
    make_tool,
    make_user_message,
    reject_if,
    render_prompt,
)
from tests.prompts.schema_samples import SCHEMAS, make_object_schema, make_string_schema
from tests.prompts.test_every_template import get_renderer

SENTINEL_PATTERN = re.compile(r"kept_[a-z_]+|700\d")
MESSAGES = make_system_message("Be brief."), make_user_message("Book it.")


def build_tool_template(parameter):
    """Build a template that renders each tool's name and description, and `parameter` for each parameter `p`."""
    parameters = "{% for name, p in t.function.parameters.properties.items() %}" + parameter + "{% endfor %}"
    return build_template_source(
        tools="{% for t in tools or [] %}{{ t.function.name }}: {{ t.function.description }}"
        + parameters
        + "{% endfor %}"
    )


FLAT_TEMPLATE = build_tool_template("|{{ name }} {{ p.type }} {{ p.description }}")


def render_parameters(template, parameters):
    return render_prompt(
        template, make_user_message("Hi"), tools=(make_tool(parameters=parameters),)
    ).text.removesuffix("<user>Hi")


@pytest.mark.sweep
@pytest.mark.parametrize("path", parametrize_corpus_files("templates/*.jinja"))
def test_schemas_are_fully_rendered_and_rewritten_only_if_needed(path):
    template = load_corpus_template(path.stem)
    chat = [{"role": message.role, "content": message.content} for message in MESSAGES]
    for name, schema in SCHEMAS.items():
        tools = (make_tool(parameters=schema),)
        sentinels = set(SENTINEL_PATTERN.findall(json.dumps(schema)))
        prompt = get_renderer(path).render(Conversation(MESSAGES, tools)).text
        assert sentinels <= set(SENTINEL_PATTERN.findall(prompt)), name
        direct_output = TemplateProber(template, template.capabilities.message_format, tools).render(chat)
        if (
            sentinels <= set(SENTINEL_PATTERN.findall(direct_output)) and name != "pointer to a sibling"
        ):  # its text occurs in the sibling
            assert prompt == direct_output, name


@pytest.mark.parametrize("name", SCHEMAS)
@pytest.mark.parametrize(
    "template",
    [FLAT_TEMPLATE, build_tool_template("|{{ name }}"), build_tool_template("")],
    ids=["flat", "names", "nothing"],
)
def test_schema_is_fully_rendered_and_not_mutated(template, name):
    schema = copy.deepcopy(SCHEMAS[name])
    assert set(SENTINEL_PATTERN.findall(render_parameters(template, schema))) == set(
        SENTINEL_PATTERN.findall(json.dumps(schema))
    )
    assert schema == SCHEMAS[name]


@pytest.mark.parametrize(
    ("parameter", "expected"),
    [
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "integer "),
        ({"$ref": "#/$defs/Count"}, "integer "),
        ({"type": "integer", "enum": [1, 2], "description": "Deck."}, "integer Deck. One of: 1 | 2"),
        ({"type": "array", "items": {"type": "boolean"}}, "array Form: array of boolean"),
        (make_object_schema(to=make_string_schema("Where.")), "object Form: {to: string (Where.)}"),
        ({"$ref": "#"}, "object Has the same form as the arguments."),
        ({"$ref": "other.json"}, "object Defined at other.json."),
        ({"anyOf": [{"type": "integer"}, {"const": "all"}]}, 'integer One of: integer | "all".'),
    ],
)
def test_omitted_keywords_move_to_parameter_description(parameter, expected):
    schema = {**make_object_schema(a=parameter), "$defs": {"Count": {"type": "integer"}}}
    assert render_parameters(FLAT_TEMPLATE, schema) == f"weather: A tool.|a {expected}"


def test_omitted_parameter_moves_to_tool_description():
    skipping = build_tool_template("{% if name != 'type' %}|{{ name }} type={{ p.type }}{% endif %}")
    schema = make_object_schema(type={"type": "integer"}, size={"type": "number"})
    assert render_parameters(skipping, schema) == "weather: A tool. Parameters: {type: integer}|size type=number"


def test_omitted_name_is_detected_despite_duplicate_elsewhere():
    schema = make_object_schema(id={"type": "string"}, row=make_object_schema(id={"type": "string"}))
    assert render_parameters(FLAT_TEMPLATE, schema) == "weather: A tool.|id string |row object Form: {id: string}"


def test_rejected_parameters_move_to_tool_description():
    rejecting = build_tool_template(reject_if("p.type == 'number'") + "|{{ name }}")
    assert (
        render_parameters(rejecting, make_object_schema(size={"type": "number"}))
        == "weather: A tool. Parameters: {size: number}"
    )


@pytest.mark.parametrize(
    "keyword",
    [
        "type",
        "properties",
        "required",
        "items",
        "enum",
        "anyOf",
        "allOf",
        "$ref",
        "$defs",
        "not",
        "patternProperties",
        "description",
    ],
)
@pytest.mark.parametrize("value", [None, True, 3, "x", [], [3, None, [{}]], {}, {"a": 3}], ids=repr)
def test_a_malformed_schema_still_renders(keyword, value):
    malformed = {keyword: value}
    schema = {
        **make_object_schema(a=malformed, b={"oneOf": [malformed, make_object_schema(kept_c=malformed)]}),
        "allOf": [malformed],
    }
    assert "kept_c" in render_parameters(FLAT_TEMPLATE, schema)


def test_exponential_references_have_bounded_expansion():
    definitions = {
        f"D{n}": make_object_schema(a={"$ref": f"#/$defs/D{n + 1}"}, b={"$ref": f"#/$defs/D{n + 1}"}) for n in range(40)
    }
    formatted = format_schema(
        simplify_schema({"$ref": "#/$defs/D0", "$defs": {**definitions, "D40": make_string_schema("The last.")}})
    )
    assert "The last." in formatted
    assert "Has the same form as a.a." in formatted
    assert len(formatted) < 100_000


def test_deep_reference_chain_falls_back_to_system_message():
    definitions = {f"D{n}": make_object_schema(a={"$ref": f"#/$defs/D{n + 1}"}) for n in range(1000)}
    prompt = render_parameters(
        FLAT_TEMPLATE, {"$ref": "#/$defs/D0", "$defs": {**definitions, "D1000": make_string_schema("The last.")}}
    )
    assert prompt.startswith("<system>You can call these tools")
    assert "The last." in prompt


class CountingTemplate(ChatTemplate):
    render_count = 0

    def render(self, *arguments, **variables):
        self.render_count += 1
        return super().render(*arguments, **variables)


def count_second_request_renderings(tools):
    template = CountingTemplate(FLAT_TEMPLATE)
    renderer = PromptRenderer(template, get_dialect("hermes"), None)
    first = renderer.render(Conversation(MESSAGES, tools))
    template.render_count = 0
    assert renderer.render(Conversation(MESSAGES, copy.deepcopy(tools))) == first
    return template.render_count


def test_tools_are_probed_once_while_they_fit_in_the_cache(monkeypatch):
    tools = tuple(make_tool(f"tool_{n}", parameters=SCHEMAS["reference"]) for n in range(50))
    assert count_second_request_renderings(tools) == 1
    monkeypatch.setattr(tool_definition_renderer, "_CACHE_CHARS", 5_000)
    assert count_second_request_renderings(tools) > 50
