"""Resolves which dialect parses a model's output, for the server, the library and `tailrace learn`.

The first of these that yields a dialect is used:

1. *Named* by the operator.
2. *Detected*: a registered dialect that the chat template renders. It also covers its family's drift.
3. *Declared* by the checkpoint's response template. It also takes precedence over a dialect detected only by its
   prompt signature, if that one cannot parse the declared calls.
4. *Learned* from the chat template.
5. *None*: reasoning is parsed, and calls are not.

A registered dialect parses a whole family, so it is then adapted to the model: the template's frame becomes the one
that is written, and a fine-tune's reasoning markers are added.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from tailrace.dialect_detection.inference import infer_dialect
from tailrace.dialect_detection.marker_inference import infer_reasoning_span
from tailrace.dialect_detection.probe_renderer import ProbeRenderer
from tailrace.dialect_detection.response_template_converter import convert_response_template
from tailrace.dialect_detection.template_matcher import can_parse_calls_of, detect_dialect, prioritize_template_frame
from tailrace.dialects.registry import get_dialect
from tailrace.errors import DialectInferenceError
from tailrace.parsing.dialect import Dialect, Span
from tailrace.parsing.markers import get_canonical_marker
from tailrace.templates.template import ChatTemplate


@dataclass(frozen=True, slots=True)
class DialectResolution:
    dialect: Dialect
    origin: Literal["named", "detected", "declared", "learned", "none"]
    warning: str | None = None


def resolve_dialect(template: ChatTemplate, name: str | None) -> DialectResolution:
    """Resolve the server's dialect. Raises `TemplateError` if `template` cannot render a user message."""
    resolver = _DialectResolver(template)
    known = resolver.find_known()
    if name is not None:
        named = resolver.adapt_dialect(get_dialect(name))
        if known is None or known.origin == "declared" or known.dialect.name == named.name:
            return DialectResolution(named, "named")
        warning = f"Using the dialect {named.name}, though the template writes {known.dialect.name}."
        return DialectResolution(named, "named", warning)
    if known:
        return known
    try:
        return resolver.derive_from_templates()
    except DialectInferenceError as reason:
        return DialectResolution(
            Dialect("none", reasoning=resolver.reasoning[:1]),
            "none",
            f"This model has no known dialect for tool calls: {reason}. Requests that offer tools will be rejected. "
            "Pass --dialect or --chat-template to enable them.",
        )


def find_known_dialect(template: ChatTemplate) -> Dialect | None:
    """Return the detected or declared dialect, or None if one would have to be learned."""
    resolution = _DialectResolver(template).find_known()
    return resolution.dialect if resolution else None


def derive_dialect(template: ChatTemplate) -> DialectResolution:
    """Return the declared or learned dialect, even if a registered one matches. Raises `ValueError` with a reason."""
    if template.response_template is not None and not template.source.strip():
        return DialectResolution(convert_response_template(template.response_template, None), "declared")
    return _DialectResolver(template).derive_from_templates()


class _DialectResolver:
    """Resolves a dialect from a model's chat template and response template."""

    def __init__(self, template: ChatTemplate) -> None:
        self._renderer = ProbeRenderer(template)
        self._declared: Dialect | None = None
        self._declared_error = ""  # why the response template, if any, yields no calls
        if template.response_template is not None:
            try:
                self._declared = convert_response_template(template.response_template, self._renderer)
                self._declared_error = "" if self._declared.calls else "the response_template describes no calls"
            except DialectInferenceError as reason:
                self._declared_error = str(reason)

    def find_known(self) -> DialectResolution | None:
        detected, declared = detect_dialect(self._renderer), self._declared
        if declared and declared.calls:
            is_confirmed = detected is not None and (
                self._renderer.renders_calls or can_parse_calls_of(detected, declared)
            )
            if not is_confirmed:
                return DialectResolution(declared, "declared")
        return DialectResolution(self.adapt_dialect(detected), "detected") if detected else None

    def derive_from_templates(self) -> DialectResolution:
        if self._declared and self._declared.calls:
            return DialectResolution(self._declared, "declared")
        try:
            learned = self._add_model_reasoning(infer_dialect(self._renderer))
        except DialectInferenceError as reason:
            raise DialectInferenceError(
                f"{self._declared_error}; and {reason}" if self._declared_error else str(reason)
            ) from reason
        if self._declared_error:
            return DialectResolution(
                learned, "learned", f"The dialect was learned from the chat template, as {self._declared_error}."
            )
        return DialectResolution(
            learned, "learned", "No built-in dialect matches this template, so one was learned from it."
        )

    def adapt_dialect(self, dialect: Dialect) -> Dialect:
        return self._add_model_reasoning(prioritize_template_frame(dialect, self._renderer))

    @cached_property
    def reasoning(self) -> list[Span]:
        """The model's reasoning markers: those that it declares, or else those that its chat template renders."""
        if self._declared and self._declared.reasoning and not self._declared.message_start:
            return list(self._declared.reasoning)
        span = infer_reasoning_span(self._renderer)
        return [span] if span else []

    def _add_model_reasoning(self, dialect: Dialect) -> Dialect:
        """Add the model's reasoning markers: a fine-tune may keep its family's calls but change those markers."""
        if not self.reasoning or dialect.message_start:
            return dialect
        prompt = self._renderer.render_generation_prompt(self._renderer.thinking.enable_variables)
        if any(map(dialect.opens_reasoning, (get_canonical_marker(self.reasoning[0].opener), prompt))):
            return dialect
        return dialect.with_reasoning(*self.reasoning, *dialect.reasoning)
