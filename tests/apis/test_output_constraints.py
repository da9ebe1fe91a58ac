"""Tests that each API's output constraints reach the engine as a grammar."""

import json
from contextlib import contextmanager

import pytest

from tailrace.models.model import Defaults
from tailrace.testing import Script, ScriptedEngine
from tests.apis.messages.client import MessagesClient, get_blocks
from tests.http_client import HELLO, parametrize_stream, summarize_completion
from tests.responses_client import HARBOUR_NAMESPACE_TOOL, PATCH_CUSTOM_TOOL, create_response, summarize_items
from tests.server.harness import run_test_server
from tests.structured_output.byte_vocabulary import ByteVocabulary

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
DAYS = {"type": "object", "properties": {"days": {"type": "integer"}}, "required": ["days"]}
BYTE_VOCABULARY = ByteVocabulary(())


def format_call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


OUTPUTS = {
    "prose": "Ebb",
    "tide": format_call("tide", days=2),
    "tide twice": format_call("tide", days=2) * 2,
    "bad tide": format_call("tide", days="two"),
    "moon": format_call("moon", days=2),
    "bad moon": format_call("moon", days="two"),
    "days": '{"days": 2}',
    "object": '{"weeks": 2}',
}
TEXT_OUTPUTS = {"prose", "days", "object"}


class JobRecordingEngine(ScriptedEngine):
    def generate(self, job):
        self.job = job
        return super().generate(job)


@contextmanager
def serve_job_recorder(**fields):
    with run_test_server(JobRecordingEngine(), context_length=10_000, **fields) as client:
        yield client


@pytest.fixture(scope="module")
def client():
    with serve_job_recorder() as client:
        yield client


def build_tools(path, **tide_fields):
    functions = [{"name": "tide", "parameters": DAYS, **tide_fields}, {"name": "moon", "parameters": DAYS}]
    if path == MESSAGES:
        return [{"input_schema": function.pop("parameters"), **function} for function in functions]
    return [{"type": "function", **({"function": function} if path == CHAT else function)} for function in functions]


def send_request(client, path, fields):
    body = {"input" if path == RESPONSES else "messages": HELLO, "tools": build_tools(path), **fields}
    status, reply = client.send_request(body, path=path)
    return status, json.loads(reply)


def get_allowed_outputs(client, path, fields, outputs=OUTPUTS):
    """Return the names of the outputs that the request's grammar accepts."""
    client.engine.add(Script("", end="length"))  # a finished reply would be validated against the constraint
    status, reply = send_request(client, path, fields)
    assert (status, reply.get("tailrace")) == (200, None), reply
    grammar = client.engine.job.grammar
    return {
        name
        for name, text in outputs.items()
        if not grammar or BYTE_VOCABULARY.find_rejected_suffix(grammar, text) is None
    }


def build_chat_allowed_tools(mode, *tools):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


def build_responses_allowed_tools(mode, *tools):
    return {"type": "allowed_tools", "mode": mode, "tools": tools}


CHAT_TIDE, FLAT_TIDE = {"type": "function", "function": {"name": "tide"}}, {"type": "function", "name": "tide"}
SCHEMA_FORMAT = {"type": "json_schema", "name": "days", "schema": DAYS}


@pytest.mark.parametrize(
    ("path", "choice", "outputs"),
    [
        (CHAT, "auto", set(OUTPUTS)),
        (CHAT, "required", {"tide", "tide twice", "moon"}),
        (CHAT, CHAT_TIDE, {"tide"}),
        (CHAT, build_chat_allowed_tools("required", CHAT_TIDE), {"tide", "tide twice"}),
        (CHAT, build_chat_allowed_tools("auto", CHAT_TIDE), {"tide", "tide twice", "bad tide", *TEXT_OUTPUTS}),
        (CHAT, build_chat_allowed_tools("auto"), set(OUTPUTS)),  # all of it as content
        (RESPONSES, "required", {"tide", "tide twice", "moon"}),
        (RESPONSES, FLAT_TIDE, {"tide"}),
        (
            RESPONSES,
            build_responses_allowed_tools("required", FLAT_TIDE, {"type": "web_search"}),
            {"tide", "tide twice"},
        ),
        (
            RESPONSES,
            build_responses_allowed_tools("auto", FLAT_TIDE),
            {"tide", "tide twice", "bad tide", *TEXT_OUTPUTS},
        ),
        (MESSAGES, {"type": "any"}, {"tide", "tide twice", "moon"}),
        (MESSAGES, {"type": "any", "disable_parallel_tool_use": True}, {"tide", "moon"}),
        (MESSAGES, {"type": "tool", "name": "tide"}, {"tide"}),
    ],
)
def test_tool_choice_constrains_output(client, path, choice, outputs):
    assert get_allowed_outputs(client, path, {"tool_choice": choice}) == outputs


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
def test_required_without_parallel_calls_allows_one_call(client, path):
    assert get_allowed_outputs(client, path, {"tool_choice": "required", "parallel_tool_calls": False}) == {
        "tide",
        "moon",
    }


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_strict_constrains_only_its_tool_unless_server_default(client, path):
    assert set(OUTPUTS) - get_allowed_outputs(client, path, {"tools": build_tools(path, strict=True)}) == {"bad tide"}
    with serve_job_recorder(defaults=Defaults(strict_tools=True)) as strict:
        assert set(OUTPUTS) - get_allowed_outputs(strict, path, {}) == {"bad tide", "bad moon"}


@pytest.mark.parametrize(
    ("choice", "outputs"),
    [
        ({"type": "custom", "name": "patch"}, {"patch"}),
        ({"type": "custom", "name": "patch", "namespace": "harbour"}, {"harbour patch"}),
        ({"type": "function", "name": "tide_table"}, {"harbour tide"}),
        (
            build_responses_allowed_tools("required", {"type": "namespace", "name": "harbour"}),
            {"harbour patch", "harbour tide"},
        ),
    ],
)
def test_responses_tool_choice_resolves_namespaced_and_custom_tools(client, choice, outputs):
    calls = {
        "patch": format_call("patch", input="+"),
        "harbour patch": format_call("harbour__patch", input="+"),
        "harbour tide": format_call("harbour__tide_table", port="Oban"),
    }
    assert (
        get_allowed_outputs(
            client, RESPONSES, {"tools": [PATCH_CUSTOM_TOOL, HARBOUR_NAMESPACE_TOOL], "tool_choice": choice}, calls
        )
        == outputs
    )


@parametrize_stream
def test_responses_echoes_tool_choice(client, stream):
    response = create_response(
        client, OUTPUTS["tide"], stream=stream, tools=build_tools(RESPONSES), tool_choice=FLAT_TIDE
    )
    assert (response.tool_choice.to_dict(), response.parallel_tool_calls) == (FLAT_TIDE, True)


@pytest.mark.parametrize(
    ("path", "fields", "outputs"),
    [
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"name": "d", "schema": DAYS}}}, {"days"}),
        (CHAT, {"response_format": {"type": "json_object"}}, {"days", "object"}),
        (CHAT, {"response_format": {"type": "json_object", "schema": DAYS}}, {"days"}),
        (CHAT, {"structured_outputs": {"json": DAYS, "regex": None, "disable_any_whitespace": False}}, {"days"}),
        (RESPONSES, {"text": {"format": SCHEMA_FORMAT}}, {"days"}),
        (RESPONSES, {"text": {"format": {"type": "json_object"}}}, {"days", "object"}),
        (RESPONSES, {"text": {"format": {"type": "text"}}}, set(OUTPUTS)),
        (RESPONSES, {"structured_outputs": {"json": json.dumps(DAYS)}}, {"days"}),
        (MESSAGES, {"output_config": {"format": SCHEMA_FORMAT}}, {"days"}),
        (MESSAGES, {"output_format": SCHEMA_FORMAT}, {"days"}),
        (MESSAGES, {"structured_outputs": {"json_object": True}}, {"days", "object"}),
    ],
)
def test_json_format_with_and_without_tools(client, path, fields, outputs):
    assert get_allowed_outputs(client, path, {**fields, "tools": []}) == outputs
    assert get_allowed_outputs(client, path, fields) == outputs | (set(OUTPUTS) - TEXT_OUTPUTS)


UNSATISFIABLE_FORMAT = {"type": "json_schema", "schema": {"enum": []}}


@pytest.mark.parametrize(
    ("path", "fields", "field"),
    [
        (CHAT, {"tool_choice": {"type": "function"}}, "tool_choice.function.name"),
        (CHAT, {"tool_choice": {"type": "function", "function": "tide"}}, "tool_choice.function"),
        (CHAT, {"tool_choice": {"type": "any"}}, "tool_choice.type"),
        (CHAT, {"tool_choice": {"type": "custom", "custom": {"name": "sun"}}}, "tool_choice"),
        (CHAT, {"tool_choice": {"type": "allowed_tools"}}, "tool_choice.allowed_tools"),
        (CHAT, {"tool_choice": build_chat_allowed_tools("none")}, "tool_choice.allowed_tools.mode"),
        (
            CHAT,
            {"tool_choice": build_chat_allowed_tools("auto", FLAT_TIDE)},
            "tool_choice.allowed_tools.tools[0].function.name",
        ),
        (CHAT, {"tool_choice": build_chat_allowed_tools("required")}, "tool_choice"),
        (CHAT, {"response_format": SCHEMA_FORMAT}, "response_format.json_schema"),
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": {}}}, "response_format.json_schema.schema"),
        (CHAT, {"structured_outputs": {"choice": []}}, "structured_outputs.choice"),
        (CHAT, {"structured_outputs": {"json": "{"}}, "structured_outputs.json"),
        (CHAT, {"structured_outputs": {"json": 3}}, "structured_outputs.json"),
        (CHAT, {"structured_outputs": {"json": DAYS}, "response_format": {"type": "json_object"}}, "response_format"),
        (RESPONSES, {"tool_choice": {"type": "function"}}, "tool_choice.name"),
        (RESPONSES, {"tool_choice": {"type": "web_search"}}, "tool_choice.type"),
        (RESPONSES, {"tool_choice": FLAT_TIDE | {"namespace": "sea"}}, "tool_choice"),
        (
            RESPONSES,
            {
                "tool_choice": PATCH_CUSTOM_TOOL,
                "tools": [HARBOUR_NAMESPACE_TOOL, HARBOUR_NAMESPACE_TOOL | {"name": "sea"}],
            },
            "tool_choice.namespace",
        ),
        (RESPONSES, {"text": {"format": {"type": "json_schema", "schema": []}}}, "text.format.schema"),
        (RESPONSES, {"text": {"format": UNSATISFIABLE_FORMAT}}, "text.format"),
        (MESSAGES, {"tool_choice": {"type": "tool", "name": "sun"}}, "tool_choice"),
        (MESSAGES, {"tool_choice": {"type": "any"}, "tools": []}, "tool_choice"),
        (MESSAGES, {"output_format": {"type": "yaml"}}, "output_format.type"),
        (MESSAGES, {"output_config": {"format": UNSATISFIABLE_FORMAT}}, "output_config.format"),
    ],
)
def test_invalid_constraint_names_field(client, path, fields, field):
    status, reply = send_request(client, path, fields | {"stream": True})
    assert (status, reply["error"]["param"]) == (400, field)
    assert field in reply["error"]["message"]


BUDGET = len("<think>Ebb or")


def queue_long_reasoning(client):
    client.engine.add(Script(["<think>", "Ebb", " or", " flow", " or ebb"]), "Flow.")


@parametrize_stream
@pytest.mark.parametrize(
    "fields",
    [
        {"thinking_token_budget": BUDGET},
        {"thinking_budget": BUDGET, "thinking_token_budget": 1000},
        {"thinking": {"budget_tokens": BUDGET}},
        {"reasoning": {"max_tokens": BUDGET}},
    ],
)
def test_reasoning_budget_on_chat(client, stream, fields):
    queue_long_reasoning(client)
    reply = client.create_completion(stream=stream, extra_body=fields)
    assert summarize_completion(reply) == ("Flow.", "Ebb or", [], "stop")
    assert "tailrace" not in reply.to_dict()


@parametrize_stream
def test_reasoning_budget_on_responses(client, stream):
    queue_long_reasoning(client)
    response = create_response(client, stream=stream, reasoning={"max_tokens": BUDGET})
    assert summarize_items(response) == [("reasoning", "Ebb or", "completed"), ("message", "Flow.", "completed")]


@parametrize_stream
def test_reasoning_budget_on_messages(client, stream):
    queue_long_reasoning(client)
    thinking = {"type": "enabled", "budget_tokens": BUDGET}
    message = MessagesClient(client.base_url).create_message(stream=stream, thinking=thinking)
    assert (get_blocks(message), message.stop_reason) == ([("thinking", "Ebb or"), ("text", "Flow.")], "end_turn")


@pytest.mark.parametrize("invalid_budget", [-1, 2.5, "many", True, {}])
@pytest.mark.parametrize(
    ("path", "field"),
    [(CHAT, "reasoning.max_tokens"), (RESPONSES, "reasoning.max_tokens"), (MESSAGES, "thinking.budget_tokens")],
)
def test_invalid_reasoning_budget_is_reported(client, path, field, invalid_budget):
    outer, inner = field.split(".")
    client.engine.add("<think>Ebb or flow</think>Flow.")
    status, reply = send_request(client, path, {outer: {inner: invalid_budget}})
    message = f"The budget in {field} is not a count of tokens, so it had no effect."
    assert (status, reply["tailrace"]["notices"]) == (200, [{"kind": "not_applied", "raw": field, "message": message}])
