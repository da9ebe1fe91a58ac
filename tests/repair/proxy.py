"""tailrace as a proxy for a chat upstream, with the official SDKs as its clients."""

from contextlib import contextmanager

import anthropic
import openai

from tailrace.asgi import create_app
from tailrace.server.http_server import serve_in_background
from tests.http_client import Client
from tests.parser_helpers import TOOLS

KEY = "sk-upstream-0123456789"
HELLO = [{"role": "user", "content": "Tides?"}]
FUNCTIONS = [tool["function"] for tool in TOOLS]
ANTHROPIC_TOOLS = [{"name": each["name"], "input_schema": each["parameters"]} for each in FUNCTIONS]
FLAT_TOOLS = [{"type": "function", **each} for each in FUNCTIONS]


class ProxyClient(Client):
    def __init__(self, origin):
        super().__init__(f"{origin}/v1")
        self.origin = origin
        self.anthropic = anthropic.Anthropic(base_url=origin, api_key="clients-own", max_retries=0)

    def chat(self, **fields):
        return self.sdk.chat.completions.create(**{"model": "m", "messages": HELLO, "tools": TOOLS} | fields)

    def message(self, *, stream=False, **fields):
        fields = {"model": "m", "messages": HELLO, "tools": ANTHROPIC_TOOLS, "max_tokens": 99} | fields
        if not stream:
            return self.anthropic.messages.create(**fields)
        with self.anthropic.messages.stream(**fields) as events:
            return events.get_final_message()

    def response(self, *, stream=False, **fields):
        fields = {"model": "m", "input": HELLO, "tools": FLAT_TOOLS} | fields
        if not stream:
            return self.sdk.responses.create(**fields)
        with self.sdk.responses.stream(**fields) as events:
            return list(events)[-1].response


API_ERRORS = (openai.APIError, anthropic.APIError)


@contextmanager
def run_tailrace_proxy(url, **options):
    with serve_in_background(create_app(upstream=url, **{"upstream_kind": "chat"} | options)) as origin:
        proxy_client = ProxyClient(origin)
        with proxy_client.sdk, proxy_client.anthropic:
            yield proxy_client
