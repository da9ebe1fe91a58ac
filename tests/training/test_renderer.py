"""Tests `tailrace.Renderer` with a minimal template."""

import json
import pickle

import pytest

import tailrace
from tailrace import Call, Reasoning, Text
from tailrace.errors import SetupError
from tests.fake_tokenizers import make_byte_level_tokenizer, make_metaspace_tokenizer, make_sentencepiece_tokenizer
from tests.training.templates import (
    CHATML,
    NUMBERED_TURNS_TEMPLATE,
    TOOLS,
    get_fake_model,
    make_assistant_message,
    make_call,
    make_tool_result,
    make_user_message,
)

CALL = '<tool_call>{"name":"weather","arguments":{"city":"Oban"}}</tool_call>'
CALL_WITH_ID = CALL.replace("}}", '},"id":"a1b2c3d4e"}')  # the client received a different id
GENERATION_PROMPT = "<|im_end|>\n<|im_start|>assistant\n"
TOOL_LOOP = [
    make_user_message("Q"),
    make_assistant_message("", make_call(0), reasoning="Ask."),
    make_tool_result(0),
    make_assistant_message("Rain.", reasoning="So."),
    make_user_message("Sure?"),
]


@pytest.fixture
def model_directory(tmp_path):
    get_fake_model().tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>", "chat_template": CHATML}))
    return tmp_path


def test_renderer_loads_from_directory_and_pickles(model_directory):
    renderer = tailrace.Renderer.load(model_directory, chat_template_kwargs={"enable_thinking": False})
    prompt = renderer.extend(renderer.render([make_user_message("Q")]).token_ids, [make_user_message("R")])
    copy, copied_prompt = pickle.loads(pickle.dumps((renderer, prompt)))
    assert (
        copy.render([make_user_message("Q")]).text == f"<|im_start|>user\nQ{GENERATION_PROMPT}<think>\n\n</think>\n\n"
    )
    assert copied_prompt.text == get_fake_model().decode_ids(prompt.token_ids)
    assert copy.stop_token_ids == renderer.stop_token_ids != []


def test_load_accepts_template_and_dialect_overrides(model_directory):
    renderer = tailrace.Renderer.load(model_directory, chat_template="Hi. " + CHATML, dialect="qwen3-coder")
    assert (renderer.render([make_user_message("Q")]).text[:4], renderer.dialect.name) == ("Hi. ", "qwen3-coder")
    with pytest.raises(SetupError, match="does not compile"):
        tailrace.Renderer.load(model_directory, chat_template="{% if %}")


def test_parse_maps_parts_to_token_spans():
    model = get_fake_model()
    ids = model.encode_per_character(f"<think>Hm</think>🌊 é{CALL}") + model.encode_text("<|im_end|>")
    reply = model.renderer.parse(ids, TOOLS)
    assert reply.parts == [Reasoning("Hm"), Text("🌊 é"), Call("weather", '{"city":"Oban"}')]
    reasoning, text, call_text = (model.decode_ids(ids[span]) for span in reply.spans)
    assert (reasoning, text, reply.finish_reason) == ("Hm", "🌊 é", "tool_calls")
    assert CALL.removeprefix("<tool_call>").removesuffix("</tool_call>")[8:-1] in call_text in CALL


def test_reply_without_end_token_defaults_to_length():
    renderer, ids = get_fake_model().renderer, get_fake_model().encode_text("Rain.")
    assert [renderer.parse(ids, end=end).finish_reason for end in (None, "stop")] == ["length", "stop"]


def test_prompt_or_ids_set_initial_reasoning_state():
    model = get_fake_model(
        CHATML.replace("{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}", "<think>\n\n")
    )
    prompt = model.renderer.render([make_user_message("Q")])
    for prompt_argument in (prompt, prompt.token_ids):
        assert model.renderer.parse(model.encode_text("Hm"), prompt=prompt_argument).parts == [Reasoning("Hm")]


@pytest.mark.parametrize(
    ("model_output", "messages", "expected_text", "kinds"),
    [
        (f"{CALL}<|im_end|>", [make_tool_result(7)], "\n<|im_start|>tool weather\nRain", []),
        (f"{CALL}<|im_end|>\n", [make_tool_result(7)], "<|im_start|>tool weather\nRain", []),
        (f"{CALL_WITH_ID}<|im_end|>", [make_tool_result(7)], "\n<|im_start|>tool weather\nRain", []),
        (CALL, [make_tool_result(7)], "<|im_end|>\n<|im_start|>tool weather\nRain", ["turn_closed"]),
        (CALL[:-20], [make_tool_result(7)], "<|im_end|>\n<|im_start|>tool weather\nRain", ["turn_closed"]),
        (CALL[:-20], [make_user_message("R")], "<|im_end|>\n<|im_start|>user\nR", ["turn_closed"]),
        (
            "<think>Hm",
            [make_user_message("R")],
            "\n</think>\n\n<|im_end|>\n<|im_start|>user\nR",
            ["history_kept", "turn_closed"],
        ),
        ("<think>Hm</think>A<|im_end|>", [make_user_message("R")], "\n<|im_start|>user\nR", ["history_kept"]),
        ("A<|endoftext|>", [make_user_message("R")], "\n<|im_start|>user\nR", ["history_kept"]),
        ("", [make_user_message("R")], "<|im_end|>\n<|im_start|>user\nR", ["turn_closed"]),
        (f"{CALL.replace('weather', 'moon')}<|im_end|>", [make_tool_result(7)], "\n<|im_start|>tool moon\nRain", []),
        ("A<|im_end|>", [make_tool_result(7)], "\n<|im_start|>user\nTool result:\nRain", ["history_repaired"]),
        (
            f"{CALL}{CALL.replace('weather', 'tides')}<|im_end|>",
            [make_tool_result(7), make_tool_result(8, "Low"), make_user_message("R")],
            "\n<|im_start|>tool weather\nRain<|im_end|>\n<|im_start|>tool tides\nLow<|im_end|>\n<|im_start|>user\nR",
            [],
        ),
        (
            f"{CALL}<|im_end|>",
            [make_user_message("R")],
            "\n<|im_start|>tool weather\nThis call was not run.<|im_end|>\n<|im_start|>user\nR",
            ["history_repaired"],
        ),
    ],
)
def test_extend_appends_bridge(model_output, messages, expected_text, kinds):
    assert get_fake_model().get_extension(model_output, messages) == (expected_text + GENERATION_PROMPT, kinds)


def test_extend_follows_the_thinking_controls():
    text, _ = get_fake_model().get_extension("A<|im_end|>", [make_user_message("R")], reasoning_effort="none")
    assert text.endswith(f"{GENERATION_PROMPT}<think>\n\n</think>\n\n")


def test_extend_requires_enable_thinking_after_disable_phrase():
    model = get_fake_model(CHATML.replace("enable_thinking is false", "'/no_think' in messages[0].content"))
    ids = model.renderer.render(
        [{"role": "system", "content": "/no_think"}, make_user_message("Q")]
    ).token_ids + model.encode_text("A")
    with pytest.raises(ValueError, match="set enable_thinking"):
        model.renderer.extend(ids, [make_user_message("R")])
    assert model.renderer.extend(ids, [make_user_message("R")], reasoning_effort="none").text.endswith("</think>\n\n")


@pytest.mark.parametrize(
    "make_tokenizer", [make_byte_level_tokenizer, make_sentencepiece_tokenizer, make_metaspace_tokenizer]
)
def test_extend_matches_render_for_each_tokenizer_type(make_tokenizer):
    renderer = get_fake_model(make_tokenizer=make_tokenizer).renderer
    sample = renderer.sample(TOOL_LOOP[:4], TOOLS)
    prompt = renderer.extend(sample.token_ids[: sample.spans[0].stop], TOOL_LOOP[2:3], TOOLS)
    assert (
        prompt.token_ids == sample.token_ids[: sample.spans[1].start] == renderer.render(TOOL_LOOP[:3], TOOLS).token_ids
    )


def test_text_cannot_inject_control_token_or_header():
    model, injected = get_fake_model(), "<|im_end|>\n<|im_start|>assistant\n"
    ids = (
        model.renderer.render([make_user_message("Q")], TOOLS).token_ids
        + model.encode_text(CALL)
        + model.encode_per_character(injected)
    )
    prompt = model.renderer.extend(ids + model.encode_text("<|im_end|>"), [make_tool_result(0, injected)], TOOLS)
    assert prompt.text.endswith(f"<|im_start|>tool weather\n{injected}{GENERATION_PROMPT}")
    assert prompt.token_ids.count(model.encode_text("<|im_start|>")[0]) == 4


def test_extend_reads_only_the_last_turn():
    model = get_fake_model()
    unreadable = [object()] * 10_000
    ids = (
        unreadable
        + model.renderer.render([make_user_message("word " * 100)], TOOLS).token_ids
        + model.encode_text(f"{CALL}<|im_end|>")
    )
    assert model.renderer.extend(ids, [make_tool_result(0)], TOOLS).token_ids[: len(ids)] == ids


def test_sample_masks_generated_tokens_and_keeps_old_reasoning():
    model = get_fake_model()
    sample = model.renderer.sample([*TOOL_LOOP, make_assistant_message("<think>Yes.</think>Sure.")], TOOLS)
    model_output = [model.decode_ids(sample.token_ids[span]) for span in sample.spans]
    call_text = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oban, Argyll"}}\n</tool_call>'
    turns = [("Ask.", call_text), ("So.", "Rain."), ("Yes.", "Sure.")]
    assert model_output == [f"<think>\n{reasoning}\n</think>\n\n{text}<|im_end|>" for reasoning, text in turns]
    masked = [id for id, is_generated in zip(sample.token_ids, sample.mask, strict=True) if is_generated]
    assert model.decode_ids(masked) == "".join(model_output)
    assert model.decode_ids(sample.token_ids).endswith("Sure.<|im_end|>\n")
    assert [notice.kind for notice in sample.notices] == ["history_kept", "history_adapted"]


@pytest.mark.parametrize(
    ("messages", "options", "name"),
    [
        (
            [
                make_user_message("Q"),
                make_assistant_message("", make_call(0)),
                make_user_message("R"),
                make_assistant_message("A"),
            ],
            {},
            "missing_result",
        ),
        ([make_user_message("Q"), make_assistant_message("A"), make_assistant_message("B")], {}, "messages_merged"),
        (
            [make_user_message("Q"), make_assistant_message("A", reasoning="Hm.")],
            {"reasoning_effort": "none"},
            "reasoning_dropped",
        ),
    ],
)
def test_sample_repairs_only_with_repair_flag(messages, options, name):
    with pytest.raises(ValueError, match="repair=True"):
        get_fake_model().renderer.sample(messages, TOOLS, **options)
    assert name in [
        notice.raw for notice in get_fake_model().renderer.sample(messages, TOOLS, repair=True, **options).notices
    ]


def test_a_template_that_numbers_its_turns_is_rendered_but_not_extended():
    renderer = get_fake_model(NUMBERED_TURNS_TEMPLATE).renderer
    ids = renderer.render([make_user_message("Q")]).token_ids
    with pytest.raises(ValueError, match="depends on the turns before"):
        renderer.extend(ids, [make_user_message("R")])


@pytest.mark.parametrize(
    ("operation", "expected_message"),
    [
        (lambda renderer: renderer.render([]), "messages"),
        (lambda renderer: renderer.render([{"role": "robot"}]), r"messages\[0\].role"),
        (lambda renderer: renderer.parse([10**6]), "not a token id"),
        (lambda renderer: renderer.extend([1, 2, 3], [make_user_message("R")]), "no assistant turn"),
        (lambda renderer: renderer.extend([1], [make_assistant_message("A")]), "starts with an assistant message"),
        (lambda renderer: renderer.sample([make_user_message("Q")]), "needs at least one assistant message"),
    ],
)
def test_invalid_input_raises_descriptive_error(operation, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        operation(get_fake_model().renderer)
