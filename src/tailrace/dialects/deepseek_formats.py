"""DeepSeek's three dialects, and GigaChat's copy of the last."""

from dataclasses import replace

from tailrace.dialects.common import THINK, TIGHT_THINK
from tailrace.parsing.dialect import Dialect, Frame, Json, Span, Tags

_END_TOKENS = ["<｜end▁of▁sentence｜>"]
_CALLS = Span("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>")
_V3_HEAD = "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}"
_V3 = Frame(
    _V3_HEAD + "\n```json\n", Json(), "\n```<｜tool▁call▁end｜>", wrapper=_CALLS, layout="section", separator="\n"
)
_V31 = Frame(
    "<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>", Json(), "<｜tool▁call▁end｜>", wrapper=_CALLS, layout="section"
)


def _build_dsml_frame(prefix: str, block: str) -> Frame:
    parameter = f'<{prefix}parameter name="{{key}}"'
    return Frame(
        f'<{prefix}invoke name="{{name}}">\n',
        Tags((parameter + ' string="{string}">', parameter + ">"), f"</{prefix}parameter>\n"),
        f"</{prefix}invoke>",
        wrapper=Span(f"\n\n<{prefix}{block}>\n", f"\n</{prefix}{block}>"),
        layout="section",
        separator="\n",
    )


_WITHOUT_PREFIX = (
    replace(_build_dsml_frame("", "tool_calls"), wrapper=None),
    _build_dsml_frame("", "tool_calls"),
    _build_dsml_frame("", "function_calls"),
)

DIALECTS = (
    Dialect(
        "deepseek-v3",
        [_V3],
        reasoning=[THINK],
        drift=[replace(_V3, head=(_V3_HEAD + "\n```", _V3_HEAD)), _V31],
        end_tokens=_END_TOKENS,
    ),
    Dialect(
        "deepseek-v3.1",
        [_V31],
        reasoning=[TIGHT_THINK],
        drift=[replace(_V31, head="{name}<｜tool▁sep｜>")],
        end_tokens=_END_TOKENS,
    ),
    Dialect(
        "deepseek-dsml",
        [
            _build_dsml_frame("｜DSML｜", "tool_calls"),
            _build_dsml_frame("｜DSML｜", "function_calls"),
            _build_dsml_frame("｜DSML｜ ", "calls"),
        ],
        reasoning=[TIGHT_THINK],
        drift=[_build_dsml_frame("｜DSML｜", "tool"), *_WITHOUT_PREFIX],
        end_tokens=_END_TOKENS,
    ),
    Dialect("gcml", [_build_dsml_frame("｜GCML｜", "tool_calls")], reasoning=[TIGHT_THINK], drift=_WITHOUT_PREFIX),
)
