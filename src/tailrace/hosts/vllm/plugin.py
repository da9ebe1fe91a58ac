"""The entry points that vLLM loads.

If a plugin fails to import or instantiate, vLLM only logs the error and serves its own routes. So this module imports
nothing that can fail. All other imports are inside the hooks, whose exceptions do stop vLLM.
"""

import logging
import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from tailrace.errors import ReplyError, SetupError, get_first_line

logger = logging.getLogger(__name__)

PLUGIN_NAME = "tailrace"
TESTED_VERSIONS = ("0.32", "0.36")  # 0.32 with a real engine, 0.36 with a stub engine core
_WORKAROUND_HINT = (
    f"Use vLLM {TESTED_VERSIONS[-1]}, or remove {PLUGIN_NAME} from VLLM_PLUGINS "
    "and run `tailrace serve --upstream` as a proxy"
)


def require_endpoint_plugins() -> None:
    """Raise `SetupError` if VLLM_PLUGINS names tailrace but this vLLM would not load the endpoint plugin.

    This is a general plugin, which vLLM runs first, even if VLLM_PLUGINS is unset.
    """
    if PLUGIN_NAME not in os.environ.get("VLLM_PLUGINS", "").split(","):
        return
    if not hasattr(import_module("vllm.plugins"), "load_endpoint_plugins"):
        raise SetupError(
            f"tailrace cannot run inside vLLM {_get_vllm_version()}, which has no endpoint plugins. {_WORKAROUND_HINT}"
        )
    if getattr(import_module("vllm.envs"), "VLLM_USE_RUST_FRONTEND", False):
        raise SetupError("tailrace cannot run inside vLLM's Rust front end: unset VLLM_USE_RUST_FRONTEND")


class Plugin:
    """The endpoint plugin. vLLM calls `attach_router` when it builds its app, then `init_state` with the engine."""

    name = PLUGIN_NAME
    required_tasks = ("generate",)

    def attach_router(self, app: Any) -> None:
        with _convert_compatibility_errors():
            from tailrace.hosts.vllm.routes import PluginRoutes, configure_logging

            configure_logging(app.state.args)
            self._routes = PluginRoutes(app)

    async def init_state(self, engine_client: Any, state: Any, args: Namespace) -> None:
        with _convert_compatibility_errors():
            from tailrace.hosts.vllm.loader import VllmModelRegistry, generate_probe_token, load_vllm_model
            from tailrace.hosts.vllm.options import parse_options, warn_about_ignored_flags

            options = parse_options(args)
            warn_about_ignored_flags(args)
            model = load_vllm_model(engine_client, state, args, options)
            if ".".join(_get_vllm_version().split(".")[:2]) not in TESTED_VERSIONS:
                logger.warning(
                    "tailrace is tested with vLLM %s, and not with %s", ", ".join(TESTED_VERSIONS), _get_vllm_version()
                )
                await generate_probe_token(model)
            self._routes.start_serving(VllmModelRegistry(model, state.openai_serving_models), options)
        logger.info("tailrace answers Chat Completions, Responses and Messages, in the %s dialect", model.dialect.name)


def _get_vllm_version() -> str:
    return str(import_module("vllm").__version__)


@contextmanager
def _convert_compatibility_errors() -> Iterator[None]:
    """Convert the exceptions that indicate a changed vLLM interface to `SetupError`."""
    try:
        yield
    except (ImportError, AttributeError, TypeError, ReplyError) as error:
        raise SetupError(
            f"tailrace cannot run inside vLLM {_get_vllm_version()}: {get_first_line(error)}. {_WORKAROUND_HINT}"
        ) from error
