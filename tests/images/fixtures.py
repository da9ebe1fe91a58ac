"""Test images, and helpers that send them to each API through its official SDK."""

from base64 import b64encode
from contextlib import contextmanager
from io import BytesIO

import anthropic
from PIL import Image

from tailrace.backends.raw.backend import RawBackend
from tailrace.server.app import create_app
from tailrace.server.http_server import serve_in_background
from tests.http_client import Client

APIS = ("chat", "responses", "messages")


def encode_image(image, format="PNG", **options):
    image.save(buffer := BytesIO(), format, **options)
    return buffer.getvalue()


def make_image(color, size=(64, 64)):
    return encode_image(Image.new("RGB", size, color))


def make_data_url(data):
    return f"data:image/png;base64,{b64encode(data).decode()}"


def make_content_part(item, api="chat"):
    """Return a text part for a string, or an image part for bytes."""
    if isinstance(item, dict):
        return item
    if isinstance(item, str):
        return {"type": "input_text" if api == "responses" else "text", "text": item}
    source = {"type": "base64", "media_type": "image/png", "data": b64encode(item).decode()}
    return {
        "chat": {"type": "image_url", "image_url": {"url": make_data_url(item)}},
        "responses": {"type": "input_image", "image_url": make_data_url(item)},
        "messages": {"type": "image", "source": source},
    }[api]


def make_user_message(*parts, api="chat"):
    return {"role": "user", "content": [make_content_part(item, api) for item in parts]}


def make_tool_exchange(*parts, api="chat", id="a"):
    """Return a tool call and a tool result that contains `parts`."""
    content = [make_content_part(item, api) for item in parts]
    return {
        "chat": [
            {"role": "assistant", "tool_calls": [{"id": id, "function": {"name": "snap", "arguments": "{}"}}]},
            {"role": "tool", "tool_call_id": id, "content": content},
        ],
        "responses": [
            {"type": "function_call", "call_id": id, "name": "snap", "arguments": "{}"},
            {"type": "function_call_output", "call_id": id, "output": content},
        ],
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "id": id, "name": "snap", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": id, "content": content}]},
        ],
    }[api]


def create_anthropic_client(client):
    return anthropic.Anthropic(base_url=client.base_url.removesuffix("/v1"), api_key="none", max_retries=0)


def request_completion(client, api, history, max_tokens=16):
    """Return the greedy output, the prompt token count and the cached token count."""
    if api == "chat":
        reply = client.create_completion(history, stream=True, max_tokens=max_tokens, temperature=0)
        usage = reply.usage
        return reply.choices[0].message.content, usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens
    if api == "responses":
        reply = client.sdk.responses.create(model="any", input=history, max_output_tokens=max_tokens, temperature=0)
        return reply.output_text, reply.usage.input_tokens, reply.usage.input_tokens_details.cached_tokens
    greedy_options = {"temperature": 0}
    reply = create_anthropic_client(client).messages.create(
        model="any", messages=history, max_tokens=max_tokens, extra_body=greedy_options
    )
    cached = reply.usage.cache_read_input_tokens or 0
    return reply.content[0].text, reply.usage.input_tokens + cached, cached


@contextmanager
def serve_model(model, engine=None):
    with serve_in_background(create_app(RawBackend(model))) as url:
        yield Client(f"{url}/v1", engine)
