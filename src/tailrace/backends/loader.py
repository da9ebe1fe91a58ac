"""Builds the `ModelRegistry` from the operator's settings. Only this module selects a model's backend type.

A single source is loaded in the calling thread, which waits for its upstream to start. With several, one upstream must
not block the others, so each is loaded on its own thread. One that is unavailable, or slower than
`STARTUP_TIMEOUT_SECONDS`, is served as an `UnavailableModel` while its thread keeps retrying.
"""

import asyncio
import logging
import time
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING
from urllib.parse import unquote

from tailrace.backends.model_registry import ModelEntry, ModelGroup, ModelRegistry, UpstreamModelList
from tailrace.backends.protocol import Backend
from tailrace.backends.raw.backend import RawBackend
from tailrace.backends.served_model import (
    EmbeddingModel,
    LazyModel,
    ServedModel,
    UnavailableModel,
    run_in_daemon_thread,
)
from tailrace.errors import ChatOnlyError, SetupError, UpstreamUnavailableError
from tailrace.input_files import decode_os_string
from tailrace.models.config import InProcessRuntime, ModelSource, UpstreamRuntime
from tailrace.models.embedding_models import find_upstream_embedder, start_gguf_embedder

if TYPE_CHECKING:
    from tailrace.models.multi_model_upstream import MultiModelUpstream

logger = logging.getLogger(__name__)

STARTUP_TIMEOUT_SECONDS = 10.0
UNAVAILABLE_RETRY_SECONDS = 1.0
FAILED_RETRY_SECONDS = 30.0  # after any other error, which a load is slow to reach and unlikely to avoid

_CHAT_FALLBACK_WARNING = (
    "Falling back to its chat route with response repair, which is weaker: dropped text cannot be recovered, a "
    "truncated call that it closes looks complete, and the prompt, tool_choice and schemas are left to the upstream."
)


def load_backend(source: ModelSource) -> Backend:
    """Load the model and return its `RawBackend`. Blocks, and raises `SetupError`."""
    return RawBackend(source.load())


def load_model_registry(sources: Sequence[ModelSource], *, retries_errors: bool = False) -> ModelRegistry:
    """Load `sources` into a registry. Blocks, and raises `SetupError` if a source is invalid or fails to load.

    With several sources, an unavailable upstream is not an error. With `retries_errors`, no upstream's failure is.
    """
    _validate_sources(sources)
    groups = [_SourceGroup(source) for source in sources]
    if len(groups) == 1:
        groups[0].load_models()
    else:
        _load_groups(groups, STARTUP_TIMEOUT_SECONDS, retries_errors=retries_errors)
    return _build_registry(sources, groups)


def reload_model_registry(
    sources: Sequence[ModelSource], previous: ModelRegistry, *, retries_errors: bool = False
) -> ModelRegistry:
    """Return a registry of `sources` that shares the unchanged models of `previous`, which stays usable.

    Blocks, and raises `SetupError`. An unavailable upstream is an error if its URL is new, since that may be a typo.
    """
    _validate_sources(sources)
    previous_groups = [group for group in previous.groups if isinstance(group, _SourceGroup)]
    groups = [
        next((group for group in previous_groups if group.matches_source(source)), None) or _SourceGroup(source)
        for source in sources
    ]
    new_groups = [group for group in groups if group not in previous_groups]
    replaced_names = {group.source.name for group in previous_groups if not group.upstream_url and group not in groups}
    for source in (group.source for group in new_groups if not group.upstream_url):
        with _prefix_origin(source):
            if source.name is None:  # as from an empty file, which must not replace the models with the demo model
                raise SetupError("the configuration names no model and no upstream")
            if source.name in replaced_names:
                raise SetupError("changing an in-process model needs a restart: a reload would load a second copy")
    new_urls = {group.upstream_url for group in groups} - {group.upstream_url for group in previous_groups}
    try:
        _load_groups(new_groups, None, retries_errors=retries_errors, required_urls=new_urls)
        return _build_registry(sources, groups)
    except Exception:
        asyncio.run(ModelRegistry(new_groups).aclose())
        raise


class _SourceGroup(ModelGroup):
    """A `ModelGroup` that loads its models from a `ModelSource`."""

    def __init__(self, source: ModelSource) -> None:
        upstream = source.runtime if isinstance(source.runtime, UpstreamRuntime) else None
        self.upstream_url, _, fragment = (upstream.url if upstream else "").partition("#")
        upstream_name = source.name or unquote(fragment)
        name = source.served_name or upstream_name
        is_chat = upstream is not None and upstream.kind == "chat"
        super().__init__([UnavailableModel(name)], has_unknown_names=not (upstream_name if is_chat else name))
        self.source = source
        self._template_bytes = _read_template_bytes(source)

    def matches_source(self, source: ModelSource) -> bool:
        return source == self.source and _read_template_bytes(source) == self._template_bytes

    def load_models(self, *, waits_for_upstream: bool = True) -> None:
        source = self.source
        if isinstance(source.runtime, UpstreamRuntime) and not waits_for_upstream:
            source = replace(source, runtime=replace(source.runtime, wait_seconds=0))
        with _prefix_origin(source):
            entries = _load_source(source)
        for entry in entries:
            if isinstance(entry, ServedModel):
                entry.image_limits = source.defaults.images
        self.entries, self.has_unknown_names = entries, False

    def retry_until_loaded(self, first_attempt: Future[None]) -> None:
        """Wait for `first_attempt`, and repeat it until it succeeds or the group is closed. Blocks."""
        attempt, logged_cause = first_attempt, ""
        while error := attempt.exception():
            cause = str(error) if isinstance(error, SetupError) else f"loading failed with {type(error).__name__}"
            if cause != logged_cause and not self.stop_loading.is_set():
                logger.warning("%s. Its models return status 503 until a retry succeeds", logged_cause := cause)
            is_unavailable = isinstance(error, UpstreamUnavailableError)
            if self.stop_loading.wait(UNAVAILABLE_RETRY_SECONDS if is_unavailable else FAILED_RETRY_SECONDS):
                return
            attempt = run_in_daemon_thread(partial(self.load_models, waits_for_upstream=False))
        logger.info("the upstream of %s is now available", ", ".join(model.name for model in self.models))


def _read_template_bytes(source: ModelSource) -> bytes | None:
    try:
        return source.chat_template.read_bytes() if source.chat_template and source.chat_template.is_file() else None
    except OSError:  # loading the model reports it
        return None


def _load_groups(
    groups: Sequence[_SourceGroup],
    timeout_seconds: float | None,
    *,
    retries_errors: bool,
    required_urls: Collection[str] = (),
) -> None:
    """Load upstreams concurrently and in-process models in turn. An upstream in `required_urls` must be available."""
    started_at = time.monotonic()
    attempts = {
        group: run_in_daemon_thread(partial(group.load_models, waits_for_upstream=False))
        for group in groups
        if group.upstream_url
    }
    for group in groups:
        if group not in attempts:
            group.load_models()
    wait(attempts.values(), timeout_seconds and max(started_at + timeout_seconds - time.monotonic(), 0))
    for group, attempt in attempts.items():
        if attempt.done() and (error := attempt.exception()):
            is_retryable = isinstance(error, UpstreamUnavailableError) and group.upstream_url not in required_urls
            if not (is_retryable or retries_errors):
                raise error
    for group, attempt in attempts.items():
        if not attempt.done():
            logger.warning("%s is still loading, and returns status 503 until then", group.source.origin or "a model")
        if not attempt.done() or attempt.exception():
            run_in_daemon_thread(partial(group.retry_until_loaded, attempt))


def _validate_sources(sources: Sequence[ModelSource]) -> None:
    """Raise `SetupError` if a source is invalid, or if an alias could never select its model."""
    seen_aliases: set[str] = set()
    for source in sources:
        other_names = {other.served_name or other.name for other in sources if other is not source}
        with _prefix_origin(source):
            source.validate()
            for alias in source.aliases:
                if alias in seen_aliases or alias in other_names:
                    raise SetupError(f"--alias {alias!r} is already the name or an alias of another model")
        seen_aliases.update(source.aliases)


def _build_registry(sources: Sequence[ModelSource], groups: Sequence[ModelGroup]) -> ModelRegistry:
    seen_names: set[str] = set()
    aliases: dict[str, ModelGroup] = {}
    for source, group in zip(sources, groups, strict=True):
        aliases |= dict.fromkeys(source.aliases, group)
        for name in (entry.name for entry in group.entries if isinstance(entry, ServedModel) and entry.name):
            if name in seen_names:
                with _prefix_origin(source):
                    raise SetupError(f"an earlier model is also called {name}: give each a name of its own")
            seen_names.add(name)
    return ModelRegistry(groups, aliases)


@contextmanager
def _prefix_origin(source: ModelSource) -> Iterator[None]:
    """Prefix the message of a `SetupError` with the location of `source` in the config file."""
    try:
        yield
    except SetupError as error:
        if source.origin:
            error.args = (f"{source.origin}: {error}",)
        raise


def _load_source(source: ModelSource) -> list[ModelEntry]:
    """Load one source. Uses an upstream's chat route if its kind is `chat`, or if its raw route is unusable."""
    upstream, default_model = source.runtime, ""
    if not isinstance(upstream, UpstreamRuntime):
        return _load_raw_models(source)
    if upstream.kind != "chat":
        try:
            return _load_raw_models(source)
        except ChatOnlyError as error:
            if upstream.kind is not None:
                raise
            reason, _, advice = str(error).partition(": ")
            logger.warning("%s. %s For full support, %s", reason, _CHAT_FALLBACK_WARNING, advice)
            default_model = error.default

    from tailrace.backends.chat.loader import load_chat_backend

    return [ServedModel.from_backend(load_chat_backend(source, upstream, upstream_default=default_model))]


def _load_raw_models(source: ModelSource) -> list[ModelEntry]:
    if not (isinstance(source.runtime, UpstreamRuntime) and source.serves_all_models):
        return [_load_single_model(source)]

    from tailrace.models.multi_model_upstream import MultiModelUpstream  # an in-process engine needs no HTTP client

    multi_model = MultiModelUpstream(source, source.runtime)
    if not multi_model.initial_models:
        return [_load_single_model(source)]
    model_list = UpstreamModelList(
        multi_model.initial_models, multi_model.list_models, partial(_create_lazy_model, multi_model)
    )
    # A single model is loaded eagerly, as on any other upstream.
    return [model_list] if len(multi_model.initial_models) > 1 else [_load_single_model(source), model_list]


def _load_single_model(source: ModelSource) -> ServedModel:
    runtime = source.runtime
    if source.name and isinstance(runtime, InProcessRuntime):
        pass_through = start_gguf_embedder(source.name, runtime, source.context_length)
        if pass_through is not None:
            return EmbeddingModel(source.served_name or decode_os_string(source.name), pass_through)
    try:
        return ServedModel.from_backend(load_backend(source))
    except (ChatOnlyError, UpstreamUnavailableError):
        raise
    except SetupError as error:
        embedder = find_upstream_embedder(runtime) if isinstance(runtime, UpstreamRuntime) and not source.name else None
        if embedder is None:
            raise
        name, pass_through = embedder
        logger.info("%s is served only to embed or rerank. It cannot chat: %s", name, error)
        return EmbeddingModel(source.served_name or name, pass_through)


def _create_lazy_model(multi_model: "MultiModelUpstream", name: str, model_list: UpstreamModelList) -> LazyModel:
    def load_upstream_backend() -> Backend:
        try:
            return load_backend(multi_model.get_model_source(name))
        except SetupError as error:  # clients see this message, so remove the upstream's address
            raise SetupError(str(error).removeprefix(f"--upstream {multi_model.address.root}: ")) from error

    model = LazyModel(name, load_upstream_backend, multi_model.create_pass_through(name), model_list.refresh)
    model.image_limits = multi_model.get_model_source(name).defaults.images
    return model
