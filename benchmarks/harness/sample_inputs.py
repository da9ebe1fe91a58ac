"""Builds inputs from the standard library's source, on which nothing was tuned. Each is new, so no cache has it."""

import base64
import io
import json
import random
import sysconfig
from pathlib import Path

from PIL import Image

from harness.apis import Json

_RANDOM = random.Random(0)
_SOURCE = "".join(path.read_text("utf-8") for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))


def make_text(length: int) -> str:
    start = _RANDOM.randrange(len(_SOURCE) - length)
    return _SOURCE[start : start + length]


def make_history(scale: int) -> list[Json]:
    """Return `scale` turns of 1,000 characters each."""
    return [{"role": role, "content": make_text(500)} for _ in range(scale) for role in ("user", "assistant")]


def make_schema(property_count: int) -> Json:
    types = [{"type": "string"}, {"type": "integer", "minimum": 0}, {"enum": ["low", "high"]}, {"type": "boolean"}]
    properties = {f"field_{_RANDOM.getrandbits(32):x}": _RANDOM.choice(types) for _ in range(property_count)}
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def make_chat_tools(tool_count: int, *, is_strict: bool = False) -> list[Json]:
    functions = (
        {"name": f"tool_{index}", "description": make_text(200), "parameters": make_schema(4), "strict": is_strict}
        for index in range(tool_count)
    )
    return [{"type": "function", "function": function} for function in functions]


def make_output(scale: int) -> str:
    """Return a `hermes` reply with reasoning and a call to `save`, of about `scale` times 1,000 characters."""
    call = json.dumps({"name": "save", "arguments": {"text": make_text(500 * scale)}})
    return f"<think>{make_text(500 * scale)}</think>Saving it.\n<tool_call>\n{call}\n</tool_call>"


def split_into_tokens(text: str) -> list[str]:
    return [text[start : start + 4] for start in range(0, len(text), 4)]


def make_image_url(scale: int, image_format: str = "png") -> str:
    """Return a data URL of `scale` times 10,000 random pixels. As a PNG, that is about `scale` times 30 kB."""
    side, buffer = round(100 * scale**0.5), io.BytesIO()
    Image.frombytes("RGB", (side, side), _RANDOM.randbytes(side * side * 3)).save(
        buffer, image_format, compress_level=0
    )
    return f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"
