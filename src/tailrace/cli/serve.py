"""`tailrace serve`: declares the flags of the server, and starts it."""

import json
import shlex
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Context, Option

from tailrace.cli.config import get_config_file, read_config

if TYPE_CHECKING:
    from tailrace.backends.model_registry import ModelRegistry
    from tailrace.backends.served_model import ServedModel

UpstreamKind = Literal["vllm", "sglang", "llamacpp", "ollama", "vllm-mlx", "tensorfold", "chat"]

# The groups in which --help shows the flags.
_model_option = partial(Option, rich_help_panel="The model")
_reply_option = partial(Option, rich_help_panel="Prompts and replies")
_engine_option = partial(Option, rich_help_panel="Running the model in tailrace")
_upstream_option = partial(Option, rich_help_panel="Running it on an upstream")
_image_option = partial(Option, rich_help_panel="Images")
_access_option = partial(Option, rich_help_panel="Access and limits")
_store_option = partial(Option, rich_help_panel="Stored responses")
_log_option = partial(Option, rich_help_panel="Logs and records")


def serve(
    context: Context,
    model: Annotated[
        str | None,
        Argument(help="A Hub name, directory or GGUF file. By default the upstream's model, or a small demo model."),
    ] = None,
    config: Annotated[
        Path | None,
        Option(metavar="FILE", is_eager=True, callback=read_config, help="A TOML file whose keys are these flags."),
    ] = None,
    served_model_name: Annotated[
        str | None, _model_option(metavar="NAME", help="The name that clients see. By default it is MODEL.")
    ] = None,
    alias: Annotated[
        list[str] | None,
        _model_option(metavar="NAME", help="Another name for the model, in which * matches any text. Repeatable."),
    ] = None,
    dialect: Annotated[
        str | None,
        _model_option(
            metavar="NAME", help="The tool call format, overriding the detected one. See `tailrace dialects`."
        ),
    ] = None,
    chat_template: Annotated[
        Path | None,
        _model_option(exists=True, dir_okay=False, help="A Jinja file that replaces the model's chat template."),
    ] = None,
    context_length: Annotated[
        int | None,
        _model_option(min=2, help="Maximum tokens in a prompt plus its reply. By default it is the model's limit."),
    ] = None,
    calls: Annotated[
        Literal["live", "whole"],
        _reply_option(help="whole buffers a tool call until it is complete. live streams it, and never retries it."),
    ] = "whole",
    max_retries: Annotated[
        int,
        _reply_option(min=0, help="Maximum retries of a failed generation in one turn. 0 turns recovery off."),
    ] = 2,
    unknown_tools: Annotated[
        Literal["content", "call"],
        _reply_option(help="Send a call to a tool that was not offered as text, or as a call."),
    ] = "content",
    reasoning_field: Annotated[
        Literal["reasoning_content", "reasoning", "both"],
        _reply_option(
            metavar="FIELD", help="Where Chat Completions puts reasoning: reasoning_content, reasoning or both."
        ),
    ] = "reasoning_content",
    stream_interval: Annotated[
        int,
        _reply_option(min=1, max=1024, help="Tokens per write of a stream. The first and the last are never delayed."),
    ] = 1,
    strict_tools: Annotated[
        bool,
        _reply_option("--strict-tools", help="Constrain every call to its tool's schema, as if each tool were strict."),
    ] = False,
    exact_history: Annotated[
        bool,
        _reply_option("--exact-history", help="Render earlier turns with the exact token ids that were generated."),
    ] = False,
    exact_history_mib: Annotated[
        int, _reply_option(min=1, max=2**20, help="Memory limit of --exact-history in MiB, per model and worker.")
    ] = 256,
    chat_template_kwargs: Annotated[
        str, _reply_option(metavar="JSON", help='Default template variables, such as {"enable_thinking": false}.')
    ] = "{}",
    sampling: Annotated[
        str, _reply_option(metavar="JSON", help='Default sampling, such as {"temperature": 0.6}.')
    ] = "{}",
    max_tokens: Annotated[
        int | None,
        _reply_option(min=1, max=2**31 - 1, help="Token limit of a request that sets none. By default, the engine's."),
    ] = None,
    thinking_budget: Annotated[
        int | None,
        _reply_option(min=0, max=2**31 - 1, help="Reasoning token limit of a request that sets none."),
    ] = None,
    engine: Annotated[
        Literal["auto", "transformers", "gguf", "mlx"],
        _engine_option(metavar="NAME", help="transformers, gguf or mlx. auto chooses by the model and the machine."),
    ] = "auto",
    device: Annotated[
        str, _engine_option(help="cpu, or on transformers any torch device, such as cuda:1. auto prefers a GPU.")
    ] = "auto",
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16", "float16"],
        _engine_option(
            metavar="TYPE", help="float32, bfloat16 or float16. auto is float32 on a CPU, and else the model's own."
        ),
    ] = "auto",
    prefix_cache_gib: Annotated[
        float, _engine_option(min=0, max=2**20, help="Memory limit of the prefix cache, in GiB.")
    ] = 4,
    parallel: Annotated[
        int | None,
        _engine_option(
            min=1, help="Number of concurrent requests, each with a full context. By default, several share one."
        ),
    ] = None,
    upstream: Annotated[
        str | None,
        _upstream_option(metavar="URL", help="The server that runs the model. URL#NAME chooses one of its models."),
    ] = None,
    upstream_kind: Annotated[
        UpstreamKind | None,
        _upstream_option(
            metavar="KIND",
            help="vllm, sglang, llamacpp, ollama, vllm-mlx or tensorfold, if detection fails. "
            "chat repairs the responses of any server's chat route.",
        ),
    ] = None,
    upstream_key: Annotated[
        str | None, _upstream_option(envvar="TAILRACE_UPSTREAM_KEY", help="The upstream's API key.")
    ] = None,
    upstream_wait: Annotated[
        int, _upstream_option(min=0, max=86400, metavar="SECONDS", help="Timeout for the upstream to start.")
    ] = 600,
    upstream_proxy: Annotated[
        str | None, _upstream_option(metavar="URL", help="The HTTP proxy through which a chat upstream is reached.")
    ] = None,
    in_reasoning: Annotated[
        bool,
        _upstream_option("--in-reasoning", help="Use this if a chat upstream's replies have </think> but no <think>."),
    ] = False,
    workers: Annotated[int, _upstream_option(min=1, help="Number of worker processes in front of the upstream.")] = 1,
    mmproj: Annotated[
        Path | None,
        _image_option(
            exists=True, dir_okay=False, help="A GGUF model's vision projector file, if it is not auto-detected."
        ),
    ] = None,
    max_images: Annotated[
        int, _image_option(min=0, help="Maximum images passed to the model per request. 0 disables vision.")
    ] = 64,
    max_image_mib: Annotated[
        float, _image_option(min=0, max=2**20, help="Maximum total size of a request's images, in MiB.")
    ] = 32,
    max_image_megapixels: Annotated[float, _image_option(min=0, max=175, help="Maximum resolution of one image.")] = 40,
    image_host: Annotated[
        list[str] | None, _image_option(metavar="HOST", help="A host from which images may be fetched. Repeatable.")
    ] = None,
    host: Annotated[str, _access_option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, _access_option(min=0, max=65535, help="The port to listen on. 0 picks a free port.")] = 8000,
    api_key: Annotated[
        list[str] | None,
        _access_option(
            metavar="KEY",
            envvar="TAILRACE_API_KEY",
            help="A key that clients must send. Repeatable. A config file can name each key.",
        ),
    ] = None,
    allow_origin: Annotated[
        list[str] | None,
        _access_option(metavar="ORIGIN", help="Allow cross-origin requests from this origin. Repeatable."),
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        _access_option(
            metavar="NAME", help="An additional Host name that a server with no API key accepts. Repeatable."
        ),
    ] = None,
    max_body_mib: Annotated[float, _access_option(help="Maximum request body size, in MiB.")] = 32,
    max_tools: Annotated[int, _access_option(help="Maximum tools per request.")] = 1024,
    max_requests: Annotated[int, _access_option(help="Maximum running or queued requests per worker.")] = 512,
    grace_seconds: Annotated[
        int, _access_option(min=0, max=86400, help="Grace period for requests after SIGTERM.")
    ] = 25,
    store: Annotated[
        str | None,
        _store_option(
            metavar="PATH|URL",
            envvar="TAILRACE_STORE",
            help="A SQLite file or a postgresql:// URL. By default, responses last only as long as the server.",
        ),
    ] = None,
    store_max_mib: Annotated[
        float | None, _store_option(help="Size limit of the store, in MiB. By default 256, or 8192 with --store.")
    ] = None,
    store_max_days: Annotated[float, _store_option(help="Days after its last turn that a history expires.")] = 30,
    record: Annotated[
        Path | None, _log_option(metavar="DIR", help="Record each request, prompt and raw output to a file in DIR.")
    ] = None,
    record_max_mib: Annotated[
        int, _log_option(min=1, help="Disk limit of the records, in MiB. The oldest are removed first.")
    ] = 512,
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"],
        _log_option(metavar="LEVEL", help="debug, info, warning or error. At info, each request logs one line."),
    ] = "info",
    log_format: Annotated[Literal["text", "json"], _log_option(help="The format of log lines.")] = "text",
) -> None:
    """Serve a model on the Chat Completions, Responses, Messages and Ollama APIs."""
    from tailrace.cli.server_settings import read_server_settings, reload_server_settings
    from tailrace.server.launch import launch_server

    settings = read_server_settings(context, get_config_file(context))  # from the values of all the parameters
    launch_server(
        settings,
        host,
        port,
        workers,
        announce=partial(_print_banner, requires_api_key=settings.access.requires_api_key),
        read_settings=partial(reload_server_settings, context),
    )


def _print_banner(registry: "ModelRegistry", url: str, *, requires_api_key: bool) -> None:
    auth_header = '-H "Authorization: Bearer $TAILRACE_API_KEY" ' if requires_api_key else ""
    default = registry.groups[0].models[0]
    others = [model for model in registry.models if model is not default]
    backend = None if others else default.loaded_backend
    model_field: dict[str, str] = {"model": default.name} if default.accepts_chat_body else {}
    body = json.dumps({**model_field, "messages": [{"role": "user", "content": "Hello!"}]})
    if backend:
        lines = [
            f"Model     {backend.name}",
            f"Dialect   {backend.dialect.name}",
            f"Context   {_format_context_length(backend.context_length)}",
        ]
    else:
        lines = [f"Default   {_describe_model(default)}", *(f"Model     {_describe_model(model)}" for model in others)]
    print(
        *lines,
        f"Base URL  {url}/v1",
        f"Inspector {url}/",
        *([f"Device    {backend.device}"] if backend and backend.device else []),
        "",
        f"curl {shlex.quote(f'{url}/v1/chat/completions')} -H 'Content-Type: application/json' \\",
        f"  {auth_header}-d {shlex.quote(body)}",
        "",
        sep="\n",
        flush=True,
    )


def _format_context_length(length: int) -> str:
    return f"{length:,} tokens" if length else "unknown length"


def _describe_model(model: "ServedModel") -> str:
    from tailrace.backends.served_model import UnavailableModel

    if isinstance(model, UnavailableModel):
        return f"{model.name or 'unknown'} (its upstream is unavailable)"
    if backend := model.loaded_backend:
        details = [backend.dialect.name, _format_context_length(backend.context_length), backend.device]
        return f"{model.name} ({', '.join(filter(None, details))})"
    return f"{model.name} ({'loaded on first use' if model.supports_chat else 'embeds or reranks'})"
