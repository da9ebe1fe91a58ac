"""A served model: its name, its chat backend, and the pass-through for its other routes."""

import asyncio
import logging
import threading
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from tailrace.backends.protocol import Backend
from tailrace.engines.pass_through import HasPassThrough, PassThrough, PropertiesProvider
from tailrace.errors import ModelUnavailableError, RequestError, SetupError
from tailrace.models.images.loader import ImageLimits

if TYPE_CHECKING:  # an in-process engine may need no HTTP client
    from tailrace.engines.upstream.pass_through import UpstreamPassThrough

logger = logging.getLogger(__name__)


RETRY_SECONDS = 5.0  # minimum delay before retrying a failed model load


@runtime_checkable
class MultiModelBackend(Protocol):
    """A backend whose `adapters` are other upstream models, each with its own context length."""

    def get_context_length(self, name: str) -> int: ...


@runtime_checkable
class HasKnownFeatures(Protocol):
    """A backend that renders prompts itself, and so knows what its model supports."""

    @property
    def is_reasoning_model(self) -> bool: ...

    @property
    def accepts_images(self) -> bool: ...


class ServedModel:
    """A model that is loaded at startup."""

    aliases: Collection[str] = ()  # accepted in requests, but not listed
    supports_chat = True
    image_limits = ImageLimits()  # for pass-through requests

    def __init__(self, name: str, loaded_backend: Backend | None, pass_through: PassThrough | None) -> None:
        self.name = name
        self.loaded_backend = loaded_backend
        self.pass_through = pass_through

    @classmethod
    def from_backend(cls, backend: Backend) -> "ServedModel":
        return cls(backend.name, backend, backend.pass_through if isinstance(backend, HasPassThrough) else None)

    @property
    def adapters(self) -> Sequence[str]:
        return self.loaded_backend.adapters if self.loaded_backend else ()

    @property
    def accepts_chat_body(self) -> bool:
        return self.loaded_backend is not None and self.loaded_backend.accepts_chat_body

    @property
    def is_loaded(self) -> bool:
        return self.loaded_backend is not None or (self.pass_through is not None and not self.supports_chat)

    @property
    def may_reason(self) -> bool:
        """False only if the model is known not to reason."""
        return not isinstance(self.loaded_backend, HasKnownFeatures) or self.loaded_backend.is_reasoning_model

    @property
    def may_accept_images(self) -> bool:
        """False only if the model is known to have no vision."""
        return not isinstance(self.loaded_backend, HasKnownFeatures) or self.loaded_backend.accepts_images

    def accepts_model_name(self, name: str) -> bool:
        """Return whether the loaded backend accepts `name`, which an upstream may do without listing it."""
        return self.loaded_backend is not None and self.loaded_backend.accepts_model_name(name)

    def get_context_length(self, name: str) -> int:
        """Return the context length for `name`, or 0 if it is unknown or the model is not loaded."""
        if isinstance(self.loaded_backend, MultiModelBackend):
            return self.loaded_backend.get_context_length(name)
        return self.loaded_backend.context_length if self.loaded_backend else 0

    def build_unsupported_route_error(self, route: str) -> RequestError:
        """Return the error for a `route` that the model's engine does not support."""
        requirement = {
            "/v1/embeddings": "an embedding model, as a GGUF file or on an --upstream",
            "/v1/rerank": "a reranking model, as a GGUF file or on an --upstream",
            "/infill": "a GGUF file of a text generation model, or llama-server as the --upstream",
        }.get(route, "a GGUF file or an --upstream")
        message = f"model: the engine that runs {self.name} has no {route}, which needs {requirement}"
        return RequestError(message, param="model", code="unsupported_route")

    async def get_backend(self) -> Backend:
        """Return the chat backend. Raises `ReplyError` if the model does not support chat or is unavailable."""
        if self.loaded_backend is None:
            message = f"model: {self.name} only embeds or reranks, so it cannot answer on this route"
            raise RequestError(message, param="model", code="unsupported_route")
        return self.loaded_backend

    async def fetch_properties(self) -> bytes | None:
        """Return the body of `GET /props` if llama-server runs the model, else None. Raises `ReplyError`."""
        pass_through = self.pass_through
        return await pass_through.fetch_properties() if isinstance(pass_through, PropertiesProvider) else None

    async def is_ready(self) -> bool:
        return await (await self.get_backend()).is_ready()

    async def aclose(self) -> None:
        if self.loaded_backend:
            await self.loaded_backend.aclose()


class EmbeddingModel(ServedModel):
    """An embedding or reranking model. It has no chat template, and so no backend."""

    supports_chat = False
    pass_through: "UpstreamPassThrough"

    def __init__(self, name: str, pass_through: "UpstreamPassThrough") -> None:
        super().__init__(name, None, pass_through)

    async def is_ready(self) -> bool:
        return await self.pass_through.is_ready()

    async def aclose(self) -> None:
        await self.pass_through.aclose()


class UnavailableModel(ServedModel):
    """The placeholder for a model whose upstream has not responded yet."""

    def __init__(self, name: str) -> None:
        super().__init__(name, None, None)

    def build_error(self) -> ModelUnavailableError:
        message = f"the upstream of {self.name or 'this model'} is unavailable; the server's log has the cause"
        return ModelUnavailableError(message, code="model_unavailable")

    async def get_backend(self) -> Backend:
        raise self.build_error()

    async def is_ready(self) -> bool:
        return False


class LazyModel(ServedModel):
    """A model of a multi-model upstream. Its template and dialect are loaded on its first chat request."""

    def __init__(
        self,
        name: str,
        load_backend: Callable[[], Backend],
        pass_through: "UpstreamPassThrough",
        is_listed: Callable[[], Awaitable[bool]],
    ) -> None:
        super().__init__(name, None, pass_through)
        self._initial_pass_through = pass_through
        self._load_backend = load_backend
        self._is_listed = is_listed
        self._load_future: Future[None] | None = None
        self._load_error = ""
        self._failed_at = 0.0

    async def get_backend(self) -> Backend:
        """Load the backend if needed. Concurrent requests share one attempt, which survives their disconnection."""
        if self.loaded_backend is None and self.supports_chat:
            may_retry = time.monotonic() - self._failed_at > RETRY_SECONDS
            if self._load_future is None or (self._load_future.done() and may_retry):
                self._load_future = run_in_daemon_thread(self._try_load_backend)
            await asyncio.wrap_future(self._load_future)
            if self.loaded_backend is None:
                raise ModelUnavailableError(f"the model {self.name} cannot be used: {self._load_error}")
        return await super().get_backend()

    async def is_ready(self) -> bool:
        if self.loaded_backend:
            return await self.loaded_backend.is_ready()
        return not self._load_error and await self._is_listed()

    async def aclose(self) -> None:
        await self._initial_pass_through.aclose()
        await super().aclose()

    def _try_load_backend(self) -> None:
        if self.loaded_backend is not None:  # the previous attempt finished just as this one was scheduled
            return
        try:
            backend = self._load_backend()
        except SetupError as error:
            self._load_error, self._failed_at = str(error), time.monotonic()
            logger.warning("the model %s cannot be used: %s", self.name, error)
        else:
            self.pass_through = (
                ServedModel.from_backend(backend).pass_through or self.pass_through
            )  # the backend's pass-through also knows the LoRA adapters
            self.loaded_backend = backend
            logger.info("the model %s is ready, with the %s dialect", self.name, backend.dialect.name)


def run_in_daemon_thread[Result](function: Callable[[], Result]) -> Future[Result]:
    """Run `function` on a daemon thread, so a hung upstream cannot exhaust the render pool or block shutdown."""
    future: Future[Result] = Future()
    future.set_running_or_notify_cancel()  # a cancelled waiter can no longer cancel the future

    def run_function() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run_function, name="tailrace-lookup", daemon=True).start()
    return future
