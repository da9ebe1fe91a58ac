"""Dialects that write each argument as a raw value in a tag."""

from dataclasses import replace

from tailrace.dialects.common import (
    IM_END,
    INVOKE_DRIFT,
    THINK,
    TIGHT_THINK,
    TOOL_CALL,
    build_drift_frames,
    build_envelope_frame,
    build_function_tag_frame,
    build_invoke_frame,
    build_key_value_frame,
    build_tag_span,
)
from tailrace.parsing.dialect import Dialect, Envelope, Frame, Json, NestedTags, Span, Tags

_QWEN = build_function_tag_frame(TOOL_CALL)
_MIMO = Frame(
    "<function={name}>", Tags("<parameter={key}>", "</parameter>"), "</function>", wrapper=build_tag_span("tool_call")
)
_GLM = build_key_value_frame(build_tag_span("tool_call"))
_M3 = "]<]minimax[>["
_IFM_KEY = "<ifm|arg_key>{key}</ifm|arg_key>\n"
_KIMI_HEADS = ('<|open|>call tool="{name}" index="{n}"<|sep|>', '<|open|>call tool="{name}"<|sep|>')
_STEP = Span("<｜tool_calls_begin｜>", "<｜tool_calls_end｜>")


def _add_suffix_variants(*markers: str) -> tuple[str, ...]:
    """Return the variants of Hy3's `markers`, whose suffix differs by checkpoint."""
    return tuple(marker.replace(">", suffix + ">") for suffix in (":opensource", "{suffix}") for marker in markers)


def _build_kimi_span(name: str) -> Span:
    return Span(f"<|open|>{name}<|sep|>", f"<|close|>{name}<|sep|>")


DIALECTS = (
    Dialect(
        "qwen3-coder", [_QWEN], reasoning=[THINK], drift=[*build_drift_frames(_QWEN), *INVOKE_DRIFT], end_tokens=IM_END
    ),
    Dialect("mimo", [_MIMO], reasoning=[THINK], drift=[_GLM, *INVOKE_DRIFT], end_tokens=IM_END),
    Dialect(
        "seed-oss",
        [build_function_tag_frame(build_tag_span("seed:tool_call", "\n"), padding="")],
        reasoning=[build_tag_span("seed:think")],
        end_tokens=["<seed:eos>"],
    ),
    Dialect("zaya", [build_function_tag_frame(build_tag_span("zyphra_tool_call", "\n"))], reasoning=[THINK]),
    Dialect(
        "glm",
        [_GLM],
        reasoning=[TIGHT_THINK],
        drift=[*build_drift_frames(_GLM), *INVOKE_DRIFT],
        end_tokens=["<|observation|>", "<|user|>", "<|endoftext|>", "</assistant>", "<|role_end|>"],
    ),
    Dialect(
        "solar-open2",
        [
            Frame(
                ("{name}\n", "{name}"),
                Tags("<|tool_arg:start|>{key}<|tool_arg:value|>", "<|tool_arg:end|>\n"),
                wrapper=Span("<|tool_call:start|>", "<|tool_call:end|>"),
                separator="\n",
            )
        ],
        reasoning=[Span("<|think:start|>", "<|think:end|>")],
        end_tokens=["<|im:end|>", "<|endoftext|>"],
    ),
    Dialect("iquest", [build_key_value_frame(build_tag_span("iquest_tool_call"))], reasoning=[TIGHT_THINK]),
    Dialect(
        "xing4",
        [
            build_key_value_frame(build_tag_span("tool_call"), "param"),
            build_envelope_frame(build_tag_span("tool_call")),
        ],
        reasoning=[TIGHT_THINK],
        drift=[_QWEN],
    ),
    Dialect(
        "hy3",
        [
            Frame(
                _add_suffix_variants("<tool_call>{name}<tool_sep>\n", "<tool_call>{name}"),
                Tags(
                    _add_suffix_variants("<arg_key>{key}</arg_key>\n<arg_value>"),
                    _add_suffix_variants("</arg_value>\n"),
                ),
                _add_suffix_variants("</tool_call>"),
                wrapper=Span(_add_suffix_variants("<tool_calls>\n"), _add_suffix_variants("\n</tool_calls>")),
                layout="section",
                separator="\n",
            )
        ],
        reasoning=[Span(_add_suffix_variants("<think>"), _add_suffix_variants("</think>"))],
        drift=[_QWEN],
        end_tokens=["<｜hy_eos:opensource｜>"],
    ),
    Dialect(
        "k2-horizon",
        [
            Frame(
                head,
                body,
                "</ifm|tool_call>",
                wrapper=build_tag_span("ifm|tool_calls", "\n"),
                layout="section",
                separator="\n",
            )
            for head, body in (
                (
                    "<ifm|tool_call>{name}\n",
                    Tags(
                        (_IFM_KEY + "<ifm|arg_value>", _IFM_KEY + "<ifm|arg_type>{type}</ifm|arg_type><ifm|arg_value>"),
                        "</ifm|arg_value>\n",
                    ),
                ),
                ("<ifm|tool_call>", Envelope()),
            )
        ],
        reasoning=[build_tag_span("ifm|think"), build_tag_span("ifm|think_fast"), build_tag_span("ifm|think_faster")],
        end_tokens=["<|ifm|im_end|>"],
    ),
    Dialect(
        "minimax-m2",
        [build_invoke_frame(build_tag_span("minimax:tool_call", "\n"))],
        reasoning=[THINK],
        end_tokens=["[e~["],
    ),
    Dialect(
        "ernie55",
        [build_invoke_frame(build_tag_span("ernie:tool_call", "\n"))],
        reasoning=[build_tag_span("ernie:think")],
    ),
    Dialect(
        "dots",
        [
            build_invoke_frame(build_tag_span("dots_function_call", "\n")),
            build_envelope_frame(build_tag_span("dots_function_call", "\n")),
        ],
        reasoning=[THINK],
    ),
    Dialect(
        "step3",
        [
            replace(
                build_invoke_frame(_STEP, "steptml:"),
                head=(
                    '<｜tool_call_begin｜>function<｜tool_sep｜><steptml:invoke name="{name}">',
                    '<｜tool_call_begin｜><steptml:invoke name="{name}">',
                ),
                closer="</steptml:invoke><｜tool_call_end｜>",
                separator="",
            )
        ],
        reasoning=[THINK],
        drift=[replace(build_invoke_frame(_STEP, "steptml:"), closer="</steptml:invoke><｜tool_call_end｜>")],
    ),
    Dialect(
        "minicpm5",
        [
            Frame(
                '<function name="{name}">',
                Tags('<param name="{key}">', "</param>", cdata=Span("<![CDATA[", "]]>")),
                "</function>",
                separator="\n",
            )
        ],
        reasoning=[THINK],
        end_tokens=["<|im_end|>"],
    ),
    Dialect(
        "kimi-k3",
        [
            Frame(
                _KIMI_HEADS,
                Tags(
                    ('<|open|>argument key="{key}" type="{type}"<|sep|>', '<|open|>argument key="{key}"<|sep|>'),
                    _build_kimi_span("argument").closer,
                ),
                _build_kimi_span("call").closer,
                wrapper=_build_kimi_span("tools"),
                layout="section",
            ),
            Frame(
                tuple(head + '<|open|>json type="object"<|sep|>' for head in _KIMI_HEADS),
                Json(),
                "<|close|>json<|sep|><|close|>call<|sep|>",
                wrapper=_build_kimi_span("tools"),
                layout="section",
            ),
        ],
        reasoning=[_build_kimi_span("think")],
        answer=_build_kimi_span("response"),
        markup=["<|close|>response<|sep|>", "<|close|>message<|sep|>"],
        end_tokens=["<|end_of_msg|>"],
    ),
    Dialect(
        "minimax-m3",
        [
            Frame(
                _M3 + '<invoke name="{name}">',
                NestedTags(_M3 + "<{key}>", _M3 + "</{key}>"),
                _M3 + "</invoke>",
                wrapper=Span(f"{_M3}<tool_call>\n", f"\n{_M3}</tool_call>"),
                layout="section",
                separator="\n",
            )
        ],
        reasoning=[build_tag_span("mm:think")],
        end_tokens=["[e~["],
    ),
)
