"""Compares token ids and masks with those of `renderers` and TRL. `test_peers.py` runs this in their venv."""

import inspect
import json
import re
import sysconfig
from datetime import date
from itertools import groupby
from pathlib import Path

import pytest
import renderers
from renderers.configs import CustomRendererConfig, config_from_name
from transformers import PreTrainedTokenizerFast

from tailrace.dialect_detection.resolver import resolve_dialect
from tailrace.templates.template import ChatTemplate
from tailrace.training.renderer import Renderer
from tests.corpus import needs_corpus
from tests.corpus_templates import load_corpus_template
from tests.fake_tokenizers import make_fake_tokenizer
from tests.training.templates import CHATML, TOOLS, get_fake_model, make_call, make_tool_result, make_user_message

TRL = Path(sysconfig.get_path("purelib"), "trl/chat_templates")
SYSTEM = {"role": "system", "content": "Be brief."}
_REASONING_START_PATTERN = re.compile(r"(<think>\n?|<\|channel>thought\n)«")
THINKING = {"enable_thinking": True}
ADAPTER_CONFIG = CustomRendererConfig(import_path="tailrace.hosts.renderers.TailraceRenderer")


def build_tool_loop(template, has_calls=True):
    """Build a conversation with two tool steps. Arguments are objects, as `apply_chat_template` requires."""
    reasoning = {"reasoning_content": "Hm.", "thinking": "Hm."} if template.capabilities.reasoning else {}
    messages = [SYSTEM, make_user_message("Q")]
    for number in range(2 if has_calls else 0):
        tool_call = make_call(number)
        tool_call["function"]["arguments"] = json.loads(tool_call["function"]["arguments"])
        messages += [
            {"role": "assistant", "content": "", "tool_calls": [tool_call], **reasoning},
            make_tool_result(number) | {"name": "weather"},
        ]
    return [*messages, {"role": "assistant", "content": "Done.", **reasoning}]


def make_renderer_and_tokenizer(template, more=()):
    """Return a `Renderer` and the same tokenizer wrapped for transformers."""
    dialect = resolve_dialect(template, None).dialect
    tokenizer = make_fake_tokenizer(template, dialect, extra_tokens=more)
    tokens = {"bos_token": template.bos_token or None, "eos_token": template.eos_token or None}
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, clean_up_tokenization_spaces=False, **tokens)
    return Renderer(template, dialect, tokenizer, variables=THINKING), wrapped


def format_masked_text(tokenizer, ids, mask):
    """Decode `ids`, with brackets around each span in which `mask` is true."""
    groups = groupby(zip(ids, map(bool, mask), strict=True), lambda item: item[1])
    texts = ((is_generated, tokenizer.decode([id for id, _ in group])) for is_generated, group in groups)
    return "".join(f"«{text}»" if is_generated else text for is_generated, text in texts)


def assert_matches_peer(tokenizer, sample, ids, mask, difference):
    """Assert that `difference`, a pair of our text and the peer's, occurs, or that the ids are equal if it is None.

    The masks must then be equal too, except that a peer may also train on tokens that no model generates: a reasoning
    start tag that is in the prompt, and a newline after the end token.
    """
    ours, theirs = (
        format_masked_text(tokenizer, sample.token_ids, sample.mask),
        format_masked_text(tokenizer, ids, mask),
    )
    if difference:
        assert (difference[0] in ours, difference[0] in theirs, difference[1] in theirs) == (True, False, True), theirs
        return
    assert ids == sample.token_ids
    assert _REASONING_START_PATTERN.sub(r"«\1", ours) == _REASONING_START_PATTERN.sub(
        r"«\1", theirs.replace("\n»", "»\n")
    )


# A GLM turn ends with the token that starts the user turn. We train on it, since the model must learn to stop.
GLM_END = ("Done.<|user|>»", "Done.»")
RENDERERS = {
    "qwen3": ("Qwen-Qwen3-8B", None),
    "qwen3.5": ("Qwen-Qwen3.5-4B", None),
    "minimax-m2": ("MiniMaxAI-MiniMax-M2.5", None),
    "nemotron-3": ("nvidia-NVIDIA-Nemotron-3-Nano-30B-A3B", None),
    "gemma4": ("google-gemma-4-31B-it", None),
    "laguna-xs.2": ("poolside-Laguna-XS.2", None),
    "inkling": ("thinkingmachines-Inkling", None),
    "glm-4.5": ("zai-org-GLM-4.5", GLM_END),
    "glm-5.1": ("zai-org-GLM-5.1", GLM_END),
    # It has a fixed date where the template asks for today's.
    "llama-3": ("meta-llama-Llama-3.2-3B-Instruct", (f"Today Date: {date.today():%d %b %Y}", "26 Jul 2024")),
    # It lists tools differently from the corpus template. A result repeats the caller's id, not the model's.
    "kimi-k2": ("moonshotai-Kimi-K2-Instruct", ("Return of functions.weather:0", "Return of call00000")),
    "kimi-k2.5": ("moonshotai-Kimi-K2.5", ("Return of functions.weather:0", "Return of call00000")),
}
# These bridges differ by the call id.
DIFFERENT_BRIDGES = {"kimi-k2", "kimi-k2.5"}


@needs_corpus
@pytest.mark.parametrize("family", RENDERERS)
def test_sample_matches_renderers(family):
    name, difference = RENDERERS[family]
    template, config = load_corpus_template(name), config_from_name(family)
    renderers.base._populate_registry()
    classes = renderers.base.RENDERER_REGISTRY[family].__mro__[:-1]
    source = "".join(inspect.getsource(inspect.getmodule(item)) for item in classes)
    ours, tokenizer = make_renderer_and_tokenizer(
        template, more=re.findall(r"""_id\(\s*["'](.+?)["']\s*\)""", source)
    )  # it needs them all
    switches = {name: True for name in ("enable_thinking", "thinking") if name in type(config).model_fields}
    theirs, messages = (
        renderers.create_renderer(tokenizer, config.model_copy(update=switches)),
        build_tool_loop(template),
    )
    sample, rendered = ours.sample(messages, TOOLS, repair=True), theirs.render(messages, tools=TOOLS)
    assert_matches_peer(tokenizer, sample, rendered.token_ids, rendered.sampled_mask, difference)
    ids, turn = sample.token_ids, sample.spans[0]
    bridged = theirs.bridge_to_next_turn(ids[: turn.start], ids[turn], messages[3:4], tools=TOOLS).token_ids
    assert (bridged != ours.extend(ids[: turn.stop], messages[3:4], TOOLS).token_ids) == (family in DIFFERENT_BRIDGES)


TRAINING_TEMPLATES = {
    **dict.fromkeys(
        ["qwen2_5", "qwen3", "qwen3_5_think", "qwen3_coder", "qwen3_instruct_2507", "nemotron_3_nano", "phi4"],
        ("<|im_end|>", None),
    ),
    "glm4moe": ("<|endoftext|>", None),
    "glm4_7": ("<|endoftext|>", None),
    "llama3_1": ("<|eot_id|>", None),
    "gemma3": ("<eos>", None),
    "inkling": ("<|content_model_end_sampling|>", None),
    "laguna": ("〈|EOS|〉", None),
    # These drop reasoning that the model wrote: before its calls, before its answer, or the prompt's own `<think>`.
    "gptoss": ("<|return|>", ("Hm.<|end|><|start|>assistant to=functions", "« to=functions")),
    "gemma4": ("<eos>", ("<channel|>Done", "«Done")),
    "deepseekv3": ("<｜end▁of▁sentence｜>", ("<think>\n«", "<｜Assistant｜>«Done")),
    # We map `enable_thinking` to the template's own variable, which has another name.
    "mistral_medium_3_5": ("</s>", ('"high"', '"none"')),
}


@pytest.mark.parametrize("name", TRAINING_TEMPLATES)
def test_sample_matches_trl(name):
    """Compare `Renderer` on the model's original template with TRL on its patched template."""
    eos_token, difference = TRAINING_TEMPLATES[name]
    original, patched = ((TRL / f"{name}{kind}.jinja").read_text() for kind in ("", "_training"))
    template = ChatTemplate(original, bos_token="<s>", eos_token=eos_token)
    ours, tokenizer = make_renderer_and_tokenizer(template)
    tools = TOOLS if ours.dialect.calls and template.capabilities.calls and template.capabilities.tools else None
    messages = build_tool_loop(template, has_calls=bool(tools))
    theirs = tokenizer.apply_chat_template(
        messages, tools=tools, chat_template=patched, return_assistant_tokens_mask=True, return_dict=True, **THINKING
    )
    sample = ours.sample(messages, tools, repair=True)
    assert_matches_peer(tokenizer, sample, theirs["input_ids"], theirs["assistant_masks"], difference)


def create_adapter(model_directory, template=CHATML, **template_kwargs):
    PreTrainedTokenizerFast(tokenizer_object=get_fake_model().tokenizer, chat_template=template).save_pretrained(
        model_directory
    )
    tokenizer = PreTrainedTokenizerFast.from_pretrained(model_directory)
    return renderers.create_renderer(tokenizer, ADAPTER_CONFIG, chat_template_kwargs=template_kwargs)


def decode_messages(rendered, decode=None):
    """Return the text of the tokens that are attributed to each message."""
    decode = decode or get_fake_model().decode_ids
    return [decode(rendered.token_ids[slice(*span)]) if span else None for span in rendered.message_token_spans()]


def test_renderers_loads_our_adapter(tmp_path):
    adapter = create_adapter(tmp_path)
    assert isinstance(adapter, renderers.Renderer)
    messages = build_tool_loop(ChatTemplate(CHATML))
    sample, built = (
        get_fake_model().renderer.sample(messages, TOOLS),
        renderers.build_training_sample(adapter, messages, tools=TOOLS),
    )
    assert (built.token_ids, built.loss_mask) == (sample.token_ids, sample.mask)

    prompt, reply = (
        adapter.render_ids(messages[:2], tools=TOOLS, add_generation_prompt=True),
        sample.token_ids[sample.spans[0]],
    )
    parsed = adapter.parse_response(reply, tools=TOOLS, prompt_ids=prompt)
    (tool_call,) = parsed.tool_calls
    assert (parsed.reasoning_content, tool_call.name, tool_call.arguments, tool_call.status) == (
        "Hm.",
        "weather",
        {"city": "Oban, Argyll"},
        "ok",
    )
    assert reply[-1] in adapter.get_stop_token_ids()
    assert (
        adapter.bridge_to_next_turn(prompt, reply, messages[3:4], tools=TOOLS).token_ids
        == sample.token_ids[: sample.spans[1].start]
    )
    assert adapter.bridge_to_next_turn(prompt, reply, [messages[3], make_user_message("R")], tools=TOOLS) is None


def test_adapter_accepts_chat_template_kwargs(tmp_path):
    token_ids = create_adapter(tmp_path, enable_thinking=False).render_ids(
        [make_user_message("Q")], add_generation_prompt=True
    )
    assert get_fake_model().decode_ids(token_ids).endswith("assistant\n<think>\n\n</think>\n\n")


def test_adapter_omits_generation_prompt_unless_requested(tmp_path):
    adapter = create_adapter(tmp_path)
    assert (
        get_fake_model().decode_ids(adapter.render_ids([make_user_message("Q")])) == "<|im_start|>user\nQ<|im_end|>\n"
    )
    rendered = adapter.render(build_tool_loop(ChatTemplate(CHATML))[:4], tools=TOOLS)
    assert get_fake_model().decode_ids(rendered.token_ids).endswith("Rain<|im_end|>\n")
    assert len(rendered.token_ids) == len(rendered.message_indices) == len(rendered.is_content)


def test_adapter_parses_calls_without_tools(tmp_path):
    adapter = create_adapter(tmp_path)
    token_ids = get_fake_model().encode_text(
        '<tool_call>\n{"name": "moon", "arguments": {"day": 3}}\n</tool_call><|im_end|>'
    )
    (parsed,) = adapter.parse_response(token_ids).tool_calls
    assert (parsed.name, parsed.arguments, parsed.status) == ("moon", {"day": 3}, "ok")
    assert [parsed.status for parsed in adapter.parse_response(token_ids, tools=TOOLS).tool_calls] == ["unknown_tool"]


def test_adapter_supports_content_sft_roles(tmp_path):
    messages = build_tool_loop(ChatTemplate(CHATML))
    messages[3] |= {"content": "tool weather 潮"}  # starts like its own role header
    sample = renderers.build_training_sample(
        create_adapter(tmp_path), messages, tools=TOOLS, role_to_mask=lambda _: False, content_sft_roles={"tool"}
    )
    text = format_masked_text(get_fake_model().tokenizer, sample.token_ids, sample.loss_mask)
    assert re.findall("«(.*?)»", text) == ["tool weather 潮", "Rain"]


def test_adapter_attributes_prompt_tokens_to_messages(tmp_path):
    parts = [{"type": "text", "text": "user"}]
    messages = [
        SYSTEM,
        make_user_message(parts),
        {"role": "assistant", "content": "A", "reasoning_content": "Hm."},
        make_user_message("A"),
    ]
    rendered = create_adapter(tmp_path).render(messages, add_generation_prompt=True)
    assert [text.strip() for text in decode_messages(rendered)] == ["Be brief.", "user", "A<|im_end|>", "A"]
    assert [count > 0 for count in rendered.tokens_per_message(sampled_only=True)] == [False, False, True, False]


def test_adapter_attributes_bridge_tokens_to_new_messages(tmp_path):
    adapter, messages = create_adapter(tmp_path), build_tool_loop(ChatTemplate(CHATML))
    sample = get_fake_model().renderer.sample(messages, TOOLS)
    token_ids, turn = sample.token_ids, sample.spans[0]
    bridged = adapter.bridge_to_next_turn(token_ids[: turn.start], token_ids[turn], messages[3:4], tools=TOOLS)
    assert (decode_messages(bridged), bridged.message_tool_names) == (["Rain"], ["weather"])
    assert not any(bridged.sampled_mask)


def test_adapter_warns_if_template_transforms_content(tmp_path, caplog):
    adapter = create_adapter(
        tmp_path, CHATML.replace("{{ m.content }}", "{{ m.content }}{{ '!' if m.content == 'Q' }}")
    )
    rendered = adapter.render([make_user_message("Q"), {"role": "assistant", "content": "A"}])
    assert (rendered.is_content, decode_messages(rendered)) == ([], [None, "A<|im_end|>"])
    assert "is_content is empty" in caplog.text


@needs_corpus
@pytest.mark.parametrize("family", RENDERERS)
def test_adapter_attributes_and_parses_with_real_templates(family, tmp_path):
    template = load_corpus_template(RENDERERS[family][0])
    _, tokenizer = make_renderer_and_tokenizer(template)
    tokenizer.chat_template = template.source
    tokenizer.save_pretrained(tmp_path)
    config = CustomRendererConfig(import_path=ADAPTER_CONFIG.import_path, repair=True)
    adapter = renderers.create_renderer(PreTrainedTokenizerFast.from_pretrained(tmp_path), config)
    messages = build_tool_loop(template)[:-1]
    for add_generation_prompt in (True, False):
        rendered = adapter.render(messages, tools=TOOLS, add_generation_prompt=add_generation_prompt)
        texts = decode_messages(rendered, tokenizer.decode)
        assert [texts[index].strip() for index in (0, 1, 3, 5)] == ["Be brief.", "Q", "Rain", "Rain"]
        assert all("Oban, Argyll" in texts[index] for index in (2, 4))
    start, stop = rendered.message_token_spans()[2]
    reply = adapter.parse_response(rendered.token_ids[start:stop], prompt_ids=rendered.token_ids[:start])
    assert [(parsed.name, parsed.status) for parsed in reply.tool_calls] == [("weather", "ok")]
