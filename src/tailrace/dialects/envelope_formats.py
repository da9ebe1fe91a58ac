"""Dialects in which one JSON object holds a call's name and arguments."""

from tailrace.dialects.common import (
    IM_END,
    LLAMA_END,
    THINK,
    TIGHT_THINK,
    TOOL_CALL,
    build_drift_frames,
    build_envelope_frame,
    build_envelope_list_frame,
    build_key_value_frame,
    build_tag_span,
)
from tailrace.parsing.dialect import Dialect, Envelope, Frame, Python, Span

_HERMES = build_envelope_frame(TOOL_CALL)
_COHERE = Envelope("tool_name", "parameters", id="tool_call_id")
_LLAMA = Envelope(arguments="parameters")
_PYTHON_TAG = Span("<|python_tag|>")

DIALECTS = (
    Dialect(
        "hermes",
        [_HERMES],
        reasoning=[THINK],
        drift=build_drift_frames(_HERMES),
        end_tokens=(*IM_END, "<|end_of_text|>"),
    ),
    Dialect(
        "ernie",
        [_HERMES],
        reasoning=[THINK],
        answer=build_tag_span("response", "\n"),
        drift=build_drift_frames(_HERMES),
        end_tokens=["<|im_end|>"],
    ),
    Dialect(
        "longcat",
        [
            build_envelope_frame(build_tag_span("longcat_tool_call", "\n"), ""),
            build_key_value_frame(build_tag_span("longcat_tool_call"), "longcat_arg"),
        ],
        reasoning=[build_tag_span("longcat_think", "\n")],
        end_tokens=["</longcat_s>"],
    ),
    Dialect(
        "internlm2",
        [build_envelope_frame(Span("<|action_start|><|plugin|>\n", "<|action_end|>"), "")],
        reasoning=[THINK],
        drift=[build_envelope_frame(Span("<|action_start|>", "<|action_end|>"))],
        end_tokens=["<|im_end|>", "</s>"],
    ),
    Dialect(
        "gigachat3",
        [
            build_envelope_frame(Span("<|function_call|>"), ""),
            build_envelope_frame(Span("<|message_sep|>\n\nfunction call<|role_sep|>\n"), ""),
            build_envelope_frame(Span("function call<|role_sep|>\n"), ""),
        ],
        markup=["<|message_sep|>"],  # not an end token, as a call may follow it
        end_tokens=["</s>"],
    ),
    Dialect(
        "minimax-m1",
        [Frame("", Envelope(), wrapper=build_tag_span("tool_calls", "\n"), layout="section", separator="\n")],
        reasoning=[THINK],
        end_tokens=["<end_of_sentence>"],
    ),
    Dialect(
        "ergo",
        [build_envelope_frame(Span("<ctrl3>", "<ctrl4>"), "")],
        reasoning=[Span("<ctrl1>", "<ctrl2>")],
        end_tokens=["<ctrl100>"],
    ),
    Dialect(
        "sarashina", [build_envelope_list_frame(Span("<|tool_calls|>"), Envelope(is_python=True))], end_tokens=["</s>"]
    ),
    Dialect("granite-20b-fc", [build_envelope_frame(Span("<function_call> "))], end_tokens=["<|endoftext|>"]),
    Dialect(
        "granite3",
        [build_envelope_list_frame(Span(("<|tool_call|>", "<tool_call>"), ("", "</tool_call>")))],
        reasoning=[
            TIGHT_THINK,
            Span(
                ("Here is my thought process:", "Here's my thought process:"),
                ("Here is my response:", "Here's my response:"),
            ),
        ],
        answer=build_tag_span("response"),
        drift=build_drift_frames(_HERMES),
        end_tokens=["<|end_of_text|>"],
    ),
    Dialect(
        "phi4-mini",
        [
            build_envelope_list_frame(Span("functools")),
            build_envelope_list_frame(Span("<|tool_call|>", "<|/tool_call|>")),
        ],
        end_tokens=["<|end|>", "<|endoftext|>", "<|eot_id|>"],
    ),
    Dialect(
        "cohere",
        [build_envelope_list_frame(Span("<|START_ACTION|>", "<|END_ACTION|>"), _COHERE)],
        reasoning=[Span("<|START_THINKING|>", "<|END_THINKING|>")],
        answer=Span("<|START_RESPONSE|>", "<|END_RESPONSE|>"),
        markup=["<|START_RESPONSE|>", "<|END_RESPONSE|>", "<|START_TEXT|>", "<|END_TEXT|>"],
        end_tokens=["<|END_OF_TURN_TOKEN|>"],
    ),
    Dialect(
        "command-r",
        [build_envelope_list_frame(Span("Action: ```json\n", "\n```"), Envelope("tool_name", "parameters"))],
        end_tokens=["<|END_OF_TURN_TOKEN|>"],
    ),
    Dialect("jamba", [build_envelope_list_frame(build_tag_span("tool_calls"))], end_tokens=["<|eom|>"]),
    Dialect(
        "hunyuan",
        [build_envelope_list_frame(build_tag_span("tool_calls"))],
        reasoning=[THINK],
        answer=build_tag_span("answer", "\n"),
        end_tokens=["<|eos|>"],
    ),
    Dialect(
        "apriel",
        [build_envelope_list_frame(build_tag_span("tool_calls"))],
        reasoning=[Span("Here are my reasoning steps:\n", "\n[BEGIN FINAL RESPONSE]\n")],
        markup=["[END FINAL RESPONSE]"],
        end_tokens=["<|end|>", "</s>"],
    ),
    Dialect(
        "nemotron-v2",
        [build_envelope_list_frame(build_tag_span("TOOLCALL"))],
        reasoning=[THINK],
        end_tokens=["<SPECIAL_12>"],
    ),
    Dialect(
        "apertus",
        [build_envelope_list_frame(Span("<|tools_prefix|>", "<|tools_suffix|>"), Envelope(name=""))],
        reasoning=[Span("<|inner_prefix|>", "<|inner_suffix|>")],
        end_tokens=["<|assistant_end|>"],
    ),
    Dialect(
        "llama3-json",
        [
            Frame("", _LLAMA, layout="section", separator="; "),
            Frame("", _LLAMA, wrapper=_PYTHON_TAG, layout="section", separator="; "),
            Frame("{name}.call", Python(), wrapper=_PYTHON_TAG),
        ],
        end_tokens=LLAMA_END,
    ),
    Dialect(
        "xlam",
        [build_envelope_list_frame(None)],
        reasoning=[THINK],
        drift=[
            build_envelope_list_frame(Span("[TOOL_CALLS]")),
            build_envelope_list_frame(TOOL_CALL),
            Frame("", Envelope(), wrapper=Span('{ "tool_calls" : [', "]}"), layout="section", separator=", "),
        ],
        end_tokens=["<|eot_id|>", "<|im_end|>"],
    ),
)
