"""Minimal templates that mimic real model families, and factories for Chat messages."""

import json
from functools import cache

from tailrace.templates.template import ChatTemplate
from tests.fake_tokenizers import make_byte_level_tokenizer, make_renderer
from tests.prompts.samples import make_tool

TOOLS = [make_tool("weather"), make_tool("tides")]
_TOOL_LIST = "{% for t in tools or [] %}{{ t | tojson }}\n{% endfor %}"
_JSON_CALLS = (
    "{% for c in m.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n</tool_call>{% endfor %}'
)

# Renders reasoning only after the last user message, and includes the tool name in each result.
CHATML = (
    "{% set ns = namespace(user=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set ns.user = loop.index %}{% endif %}{% endfor %}"
    + _TOOL_LIST
    + "{% for m in messages %}<|im_start|>{{ m.role }}{{ ' ' + m.name if m.role == 'tool' and m.name }}{{ '\\n' }}"
    "{% if m.reasoning_content and loop.index > ns.user %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ m.content }}" + _JSON_CALLS + "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
NUMBERED_TURNS_TEMPLATE = CHATML.replace("<|im_start|>{{ m.role }}", "<|im_start|>{{ loop.index }} {{ m.role }}")


@cache
def get_fake_model(source=CHATML, make_tokenizer=make_byte_level_tokenizer):
    return FakeModel(*make_renderer(ChatTemplate(source, eos_token="<|im_end|>"), make_tokenizer))


class FakeModel:
    """A renderer and its tokenizer, with helpers that simulate model output."""

    def __init__(self, renderer, tokenizer):
        self.renderer, self.tokenizer = renderer, tokenizer

    def encode_text(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def encode_per_character(self, text):
        """Encode `text` with one token per character, which is not the canonical tokenization."""
        return [id for character in text for id in self.encode_text(character)]

    def decode_ids(self, ids):
        return self.tokenizer.decode(ids, skip_special_tokens=False)

    def get_extension(self, model_output, messages, tools=TOOLS, **options):
        """Return the text that `extend` appends after `model_output`, and the kinds of its notices."""
        ids = self.renderer.render([make_user_message("Q")], tools, **options).token_ids + self.encode_text(
            model_output
        )
        prompt = self.renderer.extend(ids, messages, tools, **options)
        assert prompt.token_ids[: len(ids)] == ids
        return self.decode_ids(prompt.token_ids[len(ids) :]), [notice.kind for notice in prompt.notices]


def make_user_message(text):
    return {"role": "user", "content": text}


def make_assistant_message(text="", *calls, reasoning=None):
    return {"role": "assistant", "content": text, "tool_calls": list(calls), "reasoning_content": reasoning}


def make_call(number, name="weather", city="Oban, Argyll"):
    function = {"name": name, "arguments": json.dumps({"city": city})}
    return {"id": f"call{number:05}", "type": "function", "function": function}


def make_tool_result(number, text="Rain"):
    return {"role": "tool", "tool_call_id": f"call{number:05}", "content": text}
