"""Image input for llama.cpp, in-process or upstream.

It accepts images only on its native `/completion` route, and only with a string prompt. It parses every control token
in that string, inserts an image at each *media marker*, and adds the BOS token itself. That route's chunks are
converted to the `/v1/completions` format, so that one decoder handles prompts with and without images.
"""

from collections.abc import Callable, Mapping
from typing import Any, Self

from tailrace.errors import EngineError
from tailrace.prompts.prompt import Media, Prompt

ROUTE = "/completion"

type JsonObject = dict[str, Any]
type RequestJson = Callable[[str, JsonObject | None], JsonObject]  # (path, body) -> response, including errors

_PLACEHOLDER = "<__media__>"  # also the media marker of versions that report none


class LlamaVision:
    placeholder = _PLACEHOLDER

    def __init__(self, request_json: RequestJson, properties: Mapping[str, Any]) -> None:
        self._request_json = request_json
        self.marker = get_media_marker(properties)
        self._bos = properties.get("bos_token", "") if self._count_text_tokens("") else ""

    @classmethod
    def detect_support(cls, request_json: RequestJson) -> Self | None:
        """Return an instance, or None if the model was loaded without a multimodal projector."""
        properties = request_json("/props", None)
        return cls(request_json, properties) if properties.get("modalities", {}).get("vision") else None

    def count_tokens(self, image: Media) -> int:
        """Return the token count of `image`. Neither counting method runs the model."""
        text, image_part = {"type": "text", "text": "Hello"}, {"type": "image_url", "image_url": {"url": image.url}}
        chats = ({"messages": [{"role": "user", "content": parts}]} for parts in ([text, image_part], [text]))
        with_image, without_image = (
            self._request_json("/v1/chat/completions/input_tokens", chat).get("input_tokens") for chat in chats
        )
        return int(with_image - without_image) if with_image and without_image else self._count_by_overflow(image)

    def build_body(self, text_body: JsonObject, prompt: Prompt) -> JsonObject:
        """Return the request body for a prompt with images, given the text-only `/v1/completions` body."""
        text = prompt.format_with_markers([self.marker] * len(prompt.media), reserved=self.marker).removeprefix(
            self._bos
        )
        multimodal_prompt = {"prompt_string": text, "multimodal_data": [image.base64 for image in prompt.media]}
        return {**text_body, "prompt": multimodal_prompt, "n_predict": text_body.get("max_tokens", -1)}

    def _count_by_overflow(self, image: Media) -> int:
        """Count image tokens from a context overflow error, the only place where older versions report them."""
        properties = self._request_json("/props", None)
        filler = " a" * (properties.get("default_generation_settings", {}).get("n_ctx", 0) + 1)
        multimodal_prompt = {"prompt_string": get_media_marker(properties) + filler, "multimodal_data": [image.base64]}
        error = self._request_json(ROUTE, {"prompt": multimodal_prompt, "n_predict": 1}).get("error", {})
        if "n_prompt_tokens" not in error:
            raise EngineError(f"llama.cpp did not count the image's tokens: {error.get('message', 'no reason given')}")
        return int(error["n_prompt_tokens"]) - self._count_text_tokens(filler)

    def _count_text_tokens(self, text: str) -> int:
        return len(self._request_json("/tokenize", {"content": text, "add_special": True}).get("tokens", ()))


def get_media_marker(properties: Mapping[str, Any]) -> str:
    """Return the media marker from `/props`. It differs for each server process."""
    return str(properties.get("media_marker", _PLACEHOLDER))


def convert_to_completion_chunk(chunk: JsonObject) -> JsonObject:
    if "content" not in chunk:  # an error
        return chunk
    finish = ("length" if chunk.get("stop_type") == "limit" else "stop") if chunk.get("stop") else None
    logprobs = chunk.get("completion_probabilities")
    choice = {"text": chunk["content"], "finish_reason": finish, "logprobs": logprobs and {"content": logprobs}}
    timings = chunk.get("timings")
    usage = timings and {
        "completion_tokens": timings.get("predicted_n"),
        "prompt_tokens_details": {"cached_tokens": timings.get("cache_n")},
    }
    return {"choices": [choice], "timings": timings, "usage": usage if finish else None}
