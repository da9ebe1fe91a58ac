"""Test an agent against any model output, over real HTTP and with no model."""

from collections.abc import Iterator
from contextlib import contextmanager

from tailrace.dialects.registry import coerce_dialect
from tailrace.engines.scripted import Script, ScriptedEngine
from tailrace.extras import require_extra
from tailrace.models.model import Defaults, Model
from tailrace.parsing.dialect import Dialect
from tailrace.parsing.parser import CallMode, UnknownTools
from tailrace.prompts.renderer import PromptRenderer
from tailrace.templates.template import ChatTemplate

__all__ = ["Script", "ScriptedEngine", "serve"]

# The renderer writes the tools and earlier calls that a template omits.
_PLAIN_TEMPLATE = """\
{% for message in messages %}{{ message.role }}: {{ message.content }}
{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"""


class _BaseUrl(str):
    """The base URL for an OpenAI client."""

    @property
    def anthropic(self) -> str:
        """The base URL for an Anthropic client, which adds the `/v1` itself."""
        return self.removesuffix("/v1")


@contextmanager
def serve(
    engine: ScriptedEngine,
    dialect: Dialect | str = "hermes",
    *,
    chat_template: str = _PLAIN_TEMPLATE,
    context_length: int = 1_000_000,
    calls: CallMode = "live",
    unknown_tools: UnknownTools = "content",
    max_retries: int = 0,
) -> Iterator[_BaseUrl]:
    """Serve the engine's scripts on a free loopback port for the duration of a `with` block.

    Args:
        engine: The engine that answers each request with its next script, and records the prompts.
        dialect: The dialect that the scripts are written in, or its name.
        chat_template: The Jinja source that renders each prompt. The default writes each role and its content.
        context_length: The maximum tokens in a prompt plus its reply. A character counts as a token.
        calls: `live` streams arguments; `whole` buffers each call until it is complete.
        unknown_tools: Whether a call to a tool that was not offered is `content`, or is emitted as a `call`.
        max_retries: The maximum retries of a failed reply, each of which takes the next script. Only `whole` calls
            are retried.

    Yields:
        The base URL for an OpenAI client. An Anthropic client takes that URL's `.anthropic`.

    Raises:
        SetupError: The `server` extra is not installed.
        ValueError: The dialect is unknown.

    >>> from openai import OpenAI
    >>> with serve(ScriptedEngine("At noon.")) as url, OpenAI(base_url=url, api_key="none") as client:
    ...     client.responses.create(model="any", input="When is high tide?").output_text
    'At noon.'
    """
    require_extra("server", needed_by="tailrace.testing.serve")

    from tailrace.backends.raw.backend import RawBackend
    from tailrace.server.app import create_app
    from tailrace.server.http_server import serve_in_background

    dialect = coerce_dialect(dialect)
    silent_changes = ("tools_described", "calls_as_text") if chat_template == _PLAIN_TEMPLATE else ()
    renderer = PromptRenderer(ChatTemplate(chat_template), dialect, None, silent_changes=silent_changes)
    defaults = Defaults(calls=calls, unknown_tools=unknown_tools, max_retries=max_retries)
    # Scripts are not validated, since a test may need a reply that violates the request's schema.
    model = Model(
        "scripted",
        engine,
        renderer,
        dialect,
        context_length,
        defaults=defaults,
        capabilities=engine.capabilities,
        checks_replies=False,
    )
    with serve_in_background(create_app(RawBackend(model))) as url:
        yield _BaseUrl(f"{url}/v1")
