"""A mock vLLM server that generates the workload in each prompt, one token per event, on its raw or chat route."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import msgspec
import uvloop
from aiohttp import web

from harness.workloads import CALL_PREFIX, CALL_SUFFIX, Workload
from tailrace.models.config import DEMO_MODEL
from tailrace.models.resolvers.huggingface import resolve_hf_files
from tailrace.server.http_server import create_listener, get_listener_url, raise_open_file_limit

TOKENIZER = resolve_hf_files(DEMO_MODEL).tokenizer
WORKLOAD_TOKENS = 200  # the workload is within this many tokens of the prompt's end
START_OF_TURN = "<|start_of_role|>"
CHUNK_FIELDS = {"id": f"cmpl-{'0' * 32}", "object": "text_completion", "created": 0, "model": "mock"}
DONE = b"data: [DONE]\n\n"
type EventEncoder = Callable[..., bytes]  # has the parameters of `encode_token_event`
FAILURE = {"error": {"message": "the engine died", "code": 500}}


async def list_models(_: web.Request) -> web.Response:
    model = {"id": "mock", "object": "model", "owned_by": "vllm", "max_model_len": 1_000_000}
    return web.json_response({"object": "list", "data": [model]})


async def get_health(_: web.Request) -> web.Response:
    return web.Response()


async def handle_completion(request: web.Request) -> web.StreamResponse:
    prompt = msgspec.json.decode(await request.read())["prompt"]
    workload = Workload.parse_from_prompt(
        prompt if isinstance(prompt, str) else TOKENIZER.decode(prompt[-WORKLOAD_TOKENS:])
    )
    if workload.turns and workload.turns != count_turns(prompt):
        return web.json_response(FAILURE, status=500)
    return await stream_workload(request, workload, partial(encode_token_event, has_ids=workload.has_ids))


async def handle_chat(request: web.Request) -> web.StreamResponse:
    """Stream the workload as content, so that a call is unparsed text."""
    workload = Workload.parse_from_prompt(msgspec.json.decode(await request.read())["messages"][-1]["content"])
    return await stream_workload(request, workload, encode_chat_event)


async def stream_workload(request: web.Request, workload: Workload, encode_token: EventEncoder) -> web.StreamResponse:
    if workload.fault == "refusal":
        return web.json_response(FAILURE, status=500)
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    with suppress(ConnectionError):  # a cancelled reply
        await response.prepare(request)
        await write_tokens(response, workload, encode_token)
        match workload.fault:
            case None:
                await response.write(encode_token(CALL_SUFFIX * workload.as_call, workload.tokens, "stop") + DONE)
            case "error event":
                await response.write(encode_event(FAILURE))
            case "error and done":
                await response.write(encode_event(FAILURE) + DONE)
            case "garbage":
                await response.write(b'data: {"choices": [\n\n')
            case "reset" if request.transport:
                request.transport.abort()
    return response


def count_turns(prompt: str | list[int]) -> int:
    ids = TOKENIZER.encode(prompt).ids if isinstance(prompt, str) else prompt
    return ids.count(TOKENIZER.token_to_id(START_OF_TURN))


async def write_tokens(response: web.StreamResponse, workload: Workload, encode_token: EventEncoder) -> None:
    if workload.literal:
        await response.write(encode_token(workload.literal, 1))
        return
    if workload.as_call:
        await response.write(encode_token(CALL_PREFIX, 1))
    due = time.monotonic()
    if workload.in_step:
        due -= due % workload.interval
    for index in range(workload.tokens // 2 if workload.fault else workload.tokens):
        due += workload.interval
        await asyncio.sleep(max(due - time.monotonic(), workload.interval / 2))  # catches up without a burst
        await response.write(encode_token(workload.make_token(index), index + 1))


def encode_token_event(text: str, count: int, finish_reason: str | None = None, *, has_ids: bool = False) -> bytes:
    choice = {"index": 0, "text": text, "logprobs": None, "finish_reason": finish_reason, "stop_reason": None}
    if has_ids:
        choice["token_ids"] = TOKENIZER.encode(text, add_special_tokens=False).ids
    usage = {"prompt_tokens": 1, "total_tokens": count + 1, "completion_tokens": count}
    return encode_event({**CHUNK_FIELDS, "choices": [choice], "usage": usage})


def encode_chat_event(text: str, _count: int, finish_reason: str | None = None) -> bytes:
    choice = {"index": 0, "delta": {"content": text}, "finish_reason": finish_reason}
    return encode_event({**CHUNK_FIELDS, "object": "chat.completion.chunk", "choices": [choice]})


def encode_event(value: object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(value)


def run_mock_server(*routes: web.RouteDef) -> None:
    raise_open_file_limit()
    app = web.Application(client_max_size=2**25)
    app.add_routes([web.get("/health", get_health), *routes])
    listener = create_listener("127.0.0.1", 0)
    print(f"Base URL {get_listener_url(listener)}/v1", flush=True)
    web.run_app(app, sock=listener, backlog=2048, print=None, shutdown_timeout=1, loop=uvloop.new_event_loop())


if __name__ == "__main__":
    run_mock_server(
        web.get("/v1/models", list_models),
        web.post("/v1/completions", handle_completion),
        web.post("/v1/chat/completions", handle_chat),
    )
