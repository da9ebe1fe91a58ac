"""Image inputs for vLLM, whose processor expands each placeholder in the token ids to the image's tokens."""

import asyncio
from io import BytesIO
from typing import Any

from PIL import Image
from tokenizers import Tokenizer

from tailrace.hosts.vllm.errors import convert_validation_errors
from tailrace.prompts.prompt import Media, Prompt


def get_max_images(client: Any) -> int:
    """Return the maximum number of images per prompt, set by the model and --limit-mm-per-prompt."""
    processor = client.renderer.mm_processor
    return int(processor.info.allowed_mm_limits.get("image", 0)) if processor else 0


def build_renderer_input(prompt: Prompt) -> dict[str, Any]:
    """Return the input for vLLM's renderer. Only image headers are read here; vLLM decodes on its own thread."""
    renderer_input: dict[str, Any] = {"prompt_token_ids": prompt.token_ids}
    if prompt.media:
        renderer_input["multi_modal_data"] = {"image": [Image.open(BytesIO(image.data)) for image in prompt.media]}
    return renderer_input


class VllmVision:
    placeholder = ""

    def __init__(self, client: Any, tokenizer: Tokenizer) -> None:
        self._renderer = client.renderer
        self._tokenizer = tokenizer
        self._loop = asyncio.get_running_loop()

    def count_tokens(self, image: Media) -> int:
        """Return the image's token count. Skips vLLM's cache, which would record the image as sent to the engine."""
        ids = self._tokenizer.encode(image.placeholder, add_special_tokens=False).ids
        image_prompt = build_renderer_input(Prompt(image.placeholder, ids, media=(image,)))
        render_coroutine = self._renderer.render_cmpl_async([image_prompt], skip_mm_cache=True)
        with convert_validation_errors():
            (rendered,) = asyncio.run_coroutine_threadsafe(render_coroutine, self._loop).result()
        return len(rendered["prompt_token_ids"])
