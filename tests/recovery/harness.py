"""Servers with default settings on both backends, and one summary of a reply on any API."""

import json
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from tailrace.backends.raw.backend import RawBackend
from tailrace.dialects.registry import get_dialect
from tailrace.server.app import create_app
from tailrace.server.http_server import serve_in_background
from tests.http_client import make_model
from tests.recovery.engines import QueueEngine
from tests.repair.proxy import ProxyClient, run_tailrace_proxy
from tests.repair.streams import CHUNK_METADATA, make_chunk, make_text_chunks
from tests.repair.upstream import ChatUpstream

CASES = [json.loads(line) for line in Path(__file__).with_name("cases.jsonl").read_bytes().splitlines()]
TOOLS = CASES[0]["tools"]
APIS = ("chat", "responses", "messages")
TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}\n{% endfor %}{% if add_generation_prompt %}[assistant]\n{% endif %}"  # noqa: E501


class Summary(NamedTuple):
    content: str
    calls: list[tuple[str, object]]
    notices: list[tuple[str, str]]
    is_truncated: bool
    output_tokens: int


def write_call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@contextmanager
def serve_raw(dialect="hermes", engine=None, **fields):
    engine = engine or QueueEngine()
    fields = {"context_length": 100_000, "capabilities": engine.capabilities} | fields
    model = make_model(engine, TEMPLATE, get_dialect(dialect), **fields)
    with serve_in_background(create_app(RawBackend(model))) as origin:
        client = ProxyClient(origin)
        client.engine = engine
        with client.sdk, client.anthropic:
            yield client


class QueueUpstream(ChatUpstream):
    """Answers each request with the next output: unparsed text, a pair of text and end reason, or chunks."""

    def queue_outputs(self, *outputs):
        self.jobs = []

        def build_reply(body):
            output = outputs[min(len(self.jobs), len(outputs) - 1)]
            self.jobs.append(body)
            if not isinstance(output, list):
                text, end = (output, "stop") if isinstance(output, str) else output
                output = [*make_text_chunks(text, chunk_size=40), make_chunk(end)]
            usage = {"prompt_tokens": 100 * len(self.jobs), "completion_tokens": 7, "total_tokens": 0}
            return [*output, CHUNK_METADATA | {"choices": [], "usage": usage}]

        self.reply = build_reply


@contextmanager
def serve_chat_upstream(dialect="hermes"):
    with QueueUpstream() as upstream, run_tailrace_proxy(upstream.url, dialect=dialect) as client:
        client.engine = upstream
        yield client


def request_reply(client, api="chat", *, stream=False, tools=TOOLS, max_tokens=20_000, **fields):
    functions = [tool["function"] for tool in tools]
    if api == "chat":
        return _request_chat_reply(client, stream, tools=tools, max_tokens=max_tokens, **fields)
    if api == "responses":
        tools = [{"type": "function", "strict": False, **function} for function in functions]
        reply = client.response(stream=stream, tools=tools, max_output_tokens=max_tokens, **fields)
        calls = [(item.name, json.loads(item.arguments)) for item in reply.output if item.type == "function_call"]
        is_truncated = reply.status == "incomplete"
        return Summary(reply.output_text, calls, _get_notices(reply), is_truncated, reply.usage.output_tokens)
    tools = [{"name": function["name"], "input_schema": function["parameters"]} for function in functions]
    reply = client.message(stream=stream, tools=tools, max_tokens=max_tokens, **fields)
    content = "".join(block.text for block in reply.content if block.type == "text")
    calls = [(block.name, block.input) for block in reply.content if block.type == "tool_use"]
    return Summary(content, calls, _get_notices(reply), reply.stop_reason == "max_tokens", reply.usage.output_tokens)


def _request_chat_reply(client, stream, **fields):
    reply = client.create_completion(stream=stream, **fields)
    [choice] = reply.choices
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or ()]
    assert (choice.finish_reason == "tool_calls") == bool(calls) or choice.finish_reason == "length"
    is_truncated = choice.finish_reason == "length"
    return Summary(
        choice.message.content or "", calls, _get_notices(reply), is_truncated, reply.usage.completion_tokens
    )


def _get_notices(reply):
    return [(notice["kind"], notice["raw"]) for notice in getattr(reply, "tailrace", {"notices": []})["notices"]]
