"""A mock vLLM server for a vision model. It answers each request with the number of images that it received."""

import msgspec
from aiohttp import web

from harness.processes import VISION_MODEL
from harness.upstream import DONE, encode_event, list_models, run_mock_server
from tailrace.models.resolvers.huggingface import resolve_hf_files

TOKENIZER = resolve_hf_files(VISION_MODEL).tokenizer
TOKENS_PER_PART = 64


async def count_tokens(request: web.Request) -> web.Response:
    if not (messages := msgspec.json.decode(await request.read()).get("messages")):
        raise web.HTTPNotFound
    return web.json_response({"count": TOKENS_PER_PART * len(messages[0]["content"])})


async def handle_generation(request: web.Request) -> web.Response:
    image_count = len(msgspec.json.decode(await request.read()).get("content_parts", ()))
    token_ids = TOKENIZER.encode(f"Images: {image_count}<end_of_utterance>", add_special_tokens=False).ids
    event = encode_event({"choices": [{"index": 0, "token_ids": token_ids, "finish_reason": "stop"}]})
    return web.Response(body=event + DONE, content_type="text/event-stream")


if __name__ == "__main__":
    run_mock_server(
        web.get("/v1/models", list_models),
        web.post("/tokenize", count_tokens),
        web.post("/inference/v1/generate", handle_generation),
    )
