"""Starts the server from its settings, in one process or several. No other server module loads models.

A reload has two phases. The main process reads the settings and loads the changed models, and any error ends the reload
there. It then switches its own app to them, or sends the settings to its workers, which each load and switch.
"""

import asyncio
import logging
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from urllib.parse import quote, unquote, urlsplit

from tailrace.apis.chat.writer import ReasoningField
from tailrace.backends.loader import load_model_registry, reload_model_registry
from tailrace.backends.model_registry import ModelRegistry
from tailrace.errors import SetupError
from tailrace.models.config import ModelSource, UpstreamRuntime
from tailrace.server.app import AsgiApp, create_app
from tailrace.server.auth import AccessPolicy, is_loopback
from tailrace.server.http_server import (
    GracefulServer,
    configure_malloc,
    create_listener,
    get_listener_url,
    raise_open_file_limit,
)
from tailrace.server.limits import ServerLimits
from tailrace.server.logs import LogSettings, configure_logging
from tailrace.server.recorder import RecordSettings
from tailrace.server.reload import listen_for_sighup, start_reload_thread
from tailrace.server.workers import WorkerSupervisor
from tailrace.store.client import prepare_store
from tailrace.store.settings import StoreSettings

logger = logging.getLogger(__name__)

# Blocks until a reload is requested, and returns the new settings. Raises `SetupError` if they are invalid.
type SettingsReader = Callable[[], "ServerSettings"]


@dataclass(frozen=True, slots=True)
class ServerSettings:
    """The configuration of a server process. It is pickled for each worker."""

    sources: Sequence[ModelSource]  # the first is the default
    access: AccessPolicy
    limits: ServerLimits
    grace_seconds: float
    logs: LogSettings = field(default_factory=LogSettings)
    reasoning_field: ReasoningField = "reasoning_content"
    records: RecordSettings | None = None
    store: StoreSettings = field(default_factory=StoreSettings)

    @property
    def has_only_upstreams(self) -> bool:
        return all(isinstance(source.runtime, UpstreamRuntime) for source in self.sources)

    @property
    def secrets(self) -> tuple[str, ...]:
        """The API keys and the upstreams' credentials, which are redacted from records. Empty without records."""
        return (*self.access.keys, *_iter_upstream_secrets(self.sources)) if self.records else ()

    def load_registry(self, *, retries_errors: bool = False) -> ModelRegistry:
        if self.has_only_upstreams:  # an in-process engine benefits from reusing large blocks for each token
            configure_malloc()
        return load_model_registry(self.sources, retries_errors=retries_errors)

    def prepare_storage(self) -> None:
        """Create the record directory and the store, so that an error is reported before minutes of model loading."""
        if self.records:
            self.records.create_store().prepare_directory()
        if self.store.location:
            prepare_store(self.store)

    def create_app(self, registry: ModelRegistry) -> AsgiApp:
        records = self.records and replace(self.records, secrets=self.secrets)
        return create_app(
            registry, self.access, self.limits, reasoning_field=self.reasoning_field, records=records, store=self.store
        )

    def load_worker(self, on_ready: Callable[[], None], receive_settings: SettingsReader) -> GracefulServer:
        """Load a worker's server. The parent has validated the models, so an upstream's error is only retried."""
        registry = self.load_registry(retries_errors=True)
        return _create_server(self, registry, on_ready, receive_settings, is_worker=True)


def _iter_upstream_secrets(sources: Sequence[ModelSource]) -> Iterator[str]:
    """Yield each upstream's API key, query secrets and proxy password, both decoded and as written in a URL."""
    for upstream in (source.runtime for source in sources):
        if isinstance(upstream, UpstreamRuntime):
            from tailrace.backends.chat.client import ChatAddress  # an in-process engine needs no HTTP client

            for secret in ChatAddress.parse(upstream.url, upstream.key, None).secrets:
                yield from {secret, secret.replace(" ", "+"), quote(secret, safe="")}
            if password := urlsplit(upstream.proxy or "").password:
                yield from {password, unquote(password)}


def launch_server(
    settings: ServerSettings,
    host: str,
    port: int,
    worker_count: int,
    announce: Callable[[ModelRegistry, str], None],
    read_settings: Callable[[], ServerSettings],
) -> None:
    """Serve until SIGINT or SIGTERM.

    `announce` is called once with the model registry and the URL, when ready. `read_settings` is called on SIGHUP.
    """
    _validate_worker_count(settings, worker_count)
    settings.prepare_storage()
    configure_logging(settings.logs)
    raise_open_file_limit()
    # Bind first, so that a port conflict fails before model loading.
    with create_listener(host, port) as listener, listen_for_sighup() as wait_for_sighup:

        def wait_for_settings() -> ServerSettings:
            wait_for_sighup()
            updated = read_settings()
            _validate_worker_count(updated, worker_count)
            return replace(settings, sources=updated.sources, access=updated.access)  # the rest needs a restart

        warn_if_exposed(listener.getsockname()[0], settings.access.requires_api_key)
        registry = settings.load_registry()
        on_ready = partial(announce, registry, get_listener_url(listener))
        if worker_count == 1:
            _create_server(settings, registry, on_ready, wait_for_settings, is_worker=False).run([listener])
        else:
            _run_workers(settings, registry, listener, worker_count, on_ready, wait_for_settings)


def _validate_worker_count(settings: ServerSettings, worker_count: int) -> None:
    if worker_count > 1 and not settings.has_only_upstreams:
        raise SetupError("--workers needs --upstream: each worker would load its own copy of an embedded model")


class _ConfigurationLoader:
    """Holds the configuration that is in force, and loads its successor."""

    def __init__(self, settings: ServerSettings, registry: ModelRegistry, *, retries_errors: bool) -> None:
        self.registry = registry
        self._requires_api_key = settings.access.requires_api_key
        self._retries_errors = retries_errors

    def load_configuration(self, settings: ServerSettings) -> None:
        if self._requires_api_key and not settings.access.requires_api_key:
            raise SetupError("removing every API key needs a restart: a reload never turns authentication off")
        self.registry = reload_model_registry(settings.sources, self.registry, retries_errors=self._retries_errors)
        self._requires_api_key = settings.access.requires_api_key


def _create_server(
    settings: ServerSettings,
    registry: ModelRegistry,
    on_ready: Callable[[], None],
    wait_for_settings: SettingsReader,
    *,
    is_worker: bool,
) -> GracefulServer:
    app = settings.create_app(registry)
    loader = _ConfigurationLoader(settings, registry, retries_errors=is_worker)

    def apply_settings(loop: asyncio.AbstractEventLoop, updated: ServerSettings) -> None:
        loader.load_configuration(updated)
        switch = app.apply_configuration(loader.registry, updated.access, updated.secrets)
        asyncio.run_coroutine_threadsafe(switch, loop).result()
        logger.info("process %d reloaded the keys and models", os.getpid())

    def start_serving() -> None:
        start_reload_thread(wait_for_settings, partial(apply_settings, asyncio.get_running_loop()))
        on_ready()

    return GracefulServer(app, settings.grace_seconds, start_serving)


def _run_workers(
    settings: ServerSettings,
    registry: ModelRegistry,
    listener: socket.socket,
    worker_count: int,
    on_ready: Callable[[], None],
    wait_for_settings: SettingsReader,
) -> None:
    loader = _ConfigurationLoader(settings, registry, retries_errors=False)

    def stop_retries() -> None:  # this process serves nothing, and its workers do their own retries
        for group in loader.registry.groups:
            group.stop_loading.set()

    def apply_settings(updated: ServerSettings) -> None:
        loader.load_configuration(updated)
        stop_retries()
        supervisor.update_workers(replace(updated, store=store).load_worker, updated)

    stop_retries()
    with settings.store.share_between_workers() as store:
        prepare_store(store)
        load_worker = replace(settings, store=store).load_worker
        supervisor = WorkerSupervisor(load_worker, listener, settings.grace_seconds, settings.logs)
        start_reload_thread(wait_for_settings, apply_settings)
        supervisor.run_workers(worker_count, on_ready)


def warn_if_exposed(address: str, requires_api_key: bool) -> None:
    if not requires_api_key and not is_loopback(address):
        logger.warning("listening on %s with no --api-key: anyone who can reach this machine can use it", address)
