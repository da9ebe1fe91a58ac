"""Builds well-formed replies in the benchmarked dialects, independently of tailrace's writer."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from families import THINK

Args = dict[str, Any]
Calls = list[tuple[str, Args]]


def make_tool(name: str, **types: str) -> dict[str, Any]:
    schema = {"type": "object", "properties": {key: {"type": kind} for key, kind in types.items()}}
    return {"type": "function", "function": {"name": name, "description": name, "parameters": schema}}


TOOLS = [
    make_tool("get_weather", city="string", days="integer"),
    make_tool("write_file", path="string", content="string"),
    make_tool("read", file_path="string"),
    make_tool("now"),
]


def _dump_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _format_raw_value(value: Any) -> str:
    return value if isinstance(value, str) else _dump_json(value)


def _format_json_call(name: str, args: Args) -> str:
    return _dump_json({"name": name, "arguments": args})


def _format_function_tag(name: str, args: Args) -> str:
    body = "".join(f"<parameter={key}>\n{_format_raw_value(value)}\n</parameter>\n" for key, value in args.items())
    return f"<function={name}>\n{body}</function>"


def _format_glm_call(name: str, args: Args) -> str:
    body = "".join(f"<arg_key>{k}</arg_key><arg_value>{_format_raw_value(v)}</arg_value>" for k, v in args.items())
    return f"<tool_call>{name}{body}</tool_call>"


def _format_dsml_calls(calls: Calls) -> str:
    lines = ["\n\n<｜DSML｜tool_calls>"]
    for name, args in calls:
        lines.append(f'<｜DSML｜invoke name="{name}">')
        lines += [
            f'<｜DSML｜parameter name="{key}" string="{_dump_json(isinstance(value, str))}">'
            f"{_format_raw_value(value)}</｜DSML｜parameter>"
            for key, value in args.items()
        ]
        lines.append("</｜DSML｜invoke>")
    return "\n".join([*lines, "</｜DSML｜tool_calls>"])


CALL_FORMATTERS: dict[str, Callable[[Calls], str]] = {
    "hermes": lambda calls: "\n".join(f"<tool_call>\n{_format_json_call(*call)}\n</tool_call>" for call in calls),
    "qwen3-coder": lambda calls: "\n".join(
        f"<tool_call>\n{_format_function_tag(*call)}\n</tool_call>" for call in calls
    ),
    "glm": lambda calls: "".join(_format_glm_call(*call) for call in calls),
    "deepseek-dsml": _format_dsml_calls,
}


def render_reply(dialect: str, reasoning: str, content: str, calls: Calls) -> tuple[str, bool]:
    """Return the reply text, and whether the prompt ends inside reasoning, as it does for most templates."""
    in_reasoning = bool(reasoning) and dialect != "hermes"
    reasoning_text = ("" if in_reasoning else THINK[0]) + reasoning + THINK[1] if reasoning else ""
    return reasoning_text + content + (CALL_FORMATTERS[dialect](calls) if calls else ""), in_reasoning
