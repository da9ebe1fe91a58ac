"""`tailrace connect`: prints the configuration that points an agent at a server."""

from typing import Annotated, Literal

from typer import Argument, Option

AgentName = Literal["codex", "claude", "opencode", "pi", "qwen"]


def connect(
    client: Annotated[AgentName, Argument(help="The coding agent; claude is Claude Code.")],
    url: Annotated[str, Option(help="The URL of the running server.")] = "http://127.0.0.1:8000",
    api_key: Annotated[
        str | None, Option(envvar="TAILRACE_API_KEY", help="The server's API key, if it has one. It is never printed.")
    ] = None,
    model: Annotated[str | None, Option(metavar="NAME", help="One of the server's models, if not its default.")] = None,
) -> None:
    """Print the settings that point a coding agent at the running server. No file is changed."""
    from tailrace.agent_config.clients import CONFIG_BUILDERS, format_agent_config
    from tailrace.agent_config.server_info import fetch_server_info

    server_info = fetch_server_info(url, api_key, model)
    print(format_agent_config(CONFIG_BUILDERS[client](server_info), server_info))
