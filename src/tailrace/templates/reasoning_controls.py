"""Detects the template variables that enable reasoning, set its effort, and preserve it in earlier turns."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tailrace.templates.probes import TemplateProber

EFFORT_LEVELS = ("minimal", "low", "medium", "high", "xhigh", "max")

# (variable name, enabled value, disabled value)
_TOGGLE_VARIABLES = (
    ("enable_thinking", True, False),
    ("thinking", True, False),
    ("reasoning", True, False),
    ("thinking_mode", "enabled", "disabled"),
    ("thinking_mode", "thinking", "chat"),
    ("thinking_budget", -1, 0),
)
# (variable name, the value that preserves earlier reasoning)
_PRESERVE_VARIABLES = (
    ("preserve_thinking", True),
    ("clear_thinking", False),
    ("drop_thinking", False),
    ("truncate_history_thinking", False),
)
_EFFORT_VARIABLES = ("reasoning_effort", "thinking_effort", "reasoning_strength")
_DISABLED_EFFORT_LEVELS = ("none", "no_think", "minimal")
_DEFAULT_EFFORT_LEVELS = ("low", "medium", "high")
DISABLE_REASONING_PHRASE = "/no_think"


@dataclass(frozen=True, slots=True)
class ReasoningControls:
    enable_variables: Mapping[str, Any]
    disable_variables: Mapping[str, Any]
    disable_phrase: str  # system message text that disables reasoning, if no variable does
    effort_variable: str
    effort_levels: tuple[str, ...]
    adaptive_variables: Mapping[str, Any]  # replace enable variables, so that the model decides whether to reason
    preserve_variables: Mapping[str, bool]  # render earlier reasoning; the negated values omit it
    preserves_by_default: bool

    def get_effort_variables(self, effort: str) -> dict[str, str]:
        """Return the variable for the supported level nearest to `effort` (the higher on a tie), or {} if none."""
        if effort not in EFFORT_LEVELS or not self.effort_levels:
            return {}
        nearest = min(
            reversed(self.effort_levels),
            key=lambda level: abs(EFFORT_LEVELS.index(level) - EFFORT_LEVELS.index(effort)),
        )
        return {self.effort_variable: nearest}


def detect_reasoning_controls(prober: TemplateProber) -> ReasoningControls:
    enable_variables: dict[str, Any] = {}
    disable_variables: dict[str, Any] = {}
    for name, enabled_value, disabled_value in _TOGGLE_VARIABLES:
        enabled_output, disabled_output = (
            prober.render("user", {name: enabled_value}),
            prober.render("user", {name: disabled_value}),
        )
        has_effect = bool(enabled_output and disabled_output) and enabled_output != disabled_output
        if has_effect and name not in enable_variables:
            enable_variables[name], disable_variables[name] = enabled_value, disabled_value
    variable, efforts = _detect_effort_levels(prober, enable_variables)
    if variable and not disable_variables:
        levels_in_source = (
            level for level in _DISABLED_EFFORT_LEVELS if re.search(f"[\"']{level}[\"']", prober.template.source)
        )
        disable_variables = next(
            ({variable: level} for level in levels_in_source if prober.render("user", {variable: level})), {}
        )
        if disable_variables and prober.render("user", disable_variables) == prober.render("user"):
            enable_variables = {variable: "high"}
    return ReasoningControls(
        enable_variables,
        disable_variables,
        "" if disable_variables else _detect_disable_phrase(prober),
        variable,
        efforts,
        _detect_adaptive_variables(prober, enable_variables),
        {
            name: value
            for name, value in _PRESERVE_VARIABLES
            if name in prober.template.source
            and _count_earlier_reasoning(prober, {**enable_variables, name: value})
            > _count_earlier_reasoning(prober, {**enable_variables, name: not value})
        },
        _count_earlier_reasoning(prober, enable_variables) > 0,
    )


def _detect_adaptive_variables(prober: TemplateProber, enable_variables: Mapping[str, Any]) -> dict[str, str]:
    """Return the toggle variables for which the template defines the value `adaptive`."""
    if not re.search("[\"']adaptive[\"']", prober.template.source):
        return {}
    return {
        name: "adaptive"
        for name, value in enable_variables.items()
        if isinstance(value, str) and prober.render("user", {name: "adaptive"})
    }


def _count_earlier_reasoning(prober: TemplateProber, variables: Mapping[str, Any]) -> int:
    """Return the number of reasoning texts that are rendered before the last user message."""
    scripts = ("user thought+call result text user", "user thought+text user")
    return sum("probethought" in prober.render(script, variables) for script in scripts)


def _detect_effort_levels(prober: TemplateProber, enable_variables: Mapping[str, Any]) -> tuple[str, tuple[str, ...]]:
    for name in _EFFORT_VARIABLES:
        if name not in prober.template.source:
            continue
        if "probelevel" in prober.render("user", {**enable_variables, name: "probelevel"}):
            return name, _DEFAULT_EFFORT_LEVELS  # the template prints any value, but the model knows only these
        renderings = {
            level: text for level in EFFORT_LEVELS if (text := prober.render("user", {**enable_variables, name: level}))
        }
        if {*renderings.values()} - {prober.render("user", enable_variables)}:
            return name, tuple(renderings)
    return "", ()


def _detect_disable_phrase(prober: TemplateProber) -> str:
    def render_tail(system: str) -> str:
        messages = [{"role": "system", "content": system}, {"role": "user", "content": "probeuser"}]
        return prober.render(messages).rpartition("probeuser")[2]

    return DISABLE_REASONING_PHRASE if render_tail(DISABLE_REASONING_PHRASE) != render_tail("probesystem") else ""
