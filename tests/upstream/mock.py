"""The base of the mock upstreams: a server on a thread, a request log, and scripted output."""

import asyncio
import json
import threading
from collections import deque
from dataclasses import dataclass
from http import HTTPStatus
from typing import NamedTuple

from aiohttp import web

from tests.tiny_models import END
from tests.upstream import fake_model
from tests.upstream.fake_model import CONTEXT, CONTROL_TOKENS


@dataclass
class MockOutput:
    """Text that the model generates, and how the stream then ends.

    `then` is `end` (the end token), `error` (an error event), `close` (a clean EOF), `break` (a reset) or `silence`.
    """

    text: str
    then: str = "end"


class ReceivedRequest(NamedTuple):
    body: dict
    headers: dict
    ids: list[int]  # the prompt's token ids


class MockUpstream:
    """An OpenAI completions server. Each script is a `MockOutput`, or an async request handler."""

    route = "/v1/completions"
    default_limit = 16
    server = "uvicorn"

    def __init__(self, key=None):
        self.key = key
        self._scripts = deque()
        self.received = []
        self.disconnected = threading.Event()
        self.routes = self.get_default_routes()

    def add(self, script):
        self._scripts.append(MockOutput(script) if isinstance(script, str) else script)

    def get_default_routes(self):
        """Return the response for each other path: JSON, or a function of the request's JSON."""
        return {}

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever)
        self._thread.start()
        self.port = 0
        self.start()
        self.url = f"http://127.0.0.1:{self.port}"
        return self

    def __exit__(self, *_):
        self.stop()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def start(self):
        async def start_server():
            self._runner = web.ServerRunner(
                web.Server(self._handle_request, handler_cancellation=True), shutdown_timeout=0.01
            )
            await self._runner.setup()
            await web.TCPSite(self._runner, "127.0.0.1", self.port).start()
            self.port = self._runner.addresses[0][1]

        asyncio.run_coroutine_threadsafe(start_server(), self._loop).result()

    def stop(self):
        if self._runner.sites:
            asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()

    async def _handle_request(self, request):
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            return web.json_response({"error": f"wrong key: {request.headers.get('Authorization')}"}, status=401)
        body = await request.json() if request.body_exists else {}
        if request.path == self.route and "prompt" in body:
            try:
                return await self._handle_completion(request, body)
            except (asyncio.CancelledError, ConnectionError):
                self.disconnected.set()
                raise asyncio.CancelledError from None
        if (route_response := self.routes.get(request.path)) is None:
            return web.json_response({"detail": "Not Found"}, status=404)
        if isinstance(route_response, HTTPStatus):
            return web.json_response({"error": {"message": route_response.phrase}}, status=route_response)
        return web.json_response(
            route_response(body) if callable(route_response) else route_response, headers={"Server": self.server}
        )

    async def _handle_completion(self, request, body):
        prompt = body["prompt"]
        ids = fake_model.encode_text(prompt, add_bos=True) if isinstance(prompt, str) else prompt
        self.received.append(
            ReceivedRequest(body, {name.lower(): value for name, value in request.headers.items()}, ids)
        )
        script = self._scripts.popleft()
        if callable(script):
            return await script(request)
        if rejection := self.get_rejection(body, ids):
            status, error = rejection
            return web.json_response(error, status=status)
        response = await open_stream(request)
        for event in self._generate_events(body, ids, script):
            await response.write(self.encode_event(event))
        if script.then == "silence":
            await asyncio.Event().wait()
        if script.then == "break":
            request.transport.close()
        return response

    def _generate_events(self, body, ids, output):
        if self.exceeds_context(body, ids):
            yield from [self.make_overflow_error(), *self.make_trailer()]
            return
        output_ids = fake_model.encode_text(output.text + (END if output.then == "end" else ""))
        for count, id in enumerate(output_ids, 1):
            token = fake_model.decode_ids([id])
            text = token if token not in CONTROL_TOKENS or self.should_keep_token(body, token) else ""
            if token == END or id in self.get_stop_ids(body):
                yield from _attach_token_id(
                    body, id, *self.make_final_events(body, text if self.emits_end_token(token) else "", "stop", count)
                )
                return
            if count == self.get_max_tokens(body):
                yield from _attach_token_id(body, id, *self.make_final_events(body, text, "length", count))
                return
            yield from _attach_token_id(body, id, self.make_token_event(body, text, count))
        if output.then == "error":
            yield from [self.make_error("the worker died"), *self.make_trailer()]
        elif output.then == "close":
            yield from self.make_trailer()

    # Overridden by each server type.

    def get_rejection(self, body, ids):
        return (400, self.make_overflow_error()) if self.exceeds_context(body, ids) else None

    def exceeds_context(self, body, ids):
        return len(ids) >= CONTEXT

    def get_max_tokens(self, body):
        return body.get("max_tokens") or self.default_limit

    def should_keep_token(self, body, token):
        return True

    def get_stop_ids(self, body):
        return ()

    def emits_end_token(self, token):
        return False

    def make_token_event(self, body, text, count):
        return make_chunk(text)

    def make_final_events(self, body, text, reason, count):
        last, counts = make_chunk(text, reason), make_usage(count)
        if body.get("stream_options", {}).get("include_usage"):
            return [last, {"choices": [], **counts}, *self.make_trailer()]
        return [last, *self.make_trailer()]

    def make_error(self, message):
        return {"error": {"message": message, "type": "server_error"}}

    def make_trailer(self):
        return ["[DONE]"]

    def encode_event(self, event):
        return encode_sse(event)


def _attach_token_id(body, id, event, *later_events):
    if body.get("return_token_ids"):
        event["choices"][0]["token_ids"] = [id]
    return [event, *later_events]


def make_chunk(text, reason=None):
    return {"object": "text_completion", "choices": [{"index": 0, "text": text, "finish_reason": reason}]}


def make_usage(count):
    return {"usage": {"completion_tokens": count, "prompt_tokens_details": {"cached_tokens": 7}}}


def encode_sse(event):
    return f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode()


async def open_stream(request):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    return response
