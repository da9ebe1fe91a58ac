"""The engine for every type of upstream server.

An upstream may send an error as the first event of a 200 stream, so `generate` waits for the first step.

Nothing is buffered: the socket is read when a step is requested, and closing it cancels the upstream request.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from hashlib import blake2b
from typing import Any

import aiohttp
import msgspec

from tailrace.engines.detokenizer import Detokenizer, create_bytes_lookup
from tailrace.engines.early_error_detection import wait_for_first_step
from tailrace.engines.llamacpp_tokens import attach_tokens
from tailrace.engines.prefix_warmup import PrefixWarmer
from tailrace.engines.prompt_logprobs import generate_with_prompt_logprobs
from tailrace.engines.protocol import Job, Step
from tailrace.engines.upstream import batching_reader
from tailrace.engines.upstream.adapters.base import UpstreamAdapter, UpstreamConfig
from tailrace.engines.upstream.adapters.llamacpp import LlamaCppAdapter
from tailrace.engines.upstream.async_client import TRANSPORT_ERRORS, AsyncClient, Timeouts, raise_for_status
from tailrace.engines.upstream.errors import UpstreamTimeoutError
from tailrace.engines.upstream.images import UpstreamVision
from tailrace.engines.upstream.model_change_detector import ModelMonitor
from tailrace.engines.upstream.pass_through import UpstreamPassThrough
from tailrace.engines.upstream.stream_decoder import StreamDecoder, TokenStreamDecoder
from tailrace.engines.upstream.stream_state import PacketSource, UpstreamStream
from tailrace.engines.upstream.sync_client import HttpResponse

_MAX_METADATA_BYTES = 2**22
_MIN_BATCH_COUNT = 16  # per `max_tokens`, so that recovery can close reasoning while tokens remain for an answer

# Session affinity headers, by which a router keeps a conversation on the engine that has its prefix cached.
_ROUTING_HEADERS = ("x-session-id", "x-smg-routing-key")  # checked first by the vLLM and SGLang routers
_SESSION_HEADERS = (*_ROUTING_HEADERS, "x-session-affinity", "x-claude-code-session-id", "session-id", "session_id")
_TENANT_HEADERS = ("x-user-id", "x-tenant-id")
_TRACING_HEADERS = ("x-request-id", "x-correlation-id", "x-trace-id", "traceparent", "tracestate")


class UpstreamEngine:
    def __init__(
        self,
        adapter: UpstreamAdapter,
        config: UpstreamConfig,
        timeouts: Timeouts | None = None,
        vision: UpstreamVision | None = None,
    ) -> None:
        self.capabilities = replace(adapter.get_capabilities(), vision=vision)
        self._vision = vision
        self._job_lock = asyncio.Lock() if config.is_single_job else nullcontext()
        self.pass_through = UpstreamPassThrough(
            adapter.client.address,
            {"model": adapter.model.id},
            adapter.loras,
            supports_echo=adapter.supports_echo,
            has_properties=adapter.has_properties,
            job_lock=self._job_lock,
            capabilities=self.capabilities,
        )
        self._adapter = adapter
        self._config = config
        self._lookup_bytes = None if config.tokenizer is None else create_bytes_lookup(config.tokenizer)
        self._timeouts = timeouts or Timeouts()
        self._client = AsyncClient(adapter.client.address, self._timeouts, keep_alive=adapter.supports_keep_alive)
        self._model_monitor = ModelMonitor(adapter, config, self._request_metadata)
        self._prefix_warmer = PrefixWarmer(self._run_job) if adapter.needs_prefix_warmup else None
        self._cancelled_at: float | None = None  # when the last job was cancelled, if it was

    def generate(self, job: Job) -> AbstractAsyncContextManager[AsyncIterator[Step]]:
        return self._prefix_warmer.run_job(job) if self._prefix_warmer else self._run_job(job)

    def _run_job(self, job: Job) -> AbstractAsyncContextManager[AsyncIterator[Step]]:
        steps = self._recover_omitted_tokens(self._generate_steps(job)) if job.by_token else self._generate_steps(job)
        return wait_for_first_step(steps, self._timeouts.first_step, self._get_first_step)

    def get_token_bytes(self, token_ids: Sequence[int]) -> Sequence[bytes] | None:
        return (
            [self._lookup_bytes(id) for id in token_ids]
            if self._lookup_bytes
            else self._adapter.get_token_bytes(token_ids)
        )

    async def is_ready(self) -> bool:
        if self._adapter.client.address.swap_root:  # a request to the model's own server would load it
            return await self.pass_through.is_ready()
        return await self._model_monitor.is_ready()

    async def aclose(self) -> None:
        await self.pass_through.aclose()
        await self._client.aclose()

    async def _get_first_step(self, steps: AsyncIterator[Step]) -> Step:
        timeout = self._timeouts.first_token
        try:
            async with asyncio.timeout(timeout):
                return await anext(steps)
        except TimeoutError:
            raise UpstreamTimeoutError(f"the upstream sent no token in {timeout:g} seconds") from None

    async def _generate_steps(self, job: Job) -> AsyncGenerator[Step, None]:
        """Yield steps, reading only on demand, so that a slow client applies backpressure to the upstream."""
        with self._client.translate_errors():
            async with self._job_lock, self._open_stream(job) as (decoder, source):
                stream, trailer_timeout = UpstreamStream(decoder), self._timeouts.usage
                while stream.is_open:
                    await stream.read_packet(source, trailer_timeout)
                    while step := decoder.pop_step():
                        yield step
                stream.raise_if_failed()
        final_step = decoder.build_final_step(job.input.length)
        if decoder.last_payload:  # empty if tailrace ended the reply before the upstream's final event
            final_step.timings = self._adapter.parse_timings(decoder.last_payload)
        yield final_step

    async def _recover_omitted_tokens(self, steps: AsyncGenerator[Step, None]) -> AsyncGenerator[Step, None]:
        async with aclosing(steps):
            async for step in steps:
                if step.text and 0 < len(step.logprobs) < step.tokens:
                    attach_tokens(
                        step, await asyncio.to_thread(self._adapter.recover_omitted_tokens, step.logprobs, step.tokens)
                    )
                yield step

    @asynccontextmanager
    async def _open_stream(self, job: Job) -> AsyncIterator[tuple[StreamDecoder, PacketSource]]:
        """Send `job`, and yield its decoder and response body. Exiting early closes the connection and cancels it."""
        if self._config.is_single_job and self._cancelled_at is not None:
            await asyncio.sleep(self._cancelled_at + self._timeouts.disconnect - time.monotonic())
        sent_at, interval = time.monotonic(), self._get_read_interval(job)
        async with await self._send_job(job, {"Connection": "close"} if interval > 1 else {}) as response:
            connection = response.connection  # None if the entire response has arrived
            await self._model_monitor.verify_model(connection and connection.protocol, sent_at)
            await raise_for_status(response)
            try:
                decoder = self._create_decoder(job)
                yield (
                    decoder,
                    batching_reader.create_packet_source(
                        response, job.step_batching, interval, decoder.get_token_count
                    ),
                )
            finally:
                self._cancelled_at = None if response.content.is_eof() else time.monotonic()

    def _get_read_interval(self, job: Job) -> int:
        """Return the tokens per socket read. It is 1 unless the upstream itself ends the job, and so the connection."""
        if job.step_batching is None or job.by_token or not batching_reader.IS_SUPPORTED:
            return 1
        ends_job = self.capabilities.takes_end_ids and not self._adapter.should_omit_limit(job, self._config)
        is_plain_http = self._client.address.build_url("/").startswith("http:")  # a TLS handshake would add latency
        return min(job.step_batching.interval, job.max_tokens // _MIN_BATCH_COUNT) if ends_job and is_plain_http else 1

    def _create_decoder(self, job: Job) -> StreamDecoder:
        config, capabilities = self._config, self.capabilities
        lookup_bytes = self._lookup_bytes if capabilities.gives_token_ids else None
        parse_token_update = partial(
            self._adapter.parse_token_update, top_count=job.logprobs or 0, lookup_bytes=self._lookup_bytes
        )
        return (partial(TokenStreamDecoder, parse_token_update) if job.by_token else StreamDecoder)(
            self._adapter.parse_event,
            config.end_tokens,
            stops_on_end_tokens=capabilities.takes_end_ids,
            emitted_end_tokens=self._adapter.emitted_end_tokens,
            decode=Detokenizer(lookup_bytes, frozenset(), job.max_tokens).decode_text if lookup_bytes else None,
            convert_event=self._vision.create_payload_converter() if self._vision and job.input.media else None,
            max_tokens=job.max_tokens if self._adapter.should_omit_limit(job, config) else None,
        )

    async def _request_metadata(self, path: str, body: Any) -> HttpResponse:
        """Send a short metadata request. On a timeout or connection error, return a response with status 0."""
        data = None if body is None else msgspec.json.encode(body)
        with suppress(TimeoutError, *TRANSPORT_ERRORS):
            async with asyncio.timeout(self._timeouts.model_check):
                return await self._client.fetch_response(path, data, max_bytes=_MAX_METADATA_BYTES)
        return HttpResponse(0, "", b"")

    async def _send_job(self, job: Job, headers: dict[str, str]) -> aiohttp.ClientResponse:
        route, fields = self._adapter.route, self._adapter.build_body(job, self._config)
        if self._vision and job.input.media:
            route, fields = self._vision.route, await self._vision.build_body(fields, job.input, self._request_metadata)
        return await self._client.send_request(
            route, msgspec.json.encode(fields), _build_affinity_headers(job) | headers
        )


def _build_affinity_headers(job: Job) -> dict[str, str]:
    """Return the affinity and tracing headers, which are the only client headers that are forwarded."""
    values = {name: job.headers.get(name, "") for name in (*_SESSION_HEADERS, *_TENANT_HEADERS, *_TRACING_HEADERS)}
    forwarded = {name: value for name, value in values.items() if value and value.isascii() and value.isprintable()}
    session_id = next(
        (forwarded[name] for name in (*_SESSION_HEADERS, *_TENANT_HEADERS) if name in forwarded), None
    ) or _derive_session_id(job)
    return dict.fromkeys(_ROUTING_HEADERS, session_id) | forwarded


def _derive_session_id(job: Job) -> str:
    """Derive a session id for a conversation without one, since a router cannot match prefixes in token ids."""
    return blake2b(f"{job.cache_salt}\n{job.opening}".encode(errors="replace"), digest_size=12).hexdigest()


class LlamaCppEngine(UpstreamEngine):
    """Adds prompt logprobs. llama-server's `/v1/completions` ignores `echo`, so such requests cannot be proxied."""

    def __init__(self, adapter: LlamaCppAdapter, config: UpstreamConfig, vision: UpstreamVision | None = None) -> None:
        super().__init__(adapter, config, vision=vision)
        vocabulary_size = adapter.model.meta.n_vocab if adapter.model.meta else None
        self.capabilities = replace(self.capabilities, scores_prompts=True, vocabulary_size=vocabulary_size or None)
        self._vocabulary = adapter.vocabulary

    def generate(self, job: Job) -> AbstractAsyncContextManager[AsyncIterator[Step]]:
        if job.scores_prompt:
            return generate_with_prompt_logprobs(job, self._run_job, self._vocabulary.get_token_bytes)
        return super().generate(job)

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return self._vocabulary.encode(text, add_special_tokens=add_special_tokens)

    def decode(self, token_ids: Sequence[int]) -> str:
        return self._vocabulary.decode(token_ids)
