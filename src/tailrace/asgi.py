"""The server as an ASGI app, to mount in an app of your own."""

from typing import TYPE_CHECKING, Any

from tailrace.errors import SetupError
from tailrace.extras import require_extra

if TYPE_CHECKING:
    from tailrace.server.app import AsgiApp

__all__ = ["SetupError", "create_app"]


def create_app(model: str | None = None, **settings: Any) -> "AsgiApp":
    """Load the models or discover the upstream's, and return the app. Await its `aclose()` at shutdown.

    Args:
        model: A Hub name, a directory or a GGUF file. By default it is the upstream's model, or a small demo model.
        **settings: The flags of `tailrace serve`, with `_` for `-`, such as `upstream`, `api_key` and `max_tokens`.
            Each has the type that it has in a config file, and None leaves it unset. `models` is a list of dicts, like
            `[[models]]`, and `config` is the path of a config file, which the other arguments override.
            `allow_origins`, `allow_hosts` and `image_hosts` are the plural forms of three repeatable flags.

            No setting is read from the environment, and `upstream_wait` is 0 by default. `host`, `port`, `workers`
            and `grace_seconds` belong to your ASGI server: they are rejected as arguments, and ignored in a file.

    Raises:
        SetupError: An argument is invalid, an extra is missing, or the model cannot be loaded.

    Example:
        To serve the APIs under `/llm/v1` in a FastAPI or Starlette app::

            llm = create_app(upstream="http://127.0.0.1:8001")
            app.mount("/llm", llm)
    """
    require_extra("server", needed_by="tailrace.asgi")

    from tailrace.backends.loader import load_model_registry
    from tailrace.cli.keyword_settings import read_keyword_settings
    from tailrace.server.logs import configure_logging

    server_settings, has_log_settings = read_keyword_settings(model, settings)
    if has_log_settings:  # otherwise the host app's logging configuration applies
        configure_logging(server_settings.logs, is_mounted=True)
    server_settings.prepare_storage()
    return server_settings.create_app(load_model_registry(server_settings.sources))
