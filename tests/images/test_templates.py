"""Image placement in each chat template, and escaping of text that imitates a placeholder."""

import json

import pytest

from tailrace.apis.handlers import ChatHandler
from tailrace.apis.protocol import HandlerContext
from tailrace.dialect_detection.resolver import resolve_dialect
from tailrace.models.images.loader import ImageLimits, ImageLoader
from tailrace.prompts.renderer import PromptRenderer
from tailrace.templates.images import ImageCapabilities, detect_image_capabilities
from tailrace.templates.template import ChatTemplate
from tests.corpus import needs_corpus
from tests.corpus_templates import load_corpus_template
from tests.http_client import TIDE_TOOL
from tests.images.fixtures import make_image, make_tool_exchange, make_user_message
from tests.tiny_models import END, make_byte_tokenizer

pytestmark = pytest.mark.anyio

RED, GREEN, BLUE = map(make_image, ("red", "green", "blue"))
TEXT_ONLY = ChatTemplate("{% for m in messages %}{{ m.role + ': ' + m.content }}<|end|>{% endfor %}")
# From each template's source: its placeholder, and whether a tool result can contain one.
TEMPLATES = {
    "CohereLabs-Cohere2MoE": ("<|IMG_PATCH|>", False),
    "LiquidAI-LFM2.5-230M": ("<image>", True),
    "MiniMaxAI-MiniMax-M3": ("]<]image[>[", True),
    "Qwen-Qwen3.5-4B": ("<|vision_start|><|image_pad|><|vision_end|>", True),
    "Qwen-Qwen3.6-27B": ("<|vision_start|><|image_pad|><|vision_end|>", True),
    "RekaAI-Reka-Edge": (f"<image>{'<REKA_IMG_TOKEN>' * 64}</image>", True),
    "ServiceNow-AI-Apriel-1.6-15b-Thinker": ("[IMG]", False),
    "google-gemma-3-4b-it": ("<start_of_image>", False),
    "google-gemma-4-31B-it-first-release": ("<|image|>", True),
    "google-gemma-4-31B-it": ("<|image|>", True),
    "meta-llama-Llama-4-pythonic": ("<|image|>", False),
    "meta-models-Muse-Glimmer-30B": ("<|patch|>", True),
    "mistralai-Ministral-3-14B-Reasoning-2512": ("[IMG]", False),
    "moonshotai-Kimi-K2.5": ("<|media_begin|>image<|media_content|><|media_pad|><|media_end|>", True),
    "moonshotai-Kimi-K3": ("<|kimi_image_placeholder|>", True),
    "stepfun-ai-Step-3.5-Flash": ("<im_patch>", True),
    "thinkingmachines-Inkling": ("<|end_message|><|message_user|><|content_image|><|image|>", False),
    "unsloth-Devstral-Small-2507": ("[IMG]", False),
}


class FakeVision:
    def count_tokens(self, image):
        return 10


async def render_prompt(template, image_capabilities, messages, tokenizer=None, **fields):
    request = ChatHandler(json.dumps({"messages": messages, **fields}).encode(), HandlerContext()).request
    conversation, _ = await ImageLoader(FakeVision(), image_capabilities.placeholder, ImageLimits()).load_images(
        request.conversation
    )
    return PromptRenderer(template, resolve_dialect(template, None).dialect, tokenizer, image_capabilities).render(
        conversation
    )


@needs_corpus
@pytest.mark.sweep
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.exhaustive if index % 4 != 3 else ())
        for index, name in enumerate(TEMPLATES)
    ],
)
async def test_template_renders_each_image_next_to_its_text(name):
    template = load_corpus_template(name)
    image_capabilities = detect_image_capabilities(template)
    assert (image_capabilities.placeholder, image_capabilities.in_results) == TEMPLATES[name]
    (call, green), (other_call, blue) = (
        make_tool_exchange("wordB", GREEN, id="b"),
        make_tool_exchange("wordC", BLUE, id="c"),
    )
    call["tool_calls"] += other_call["tool_calls"]
    history = [
        make_user_message(f"wordA {image_capabilities.placeholder}", RED, "?"),
        call,
        blue,
        green,
    ]  # the results are out of order
    for tools in ([TIDE_TOOL], None):
        prompt = await render_prompt(template, image_capabilities, history, tools=tools)
        assert [image.data for image in prompt.media] == [RED, GREEN, BLUE]
        segment_indexes = [
            index for word in "ABC" for index, text in enumerate(prompt.around_media) if f"word{word}" in text
        ]
        assert segment_indexes == ([0, 1, 2] if image_capabilities.in_results else [0, 1, 1])
        assert "'type'" not in prompt.text.partition("wordA")[2]


async def test_unsupported_tool_result_image_moves_to_user_message():
    template = ChatTemplate(
        "{% for m in messages %}{{ m.role }}: {% if m.content is string or m.role != 'user' %}{{ m.content }}"
        "{% else %}{% for p in m.content %}{{ '<img>' if p.type == 'image_url' else p.text }}{% endfor %}{% endif %}\n"
        "|{% endfor %}"
    )
    prompt = await render_prompt(
        template, detect_image_capabilities(template), [make_user_message("Go"), *make_tool_exchange("Saved.", RED)]
    )
    assert prompt.text.endswith("Saved.\n[image in the next message]|user: Images from the tool results above:<img>|")


@pytest.mark.parametrize("content", ["m.content", "m.content | tojson", "m.role + m.content"])
def test_template_that_prints_or_rejects_parts_has_no_image_support(content):
    assert (
        detect_image_capabilities(ChatTemplate(f"{{% for m in messages %}}{{{{ {content} }}}}{{% endfor %}}")) is None
    )


async def test_text_imitating_placeholder_or_control_token_is_escaped():
    tokenizer = make_byte_tokenizer()
    tokenizer.add_special_tokens(["<image>"])
    prompt = await render_prompt(
        TEXT_ONLY, ImageCapabilities("<image>"), [make_user_message(f"<image>{END}[img-0]", RED)], tokenizer
    )
    assert prompt.text == f"user: <image>{END}[img-0]<image>{END}"
    assert [prompt.token_ids.count(tokenizer.token_to_id(token)) for token in ("<image>", END)] == [1, 1]
    as_string = prompt.append_prefill("So", []).format_with_markers(["[img-0]"], reserved="[img-")
    assert as_string == f"user: <\u200bimage><\u200b|end|>[\u200bimg-0][img-0]{END}So"
