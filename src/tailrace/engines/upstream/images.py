"""Image input for each type of upstream that supports it.

No `/v1/completions` route accepts images, so such a job uses a server-specific route. Each class here converts the
adapter's text request for that route, and converts the route's events back, so that the text code path is reused.
"""

import logging
from abc import ABC, abstractmethod
from base64 import b64decode
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any, ClassVar

from msgspec import DecodeError, json

from tailrace.engines import llamacpp_vision
from tailrace.engines.llamacpp_vision import LlamaVision
from tailrace.engines.upstream.adapters.base import JsonBody, UpstreamAdapter, UpstreamConfig
from tailrace.engines.upstream.adapters.llamacpp import LlamaCppAdapter, add_model_query
from tailrace.engines.upstream.adapters.ollama import NO_TRUNCATION_FIELDS, OllamaAdapter
from tailrace.engines.upstream.adapters.sglang import SGLangAdapter
from tailrace.engines.upstream.adapters.vllm import VllmAdapter
from tailrace.engines.upstream.errors import UpstreamError, UpstreamResponseError
from tailrace.engines.upstream.sync_client import MODEL_LOAD_TIMEOUT, HttpResponse
from tailrace.prompts.prompt import Media, Prompt

logger = logging.getLogger(__name__)

type SendRequest = Callable[[str, Any], Awaitable[HttpResponse]]
type EventConverter = Callable[[JsonBody], JsonBody]

_PROBE_IMAGE = Media(
    "image/png",
    b64decode("iVBORw0KGgoAAAANSUhEUgAAAEAAAABAAQAAAACCEkxzAAAAD0lEQVR42mNgGAWjgHwAAAJAAAHgTR1EAAAAAElFTkSuQmCC"),
)


class UpstreamVision(ABC):
    route: ClassVar[str]
    placeholder = ""

    def __init__(self, adapter: UpstreamAdapter, config: UpstreamConfig) -> None:
        self._client = adapter.client
        self._model = adapter.model
        self._config = config

    @abstractmethod
    def supports_images(self) -> bool:
        """Return whether the served model accepts images. Called once, at startup."""

    @abstractmethod
    def count_tokens(self, image: Media) -> int:
        """Return the token count of `image`. See `Vision.count_tokens`."""

    @abstractmethod
    async def build_body(self, text_body: JsonBody, prompt: Prompt, send_request: SendRequest) -> JsonBody:
        """Return the request body with images. `text_body` is the adapter's body for the same job without them."""

    def create_payload_converter(self) -> Callable[[bytes], bytes]:
        """Return a function that converts one response's events to the `/v1/completions` format."""
        convert_event = self._create_event_converter()

        def convert_payload(payload: bytes) -> bytes:
            try:
                return json.encode(convert_event(json.decode(payload, type=JsonBody)))
            except (KeyError, TypeError, AttributeError):
                raise UpstreamError(f"an event from {self.route} has an unexpected format") from None

        return convert_payload

    def _create_event_converter(self) -> EventConverter:
        return lambda event: event

    def _request_token_count(self, path: str, body: JsonBody, *keys: str, timeout: float = 60) -> int:
        """POST `body` to `path`, and return the integer at `keys`. An error response is raised as a client error."""
        response = self._client.send_request(path, body, timeout=timeout)
        if response.status != 200:
            raise UpstreamResponseError(response.body, response.status).convert_to_client_error(
                self._client.address.secrets
            )
        value: Any = response.decode_json(JsonBody)
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        if type(value) is not int:
            raise UpstreamError(f"the upstream's response to {path} has no token count")
        return value


class _LlamaCppVision(UpstreamVision):
    route = llamacpp_vision.ROUTE
    placeholder = LlamaVision.placeholder

    def supports_images(self) -> bool:
        if vision := LlamaVision.detect_support(self._request_json):
            self._vision = vision
        return vision is not None

    def count_tokens(self, image: Media) -> int:
        return self._vision.count_tokens(image)

    async def build_body(self, text_body: JsonBody, prompt: Prompt, send_request: SendRequest) -> JsonBody:
        """Refresh the media marker first: it changes when the server restarts or its router reloads the model."""
        if properties := (await send_request(add_model_query(self._model, "/props"), None)).decode_json(JsonBody):
            self._vision.marker = llamacpp_vision.get_media_marker(properties)
        return self._vision.build_body(text_body, prompt)

    def _create_event_converter(self) -> EventConverter:
        return llamacpp_vision.convert_to_completion_chunk

    def _request_json(self, path: str, body: JsonBody | None) -> JsonBody:
        response = self._client.send_request(
            add_model_query(self._model, path), body and {"model": self._model.id, **body}
        )
        with suppress(DecodeError):
            return json.decode(response.body, type=JsonBody)
        return {}


class _VllmUpstreamVision(UpstreamVision):
    route = "/inference/v1/generate"
    _TOP_LEVEL_FIELDS = ("model", "stream", "stream_options", "priority", "cache_salt")
    _DROPPED_FIELDS = ("prompt", "return_token_ids", "return_tokens_as_token_ids")

    def supports_images(self) -> bool:
        with_image = self._client.fetch_optional("/tokenize", JsonBody, self._build_chat_body(_PROBE_IMAGE)) or {}
        if not with_image.get("count") or self.count_tokens(_PROBE_IMAGE) <= 0:
            return False
        if self._client.send_request(self.route, {}).status in (403, 404, 405):  # vLLM 0.36 disables it with 403
            logger.warning("Image input is disabled for %s until vLLM has --enable-scale-out", self._model.id)
            return False
        return True

    def count_tokens(self, image: Media) -> int:
        return self._request_token_count(
            "/tokenize", self._build_chat_body(image), "count"
        ) - self._request_token_count("/tokenize", self._build_chat_body(), "count")

    async def build_body(self, text_body: JsonBody, prompt: Prompt, send_request: SendRequest) -> JsonBody:
        top_level, sampling = _split_body(text_body, self._TOP_LEVEL_FIELDS, self._DROPPED_FIELDS)
        return top_level | {
            "token_ids": prompt.token_ids,
            "content_parts": [{"type": "image_url", "url": image.url} for image in prompt.media],
            "sampling_params": sampling,
            "output_mode": "tokens" if self._config.tokenizer else "text",
        }

    def _create_event_converter(self) -> EventConverter:
        def convert_event(event: JsonBody) -> JsonBody:
            for choice in event.get("choices") or ():
                if entries := (choice.pop("logprobs", None) or {}).get("content"):
                    rows = [[entry, *entry["top_logprobs"]] for entry in entries]
                    choice["logprobs"] = _build_completion_logprobs(
                        [(candidate.get("token_id", candidate.get("token")), candidate["logprob"]) for candidate in row]
                        for row in rows
                    )
            return event

        return convert_event

    def _build_chat_body(self, *images: Media) -> JsonBody:
        parts = [{"type": "image_url", "image_url": {"url": image.url}} for image in images]
        message = {"role": "user", "content": [{"type": "text", "text": "Hello"}, *parts]}
        return {"model": self._model.id, "messages": [message]}


class _SGLangVision(UpstreamVision):
    route = "/generate"
    _TOP_LEVEL_FIELDS = ("stream", "priority", "cache_salt", "lora_path")
    _DROPPED_FIELDS = ("model", "prompt", "stream_options", "return_token_ids", "logprobs")
    _FIELD_NAMES: ClassVar = {"max_tokens": "max_new_tokens", "seed": "sampling_seed"}

    def supports_images(self) -> bool:
        return bool((self._client.fetch_optional("/model_info", JsonBody) or {}).get("has_image_understanding"))

    def count_tokens(self, image: Media) -> int:
        """Count by running the model, which is the only method that SGLang offers."""
        body = {"text": image.placeholder, "image_data": [image.url], "sampling_params": {"max_new_tokens": 1}}
        return self._request_token_count(self.route, body, "meta_info", "prompt_tokens")

    async def build_body(self, text_body: JsonBody, prompt: Prompt, send_request: SendRequest) -> JsonBody:
        top_level, sampling = _split_body(text_body, self._TOP_LEVEL_FIELDS, self._DROPPED_FIELDS)
        return top_level | {
            "return_logprob": "logprobs" in text_body,
            "top_logprobs_num": text_body.get("logprobs", 0),
            "input_ids": prompt.token_ids,
            "image_data": [image.url for image in prompt.media],
            "sampling_params": {self._FIELD_NAMES.get(name, name): value for name, value in sampling.items()},
        }

    def _create_event_converter(self) -> EventConverter:
        """Return a converter that uses the token count, since ids are cumulative or incremental by server flags."""
        total_count = 0

        def convert_event(event: JsonBody) -> JsonBody:
            nonlocal total_count
            if not (meta := event.get("meta_info")):
                return event
            new_count, total_count = meta["completion_tokens"] - total_count, meta["completion_tokens"]
            ids = event["output_ids"][-new_count:] if new_count else []
            choice = {"token_ids": ids, "finish_reason": (meta.get("finish_reason") or {}).get("type")}
            if new_count and (sampled := meta.get("output_token_logprobs")):
                pairs = zip(sampled[-new_count:], meta["output_top_logprobs"][-new_count:], strict=True)
                choice["logprobs"] = _build_completion_logprobs(
                    [(id, value) for value, id, _ in (sampled_token, *top)] for sampled_token, top in pairs
                )
            details = {"cached_tokens": meta.get("cached_tokens")}
            return {"choices": [choice], "usage": {"completion_tokens": total_count, "prompt_tokens_details": details}}

        return convert_event


class _OllamaVision(UpstreamVision):
    route = OllamaAdapter.route
    placeholder = "[img]"

    def supports_images(self) -> bool:
        model_info = self._client.fetch_optional("/api/show", JsonBody, {"model": self._model.id}) or {}
        return "vision" in (model_info.get("capabilities") or ())

    def count_tokens(self, image: Media) -> int:
        """Count by running the model, Ollama's only method. Different options would make it reload the model."""
        options = {"num_predict": 1, "num_ctx": self._config.context_length}
        body = {"model": self._model.id, "raw": True, "stream": False, "options": options, **NO_TRUNCATION_FIELDS}
        body |= {"prompt": "[img-0]", "images": [image.base64]}
        return self._request_token_count(self.route, body, "prompt_eval_count", timeout=MODEL_LOAD_TIMEOUT) - bool(
            self._config.added_bos
        )

    async def build_body(self, text_body: JsonBody, prompt: Prompt, send_request: SendRequest) -> JsonBody:
        text = prompt.format_with_markers((f"[img-{index}]" for index in range(len(prompt.media))), reserved="[img-")
        images = [image.base64 for image in prompt.media]
        return text_body | {"prompt": text.removeprefix(self._config.added_bos), "images": images}


_VISION_BY_KIND: dict[str, type[UpstreamVision]] = {
    LlamaCppAdapter.kind: _LlamaCppVision,
    VllmAdapter.kind: _VllmUpstreamVision,
    SGLangAdapter.kind: _SGLangVision,
    OllamaAdapter.kind: _OllamaVision,
}


def detect_vision(adapter: UpstreamAdapter, config: UpstreamConfig) -> UpstreamVision | None:
    """Return the image support for this upstream, or None if it has none."""
    vision_class = _VISION_BY_KIND.get(adapter.kind)
    return vision if vision_class and (vision := vision_class(adapter, config)).supports_images() else None


def _build_completion_logprobs(rows: Iterable[list[tuple[int | str, float]]]) -> JsonBody:
    """Return logprobs in the `/v1/completions` format. Each row is a token (id or text), then its alternatives."""
    named_rows = [
        [(f"token_id:{token}" if isinstance(token, int) else token, value) for token, value in row] for row in rows
    ]
    return {
        "tokens": [row[0][0] for row in named_rows],
        "token_logprobs": [row[0][1] for row in named_rows],
        "top_logprobs": [dict(row[1:]) for row in named_rows],
    }


def _split_body(text_body: JsonBody, top_level: tuple[str, ...], dropped: tuple[str, ...]) -> tuple[JsonBody, JsonBody]:
    """Split a request body into top-level fields and sampling parameters."""
    sampling = {name: value for name, value in text_body.items() if name not in (*top_level, *dropped)}
    return {name: text_body[name] for name in top_level if name in text_body}, sampling
