"""How output constraints are sent to a mock of each type of upstream."""

import json

import openai
import pytest

from tests.http_client import TIDE_CALL, TIDE_TOOL, parametrize_stream, summarize_completion
from tests.upstream import mocks
from tests.upstream.fake_model import CONTEXT, decode_ids
from tests.upstream.mock import MockOutput

STRICT_TOOL = {"type": "function", "function": TIDE_TOOL["function"] | {"strict": True}}
OTHER_TOOL = {"type": "function", "function": {"name": "tide"}}
PATTERN_SCHEMA = {"type": "object", "properties": {"port": {"type": "string", "pattern": "^O"}}}
CONSTRAINT_FIELDS = {"structured_outputs", "ebnf", "grammar", "guided_grammar", "json_schema", "guided_json", "format"}


class GrammarTensorFold(mocks.TensorFold):
    def get_default_routes(self):
        model_list = mocks.make_model_list(self.kind, context_length=CONTEXT, capabilities={"structures": True})
        return super().get_default_routes() | {"/v1/models": model_list}


GRAMMAR_FIELDS = [
    (mocks.Vllm, "structured_outputs.structural_tag"),
    (mocks.SGLang, "ebnf"),
    (mocks.LlamaCpp, "grammar"),
    (GrammarTensorFold, "guided_grammar"),
]
with_no_grammar = pytest.mark.parametrize("kind", [mocks.Ollama, mocks.VllmMlx, mocks.TensorFold])


def make_response_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "port", "schema": schema}}}


def get_sent_constraints(client):
    """Return the constraint fields of the last request, keyed by dotted path."""
    sent = {name: value for name, value in client.engine.received[-1].body.items() if name in CONSTRAINT_FIELDS}
    return {f"structured_outputs.{name}": value for name, value in sent.pop("structured_outputs", {}).items()} | sent


def get_notice_kinds(reply):
    return [notice["kind"] for notice in reply.to_dict().get("tailrace", {}).get("notices", ())]


@pytest.mark.parametrize("kind", mocks.MOCKS)
def test_unconstrained_request_sends_no_constraint_field(serve_mock, kind):
    client = serve_mock(kind())
    client.run_script("Ebb", stream=False, tools=[TIDE_TOOL])
    assert get_sent_constraints(client) == {}


@pytest.mark.parametrize(("kind", "field"), GRAMMAR_FIELDS)
def test_grammar_is_sent_in_server_specific_field(serve_mock, kind, field):
    client = serve_mock(kind())
    reply = client.run_script(TIDE_CALL, stream=False, tools=[TIDE_TOOL], tool_choice="required")
    ((sent_field, grammar),) = get_sent_constraints(client).items()
    if kind is mocks.Vllm:
        grammar = json.loads(grammar)["format"]["grammar"]
    assert (sent_field, grammar.startswith("root ::="), "tide_table" in grammar) == (field, True, True)
    assert (summarize_completion(reply).finish_reason, get_notice_kinds(reply)) == ("tool_calls", [])


@pytest.mark.parametrize(
    ("kind", "sent"),
    [
        (mocks.Ollama, {"format": PATTERN_SCHEMA}),
        (mocks.TensorFold, {"guided_json": PATTERN_SCHEMA}),
    ],
)
def test_without_grammar_response_format_is_sent_as_schema(serve_mock, kind, sent):
    client = serve_mock(kind())
    assert (
        summarize_completion(
            client.run_script('{"port": "Oban"}', stream=False, **make_response_format(PATTERN_SCHEMA))
        ).content
        == '{"port": "Oban"}'
    )
    assert get_sent_constraints(client) == sent


@pytest.mark.parametrize(
    ("kind", "tools", "cause"),
    [(mocks.VllmMlx, [], "vllm-mlx"), (mocks.Ollama, [TIDE_TOOL], "ollama.*tools")],
)
def test_unenforceable_response_format_is_rejected_with_reason(serve_mock, kind, tools, cause):
    client = serve_mock(kind())
    with pytest.raises(openai.BadRequestError, match=cause) as error_info:
        client.create_completion(stream=True, tools=tools, **make_response_format(PATTERN_SCHEMA))
    assert (error_info.value.param, client.engine.received) == ("response_format", [])


@with_no_grammar
@parametrize_stream
def test_without_grammar_call_is_forced_by_prefill(serve_mock, kind, stream):
    client = serve_mock(kind())
    head, brace, rest = TIDE_CALL.partition(" {")
    reply = client.run_script(brace + rest, stream=stream, tools=[TIDE_TOOL], tool_choice="required")
    assert decode_ids(client.engine.received[0].ids).endswith(f"assistant: {head}")
    assert summarize_completion(reply) == (None, None, [("tide_table", '{"port": "Oban"}')], "tool_calls")
    assert stream or get_notice_kinds(reply) == ["not_enforced"]


@pytest.mark.parametrize(("kind", "field"), [(mocks.Ollama, "format"), (mocks.TensorFold, "guided_json")])
@parametrize_stream
def test_without_grammar_schema_field_selects_tool(serve_mock, kind, field, stream):
    client = serve_mock(kind())
    head, brace, rest = TIDE_CALL.partition(" {")
    client.engine.add(MockOutput('"tide_table"'))
    reply = client.run_script(brace + rest, stream=stream, tools=[OTHER_TOOL, TIDE_TOOL], tool_choice="required")
    name_request, call_request = client.engine.received
    assert decode_ids(name_request.ids).endswith('{"name": ')
    assert name_request.body[field] == {"type": "string", "enum": ["tide", "tide_table"]}
    assert (decode_ids(call_request.ids).endswith(f"assistant: {head}"), get_sent_constraints(client)) == (True, {})
    assert summarize_completion(reply) == (None, None, [("tide_table", '{"port": "Oban"}')], "tool_calls")


@pytest.mark.parametrize("answer", ['"hello"', "Ebb", "[]"])
def test_ignored_schema_field_falls_back_to_unconstrained_tool_name(serve_mock, answer):
    client = serve_mock(mocks.Ollama())
    client.engine.add(MockOutput(answer))
    rest = TIDE_CALL[TIDE_CALL.index("tide_table") :]
    reply = client.run_script(rest, stream=False, tools=[OTHER_TOOL, TIDE_TOOL], tool_choice="required")
    assert summarize_completion(reply) == (None, None, [("tide_table", '{"port": "Oban"}')], "tool_calls")


def test_rejected_schema_field_falls_back_to_unconstrained_tool_name(serve_mock):
    class RejectingTensorFold(mocks.TensorFold):
        def get_rejection(self, body, ids):
            return (
                (400, self.make_error("no structures")) if "guided_json" in body else super().get_rejection(body, ids)
            )

    client = serve_mock(RejectingTensorFold())
    client.engine.add(MockOutput("unused"))
    rest = TIDE_CALL[TIDE_CALL.index("tide_table") :]
    reply = client.run_script(rest, stream=True, tools=[OTHER_TOOL, TIDE_TOOL], tool_choice="required")
    assert summarize_completion(reply) == (None, None, [("tide_table", '{"port": "Oban"}')], "tool_calls")


@with_no_grammar
def test_without_grammar_strict_gives_not_enforced_notice(serve_mock, kind):
    client = serve_mock(kind())
    reply = client.run_script("Ebb", stream=False, tools=[STRICT_TOOL])
    assert (summarize_completion(reply).content, get_notice_kinds(reply), get_sent_constraints(client)) == (
        "Ebb",
        ["not_enforced"],
        {},
    )


@pytest.mark.parametrize("kind", mocks.MOCKS)
def test_thinking_budget_cancels_upstream_and_requests_answer(serve_mock, kind):
    client = serve_mock(kind())
    client.engine.add(MockOutput("<think>Hm", "silence"))
    reply = client.run_script("Ebb", stream=False, extra_body={"thinking_token_budget": len("<think>Hm")})
    assert summarize_completion(reply) == ("Ebb", "Hm", [], "stop")
    assert client.engine.disconnected.wait(30)
    assert decode_ids(client.engine.received[1].ids).rstrip().endswith("</think>")
