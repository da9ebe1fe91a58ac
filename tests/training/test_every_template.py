"""For every corpus template, a tool loop built with `extend` equals the full rendering, or the reason is reported."""

import pytest

from tests.corpus import needs_corpus, parametrize_corpus_files
from tests.corpus_templates import load_corpus_template
from tests.fake_tokenizers import load_corpus_renderer, make_byte_level_tokenizer, make_sentencepiece_tokenizer
from tests.training.templates import (
    TOOLS,
    FakeModel,
    make_assistant_message,
    make_call,
    make_tool_result,
    make_user_message,
)

UNSUPPORTED_TEMPLATES = {
    "CohereLabs-c4ai-command-r-plus": "writes no end token",  # after a call
    "swiss-ai-Apertus-8B-Instruct-2509": "depends on the turns before",  # it does not close its list of results
}
# These re-render an earlier prompt differently even within a tool loop, so no append-only sequence can match.
HISTORY_REWRITING_TEMPLATES = {
    # The history lacks the reasoning markers that the prompt ends with.
    "Qwen-QwQ-32B",
    "ServiceNow-AI-Apriel-1.6-15b-Thinker",
    "deepseek-ai-DeepSeek-R1",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
    "deepseek-ai-DeepSeek-V3.2",
    "google-gemma-4-31B-it-first-release",
    "nvidia-NVIDIA-Nemotron-Nano-9B-v2",
    # Whitespace differs.
    "NousResearch-Hermes-3-Llama-3.1-8B",
    "deepseek-ai-DeepSeek-V3.2-Exp",
    "ibm-granite-granite-20b-functioncalling",
    "speakleash-Bielik-11B-v3.0-Instruct",
}
# It numbers calls from 0 in each turn. `extend` repeats the model's number, whereas `render` keeps counting.
PER_TURN_NUMBERING_TEMPLATE = "moonshotai-Kimi-K2-Instruct"
# No SentencePiece model can use these. It reads the ▁ in DeepSeek's markers as a space, and puts a space inside Kimi
# K3's, which mix control tokens with words. The models' own tokenizers work on bytes.
BYTE_LEVEL_ONLY_TEMPLATES = {
    "deepseek-ai-DeepSeek-R1",
    "deepseek-ai-DeepSeek-R1-0528",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
    "deepseek-ai-DeepSeek-V3.1",
    "deepseek-ai-DeepSeek-V3.2-Exp",
    "moonshotai-Kimi-K3",
}


def build_tool_loop(name):
    capabilities = load_corpus_template(name).capabilities
    reasoning = "Hm." if capabilities.reasoning_beside_calls else None
    call_numbers = [1, 2] if capabilities.parallel_calls or not capabilities.calls else [1]
    steps = [
        [
            make_assistant_message(
                "", *(make_call(number, ["weather", "tides"][number % 2]) for number in numbers), reasoning=reasoning
            ),
            *map(make_tool_result, numbers),
        ]
        for numbers in ([0], call_numbers, [3])
    ]
    options = {"chat_template_kwargs": {"enable_thinking": True}} if reasoning else {}
    return [*steps, [make_assistant_message("Done.", reasoning=reasoning), make_user_message("More")]], options


@pytest.mark.sweep
@pytest.mark.parametrize(
    "make_tokenizer",
    [make_byte_level_tokenizer, pytest.param(make_sentencepiece_tokenizer, marks=pytest.mark.exhaustive)],
)
@pytest.mark.parametrize("path", parametrize_corpus_files("templates/*.jinja", sample_step=9))
def test_extend_matches_full_rendering_in_tool_loop(path, make_tokenizer):
    name, messages = path.stem, [{"role": "system", "content": "Be brief."}, make_user_message("Q")]
    if make_tokenizer is make_sentencepiece_tokenizer and name in BYTE_LEVEL_ONLY_TEMPLATES:
        pytest.skip("SentencePiece cannot encode this template's markers")
    model = FakeModel(*load_corpus_renderer(name, make_tokenizer))
    renderer, (steps, options) = model.renderer, build_tool_loop(name)
    if not renderer.dialect.calls:
        sample = renderer.sample(
            [make_user_message("Q"), make_assistant_message("A"), make_user_message("R"), make_assistant_message("B")]
        )
        prompt = renderer.extend(sample.token_ids[: sample.spans[0].stop], [make_user_message("R")])
        assert prompt.token_ids == sample.token_ids[: sample.spans[1].start]
        return
    all_messages = [*messages, *(message for step in steps for message in step), make_assistant_message("Bye.")]
    if name in UNSUPPORTED_TEMPLATES:
        with pytest.raises(ValueError, match=UNSUPPORTED_TEMPLATES[name]):
            renderer.sample(all_messages, TOOLS)
        return
    sample, prompt = (
        renderer.sample(all_messages, TOOLS, repair=True, **options),
        renderer.render(messages, TOOLS, **options),
    )
    differs = []
    for (turn, *new), span, following in zip(steps, sample.spans, sample.spans[1:], strict=False):
        model_output = sample.token_ids[span]
        reply = renderer.parse(model_output, TOOLS, prompt=prompt)
        assert [tool_call.name for tool_call in reply.calls] == [
            tool_call["function"]["name"] for tool_call in turn["tool_calls"]
        ]
        assert reply.reasoning.strip() == (turn["reasoning_content"] or "")

        # The bridge is the same if the model's formatting differs, or if the engine omits the end token.
        bridge = sample.token_ids[span.stop : following.start]
        other = prompt.token_ids + model_output[:-1] + model.encode_text("\n")[-1:] + model_output[-1:]
        assert renderer.extend(other, new, TOOLS, **options).token_ids == other + bridge
        stripped = renderer.extend(prompt.token_ids + model_output[:-1], new, TOOLS, **options).token_ids
        assert (stripped[: span.stop - 1], stripped[span.stop :]) == (sample.token_ids[: span.stop - 1], bridge)

        prompt = renderer.extend(prompt.token_ids + model_output, new, TOOLS, **options)
        assert prompt.token_ids == sample.token_ids[: following.start]
        messages += [turn, *new]
        rendered_ids = renderer.render(messages, TOOLS, **options).token_ids
        # SentencePiece merges tokens across the prompt and reply boundary, which sampling cannot do.
        differs.append(
            rendered_ids != prompt.token_ids
            if make_tokenizer is make_byte_level_tokenizer
            else model.decode_ids(rendered_ids) != prompt.text
        )
        if differs[-1] and name != PER_TURN_NUMBERING_TEMPLATE:
            assert "history_kept" in [notice.kind for notice in prompt.notices]
    assert any(differs[:-1]) == (name in {*HISTORY_REWRITING_TEMPLATES, PER_TURN_NUMBERING_TEMPLATE})


GLM_CALL = "Hm</think><tool_call>weather<arg_key>city</arg_key><arg_value>Oban</arg_value></tool_call>"
GEMMA_CALL = '<|tool_call>call:weather{city:<|"|>Oban<|"|>}<tool_call|>'
GEMMA_RESULT = 'response:weather{value:<|"|>Rain<|"|>}<tool_response|>'
HARMONY_CALL = '<|channel|>commentary to=functions.tides <|constrain|>json<|message|>{"city":"Oban"}'
KIMI_CALL = "<|tool_call_begin|>functions.tides:41<|tool_call_argument_begin|>{}<|tool_call_end|>"


@needs_corpus
@pytest.mark.parametrize(
    ("name", "model_output", "message", "expected_prefix"),
    [
        ("zai-org-GLM-4.7", f"{GLM_CALL}<|observation|>", make_tool_result(0), "<tool_response>Rain"),
        ("zai-org-GLM-4.7", f"{GLM_CALL}<|user|>", make_tool_result(0), "<|observation|><tool_response>Rain"),
        ("zai-org-GLM-4.7", "Hm</think>A<|endoftext|>", make_user_message("R"), "<|user|>R<|assistant|>"),
        ("zai-org-GLM-4.7", "Hm", make_user_message("R"), "</think><|user|>R<|assistant|>"),
        ("google-gemma-4-E2B-it", f"{GEMMA_CALL}<|tool_response>", make_tool_result(0), GEMMA_RESULT),
        ("google-gemma-4-E2B-it", f"{GEMMA_CALL}<turn|>", make_tool_result(0), f"<|tool_response>{GEMMA_RESULT}"),
        (
            "openai-gpt-oss-120b",
            f"{HARMONY_CALL}<|call|>",
            make_tool_result(0),
            "<|start|>functions.tides to=assistant",
        ),
        ("openai-gpt-oss-120b", HARMONY_CALL, make_tool_result(0), "<|call|><|start|>functions.tides to=assistant"),
        (
            "openai-gpt-oss-120b",
            "<|channel|>final<|message|>A<|return|>",
            make_user_message("R"),
            "<|start|>user<|message|>R",
        ),
        (
            "openai-gpt-oss-120b",
            "<|channel|>analysis<|message|>Hm",
            make_user_message("R"),
            "<|end|><|start|>user<|message|>R",
        ),
        (
            "moonshotai-Kimi-K2.5",
            f"</think><|tool_calls_section_begin|>{KIMI_CALL}<|tool_calls_section_end|><|im_end|>",
            make_tool_result(0),
            "<|im_system|>tides<|im_middle|>## Return of functions.tides:41\nRain",
        ),
    ],
)
def test_extend_closes_turn_for_each_end_token(name, model_output, message, expected_prefix):
    assert FakeModel(*load_corpus_renderer(name)).get_extension(model_output, [message])[0].startswith(expected_prefix)
