"""A lightweight mock of vLLM: it streams one word per token, at a fixed rate, until `max_tokens`."""

import asyncio
import json
from collections.abc import AsyncIterator

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

TOKEN_TEXT = " tide"


class FixedRateUpstream:
    def __init__(self, tokens_per_second: float) -> None:
        self.first_token_text = TOKEN_TEXT
        self.last_headers: dict[str, str] = {}
        self.app = Starlette(
            routes=[
                Route("/v1/models", self._list_models),
                Route("/v1/completions", self._create_completion, methods=["POST"]),
            ]
        )
        self._interval = 1 / tokens_per_second

    async def _list_models(self, _: Request) -> Response:
        model = {"id": "paced", "object": "model", "owned_by": "vllm", "max_model_len": 1_000_000}
        return JSONResponse({"object": "list", "data": [model]})

    async def _create_completion(self, request: Request) -> Response:
        self.last_headers = dict(request.headers)
        return StreamingResponse(
            self._stream_events((await request.json())["max_tokens"]), media_type="text/event-stream"
        )

    async def _stream_events(self, token_count: int) -> AsyncIterator[bytes]:
        yield _encode_token(self.first_token_text)
        token_event = _encode_token(TOKEN_TEXT)
        for _ in range(token_count - 1):
            await asyncio.sleep(self._interval)
            yield token_event
        yield _encode_event(choices=[{"index": 0, "text": "", "finish_reason": "length"}])
        yield _encode_event(
            choices=[], usage={"prompt_tokens": 1, "completion_tokens": token_count, "total_tokens": token_count + 1}
        )
        yield b"data: [DONE]\n\n"


def _encode_token(text: str) -> bytes:
    choice = {"index": 0, "text": text, "logprobs": None, "finish_reason": None, "stop_reason": None}
    return _encode_event(choices=[choice], usage=None)


def _encode_event(**fields: object) -> bytes:
    common_fields = {"id": f"cmpl-{'0' * 32}", "object": "text_completion", "created": 0, "model": "paced"}
    return f"data: {json.dumps(common_fields | fields)}\n\n".encode()
