"""Dialects that write a call's name, and then its arguments as one literal."""

from tailrace.dialects.common import (
    FUNCTIONARY_V2_HEAD,
    IM_END,
    LLAMA_END,
    TIGHT_THINK,
    build_envelope_list_frame,
    build_tag_span,
)
from tailrace.parsing.dialect import Dialect, Frame, Gemma, Json, Python, Span

_MISTRAL = Span("[TOOL_CALLS]")
_KIMI = Span("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>")
_GEMMA, _GEMMA_CALL = Gemma('<|"|>'), Span("<|tool_call>", "<tool_call|>")


def _build_python_list_frame(wrapper: Span | None) -> Frame:
    return Frame("{name}", Python(), wrapper=wrapper, layout="list", separator=", ")


def _build_kimi_frame(*ids: str, opener: str = "<|tool_call_begin|>") -> Frame:
    heads = tuple(f"{opener}{call_id}<|tool_call_argument_begin|>" for call_id in ids)
    return Frame(heads, Json(), "<|tool_call_end|>", wrapper=_KIMI, layout="section")


def _build_plamo_span(part: str) -> Span:
    return Span(f"<|plamo:begin_{part}:plamo|>", f"<|plamo:end_{part}:plamo|>")


DIALECTS = (
    Dialect(
        "mistral",
        [
            Frame("{name}[ARGS]", Json(), wrapper=_MISTRAL),
            Frame("{name}[CALL_ID]{id}[ARGS]", Json(), wrapper=_MISTRAL),
            build_envelope_list_frame(_MISTRAL),
        ],
        reasoning=[Span("[THINK]", "[/THINK]"), TIGHT_THINK],
        drift=[build_envelope_list_frame(Span("[TOOL_CALLS]", "[/TOOL_CALLS]"))],
        end_tokens=["</s>"],
        call_id="{id}",
    ),
    Dialect(
        "kimi-k2",
        [_build_kimi_frame("functions.{name}:{n}")],
        reasoning=[TIGHT_THINK, Span("◁think▷", "◁/think▷")],
        drift=[
            _build_kimi_frame("{name}:{n}", "functions.{name}", "{name}"),
            _build_kimi_frame("{name}:{n}", opener=""),
        ],
        end_tokens=["<|im_end|>", "[EOS]", "[EOT]"],
        call_id="functions.{name}:{n}",
    ),
    Dialect(
        "functionary",
        [Frame("<function={name}>", Json(), "</function>"), Frame(FUNCTIONARY_V2_HEAD, Json())],
        end_tokens=["<|eom_id|>", "<|eot_id|>"],
    ),
    Dialect(
        "plamo3",
        [
            Frame(
                "<|plamo:begin_tool_request:plamo|><|plamo:begin_tool_name:plamo|>{name}<|plamo:end_tool_name:plamo|>"
                "<|plamo:begin_tool_arguments:plamo|><|plamo:constrain|>json<|plamo:msg|>",
                Json(),
                "<|plamo:end_tool_arguments:plamo|><|plamo:end_tool_request:plamo|>",
                wrapper=_build_plamo_span("tool_requests"),
                layout="section",
            )
        ],
        reasoning=[_build_plamo_span("think")],
        end_tokens=["<|plamo:tag|>"],
    ),
    Dialect(
        "solar-open",
        [
            Frame(
                "<|tool_call:begin|>{id}<|tool_call:name|>{name}<|tool_call:args|>",
                Json(),
                "<|tool_call:end|>",
                wrapper=Span("<|tool_calls|>"),
                layout="section",
            )
        ],
        reasoning=[Span("<|think|>", ("<|end|><|begin|>assistant", "<|end|>"))],
        answer=Span("<|content|>"),
        markup=["<|begin|>assistant", "<|content|>", "<|end|>"],
        end_tokens=["<|calls|>", "<|flush|>"],
    ),
    Dialect(
        "gemma4",
        [Frame("call:{name}", _GEMMA, wrapper=_GEMMA_CALL)],
        reasoning=[
            Span(("<|channel>thought\n", "thought\n", "<|channel><|channel>thought\n", "<|channel>"), "\n<channel|>")
        ],
        drift=[Frame((":{name}", "{name}"), _GEMMA, wrapper=_GEMMA_CALL)],
        end_tokens=["<|tool_response>", "<turn|>", "<eos>"],
    ),
    Dialect(
        "functiongemma",
        [
            Frame(
                "call:{name}",
                Gemma("<escape>", quotes_all=True),
                wrapper=Span("<start_function_call>", "<end_function_call>"),
            )
        ],
        end_tokens=["<start_function_response>", "<end_of_turn>", "<eos>"],
    ),
    Dialect(
        "pythonic",
        [_build_python_list_frame(None), _build_python_list_frame(Span("<|python_start|>", "<|python_end|>"))],
        drift=[_build_python_list_frame(Span("<|python_tag|>"))],
        end_tokens=LLAMA_END,
    ),
    Dialect(
        "lfm2",
        [_build_python_list_frame(Span("<|tool_call_start|>", "<|tool_call_end|>"))],
        reasoning=[TIGHT_THINK],
        end_tokens=["<|im_end|>"],
    ),
    Dialect(
        "olmo3",
        [Frame("{name}", Python(), wrapper=build_tag_span("function_calls"), layout="section", separator="\n")],
        reasoning=[TIGHT_THINK],
        end_tokens=IM_END,
    ),
)
