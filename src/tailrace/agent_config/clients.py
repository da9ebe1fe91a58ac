"""The configuration of each coding agent. It names the API key's environment variable and never contains the key."""

import json
import re
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tailrace.agent_config.server_info import KEY_VARIABLE, RunningServerInfo

_PLACEHOLDER_KEY = "none"  # most clients do not start without an API key
_IDLE_TIMEOUT_MS = 30 * 60 * 1000


@dataclass(frozen=True, slots=True)
class AgentConfig:
    files: Mapping[str, str]  # file contents, by path
    command: str  # for a POSIX shell
    first_request_tokens: int | None  # approximate size of the client's first request, if measured


def format_agent_config(config: AgentConfig, server: RunningServerInfo) -> str:
    """Format the configuration as sections, each with a `#` heading and a body that can be pasted unchanged."""
    key_hint = f", with the server's key exported as {KEY_VARIABLE}" if server.needs_key else ""
    sections = [
        f"# {server.url} serves {server.model}, with a context of {server.context_length:,} tokens",
        *(f"# Merge into {path}\n{settings}" for path, settings in config.files.items()),
        f"# Run{key_hint}\n{config.command}",
    ]
    if config.first_request_tokens and server.context_length < 2 * config.first_request_tokens:
        sections.append(
            f"# The context is short: this agent's first request alone is about "
            f"{config.first_request_tokens:,} tokens.\n"
            "# Raise --context-length, if the model allows it."
        )
    return "\n\n".join(sections)


def _build_codex_config(server: RunningServerInfo) -> AgentConfig:
    lines = [
        f"model = {_dump_json(server.model)}",  # a JSON string of printable text is also a TOML string
        'model_provider = "tailrace"',
        f"model_context_window = {server.context_length}",
        'web_search = "disabled"  # put these four lines at the top of the file',
        "",
        "[model_providers.tailrace]",
        'name = "tailrace"',
        f"base_url = {_dump_json(f'{server.url}/v1')}",
        'wire_api = "responses"',
    ]
    if server.needs_key:
        lines.append(f'env_key = "{KEY_VARIABLE}"')
    return AgentConfig({"~/.codex/config.toml": "\n".join(lines)}, "codex", first_request_tokens=9000)


def _build_claude_config(server: RunningServerInfo) -> AgentConfig:
    model = shlex.quote(server.model)
    variables = {
        "ANTHROPIC_BASE_URL": shlex.quote(server.url),
        "ANTHROPIC_AUTH_TOKEN": f'"${KEY_VARIABLE}"' if server.needs_key else _PLACEHOLDER_KEY,
        "ANTHROPIC_API_KEY": "''",  # otherwise a key for Anthropic's own API would be sent to this server
        "ANTHROPIC_MODEL": model,
        **{f"ANTHROPIC_DEFAULT_{alias}_MODEL": model for alias in ("OPUS", "SONNET", "HAIKU")},
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": server.context_length,
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": _get_max_output_tokens(server),
        # Pings do not reset its idle timeout indefinitely, and a long prefill would be retried.
        "CLAUDE_STREAM_IDLE_TIMEOUT_MS": _IDLE_TIMEOUT_MS,
        "API_TIMEOUT_MS": 2 * _IDLE_TIMEOUT_MS,
    }
    command = " \\\n".join([*(f"{name}={value}" for name, value in variables.items()), "claude"])
    return AgentConfig({}, command, first_request_tokens=None)


def _build_opencode_config(server: RunningServerInfo) -> AgentConfig:
    key = f"{{env:{KEY_VARIABLE}}}" if server.needs_key else _PLACEHOLDER_KEY
    model = _sanitize_model_name(r"\{(?=env:|file:)", server.model)  # opencode would expand these
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{server.url}/v1", "apiKey": key},
        "models": {model: {"limit": {"context": server.context_length, "output": _get_max_output_tokens(server)}}},
    }
    # `small_model` generates session titles, which should also stay on the local machine.
    settings = {"model": f"tailrace/{model}", "small_model": f"tailrace/{model}", "provider": {"tailrace": provider}}
    return AgentConfig(
        {"~/.config/opencode/opencode.json": _dump_json(settings)}, "opencode", first_request_tokens=7000
    )


def _build_pi_config(server: RunningServerInfo) -> AgentConfig:
    max_output_tokens = _get_max_output_tokens(server)
    model = {
        "id": server.model,
        "reasoning": True,
        "contextWindow": server.context_length,
        "maxTokens": max_output_tokens,
    }
    provider = {
        "baseUrl": f"{server.url}/v1",
        "api": "openai-completions",
        "apiKey": f"${KEY_VARIABLE}" if server.needs_key else _PLACEHOLDER_KEY,
        "models": [model],
    }
    # By default pi reserves 16,384 tokens and keeps 20,000, which exceeds a small context window.
    compaction = {"reserveTokens": max_output_tokens, "keepRecentTokens": max_output_tokens}
    files = {
        "~/.pi/agent/models.json": _dump_json({"providers": {"tailrace": provider}}),
        "~/.pi/agent/settings.json": _dump_json({"compaction": compaction}),
    }
    return AgentConfig(
        files, shlex.join(["pi", "--provider", "tailrace", "--model", server.model]), first_request_tokens=1300
    )


def _build_qwen_config(server: RunningServerInfo) -> AgentConfig:
    model = _sanitize_model_name(r"\$", server.model)  # qwen would expand it as a variable
    provider = {
        "id": model,
        "baseUrl": f"{server.url}/v1",
        "envKey": KEY_VARIABLE,
        "generationConfig": {"contextWindowSize": server.context_length},
    }
    settings = {
        "security": {"auth": {"selectedType": "openai"}},
        "model": {"name": model},
        "modelProviders": {"openai": [provider]},
    }
    command = "qwen" if server.needs_key else f"{KEY_VARIABLE}={_PLACEHOLDER_KEY} qwen"
    return AgentConfig({"~/.qwen/settings.json": _dump_json(settings)}, command, first_request_tokens=13000)


def _get_max_output_tokens(server: RunningServerInfo) -> int:
    """Return the output token limit: a quarter of the context length, since agents reserve this much of it.

    No agent requests more than 32,000 tokens.
    """
    return max(1, min(server.context_length // 4, 32000))


def _sanitize_model_name(pattern: str, model: str) -> str:
    """Replace `pattern` in the model name with `_`, for a client that cannot escape its own syntax.

    The changed name still resolves to the served model.
    """
    return re.sub(pattern, "_", model)


def _dump_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, indent=2)


CONFIG_BUILDERS: Mapping[str, Callable[[RunningServerInfo], AgentConfig]] = {
    "codex": _build_codex_config,
    "claude": _build_claude_config,
    "opencode": _build_opencode_config,
    "pi": _build_pi_config,
    "qwen": _build_qwen_config,
}
