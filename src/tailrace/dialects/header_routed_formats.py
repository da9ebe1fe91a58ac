"""Dialects in which a reply is a series of messages, each routed by its header."""

from dataclasses import replace

from tailrace.dialects.common import FUNCTIONARY_V2_HEAD, build_invoke_frame
from tailrace.parsing.dialect import Dialect, Envelope, Frame, Json, Span, Tags

_MESSAGE_START = ("<|start|>assistant", "<|start|>")
_CALL_END = ("", "<|end|>", "<|call|>")
_STRAY_RECIPIENTS = (
    *(
        f"{channel} to={namespace}{{name}}{{any}}<|message|>"
        for namespace in ("function.", "functions/", "tools.", "")
        for channel in ("<|channel|>{id}", "")
    ),
    "<|channel|>{id} to=functions.{name} <|constrain|>json",
)
_ATEM = Span("<atem:function_calls>\n", "\n</atem:function_calls>")


def _build_channel_span(*names: str) -> Span:
    types = ("", " <|constrain|>{id}", " json")
    return Span(tuple(f"<|channel|>{name}{kind}<|message|>" for name in names for kind in types), "<|end|>")


DIALECTS = (
    Dialect(
        "harmony",
        [
            Frame(
                (
                    "<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>",
                    "<|channel|>commentary to=functions.{name}<|message|>",
                    " to=functions.{name}<|channel|>commentary json<|message|>",
                    " to=functions.{name}<|channel|>commentary <|constrain|>json<|message|>",
                    "<|channel|>{id} to=functions.{name}{any}<|message|>",
                    " to=functions.{name}{any}<|message|>",
                    "<|channel|>{id} <|constrain|>{type} to=functions.{name}{any}<|message|>",
                    "<|channel|>{id} json to=functions.{name}{any}<|message|>",
                ),
                Json(),
                _CALL_END,
                separator="<|end|>",
            )
        ],
        reasoning=[_build_channel_span("analysis")],
        answer=_build_channel_span("final", "commentary"),
        message_start=(*_MESSAGE_START, "<|channel|>commentary to=assistant"),
        drift=[Frame(_STRAY_RECIPIENTS, Json(), _CALL_END)],
        end_tokens=["<|call|>", "<|return|>", "<|endoftext|>"],
    ),
    Dialect(
        "beam",
        [
            Frame(
                (" to={name}<|channel|>analysis <|constrain|>xml<|message|>", " to={name}{any}<|message|>"),
                Tags('<rfl:parameter name="{key}">', "</rfl:parameter>", "\n"),
                _CALL_END,
                separator="<|end|>",
            )
        ],
        reasoning=[_build_channel_span("analysis")],
        answer=_build_channel_span("final", "commentary"),
        message_start=_MESSAGE_START,
        end_tokens=["<|call|>", "<|return|>", "<|endoftext|>"],
    ),
    Dialect(
        "muse",
        [
            replace(
                build_invoke_frame(Span(f" to={{name}}<|message|>{_ATEM.opener}", _ATEM.closer), "atem:"),
                layout="each",
                separator="<|eom|>",
            )
        ],
        reasoning=[Span((" to=self<|message|>", "<|message|>"), "<|eom|>")],
        answer=Span((" to=user<|message|>", " to=commentary<|message|>"), "<|eom|>"),
        message_start=_MESSAGE_START,
        drift=[
            replace(
                build_invoke_frame(_ATEM, "atem:"), head=' to={id}<|message|><atem:invoke name="{name}">', wrapper=None
            ),
            build_invoke_frame(Span(f"<|message|>{_ATEM.opener}", _ATEM.closer), "atem:"),
            build_invoke_frame(_ATEM, "atem:"),
            Frame(" to={name}<|message|>", Json(), ("", "<|eom|>")),
        ],
        end_tokens=["<|eot|>"],
    ),
    Dialect(
        "inkling",
        [
            Frame(
                ("{name}<|content_invoke_tool_json|>", "<|content_invoke_tool_json|>"),
                Envelope(arguments="args"),
                "<|end_message|>",
            )
        ],
        reasoning=[Span("<|content_thinking|>", "<|end_message|>")],
        answer=Span(("<|content_text|>", "<|content_invoke_tool_text|>", "<|content_tool_error|>"), "<|end_message|>"),
        message_start="<|message_model|>",
        end_tokens=["<|content_model_end_sampling|>"],
    ),
    Dialect(
        "functionary-v3.2",
        [Frame("{name}\n", Json()), Frame(FUNCTIONARY_V2_HEAD, Json())],
        answer=Span(("all\n", "<|from|>assistant\n<|recipient|>all\n<|content|>")),
        message_start=">>>",
        end_tokens=["<|eot_id|>"],
    ),
)
