"""Spans, end tokens and frame constructors that several model families share."""

from dataclasses import replace

from tailrace.parsing.dialect import Envelope, Frame, Span, Tags

THINK = Span("<think>\n", "\n</think>\n\n")
TIGHT_THINK = Span("<think>", "</think>")
TOOL_CALL = Span("<tool_call>\n", "\n</tool_call>")

FUNCTIONARY_V2_HEAD = "<|from|>assistant\n<|recipient|>{name}\n<|content|>"

IM_END = ("<|im_end|>", "<|endoftext|>")
LLAMA_END = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|eot|>", "<|eom|>")


def build_tag_span(name: str, padding: str = "") -> Span:
    return Span(f"<{name}>{padding}", f"{padding}</{name}>")


def build_envelope_frame(wrapper: Span | None, separator: str = "\n") -> Frame:
    return Frame("", Envelope(), wrapper=wrapper, separator=separator)


def build_envelope_list_frame(wrapper: Span | None, envelope: Envelope | None = None) -> Frame:
    return Frame("", envelope or Envelope(), wrapper=wrapper, layout="list", separator=", ")


def build_function_tag_frame(wrapper: Span, padding: str = "\n") -> Frame:
    body = Tags("<parameter={key}>", "</parameter>\n", padding)
    return Frame("<function={name}>\n", body, "</function>", wrapper=wrapper, separator="\n")


def build_key_value_frame(wrapper: Span, prefix: str = "arg") -> Frame:
    body = Tags(f"<{prefix}_key>{{key}}</{prefix}_key><{prefix}_value>", f"</{prefix}_value>")
    return Frame("{name}", body, wrapper=wrapper)


def build_invoke_frame(wrapper: Span | None, prefix: str = "") -> Frame:
    body = Tags(f'<{prefix}parameter name="{{key}}">', f"</{prefix}parameter>\n")
    head = f'<{prefix}invoke name="{{name}}">\n'
    return Frame(head, body, f"</{prefix}invoke>", wrapper=wrapper, layout="section", separator="\n")


def build_drift_frames(primary_frame: Frame) -> list[Frame]:
    """Build frames for the other bodies seen under `<tool_call>`. A JSON envelope is parsed under any wrapper."""
    others = (build_function_tag_frame(TOOL_CALL), build_key_value_frame(TOOL_CALL))
    return [replace(frame, wrapper=primary_frame.wrapper) for frame in others if frame.body != primary_frame.body]


# The format of many agents' prompts, which models of other families imitate.
INVOKE_DRIFT = (build_invoke_frame(None), build_invoke_frame(build_tag_span("function_calls", "\n")))
