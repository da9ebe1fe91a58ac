"""A mock of llama-server in router mode, whose models can be added, broken and delayed while it runs."""

import asyncio
import threading
from collections import Counter

from aiohttp import web

from tests.tiny_models import END
from tests.upstream import fake_model, mocks
from tests.upstream.mock import encode_sse, open_stream

HERMES_TEMPLATE = fake_model.TEMPLATE
# A template with reasoning, and with call arguments as tags.
QWEN_TEMPLATE = HERMES_TEMPLATE.replace(
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n',
    "<function={{ call.function.name }}>\n{% for key, value in call.function.arguments | items %}"
    "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>\n",
).replace("assistant: {% endif %}", "assistant: <think>\n{% endif %}")
INVALID_TEMPLATE = "{% if %}"
EMBEDDING_ONLY = None


class MockRouter(mocks.LlamaCpp):
    def __init__(self, templates, key=None):
        super().__init__(key)
        self.templates = dict(templates)
        self.load_counts = Counter()
        self.load_allowed = threading.Event()
        self.load_allowed.set()
        self.proxied_requests = []  # path, body and headers of each request on a pass-through route
        self.routes["/v1/models"] = lambda _: {"data": [self._make_entry(name) for name in self.templates]}

    def _make_entry(self, name):
        flags = ["llama-server", *(["--embeddings"] if self.templates[name] is EMBEDDING_ONLY else [])]
        sizes = {"meta": {"n_vocab": fake_model.TOKENIZER.get_vocab_size()}}
        return {"id": name, "aliases": [name.upper()], "owned_by": self.kind, "status": {"args": flags}, **sizes}

    async def _handle_request(self, request):
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            return await super()._handle_request(request)
        if request.path == "/props":
            return await self._handle_props(request.query["model"])
        if request.path in self.routes or request.path == self.route:
            return await super()._handle_request(request)
        body = await request.json() if request.body_exists else None
        self.proxied_requests.append((request.path_qs, body, dict(request.headers)))
        if self._scripts:
            try:
                return await self._scripts.popleft()(request)
            except (asyncio.CancelledError, ConnectionError):
                self.disconnected.set()
                raise
        return web.json_response({"object": "list", "model": body["model"], "data": [{"index": 0, "embedding": [0.5]}]})

    async def _handle_props(self, name):
        self.load_counts[name] += 1
        await asyncio.to_thread(self.load_allowed.wait, 30)
        template = {"chat_template": self.templates[name], "bos_token": fake_model.BOS, "eos_token": END}
        return web.json_response({**template, "default_generation_settings": {"n_ctx": fake_model.CONTEXT}})


def make_stream_script(event, *, then):
    """Return a script that sends one event, and then stalls (`silent`) or resets the connection (`breaks`)."""

    async def handle_request(request):
        response = await open_stream(request)
        await response.write(encode_sse(event))
        if then == "silent":
            await asyncio.Event().wait()
        request.transport.close()
        return response

    return handle_request


def make_response_script(status, body, **headers):
    async def handle_request(_):
        return web.Response(status=status, text=body, headers=headers)

    return handle_request
