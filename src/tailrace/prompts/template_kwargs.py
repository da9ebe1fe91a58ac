"""Builds the template variables for a request from its `chat_template_kwargs` and its reasoning settings."""

from dataclasses import dataclass, field
from typing import Any

from tailrace.errors import TemplateError
from tailrace.parsing.events import Notice
from tailrace.prompts.conversation import Conversation
from tailrace.templates.reasoning_controls import ReasoningControls

# Variables that carry the conversation, including the aliases that some templates use.
_RESERVED_VARIABLES = frozenset(
    {"messages", "add_generation_prompt", "continue_final_message", "self"}
    | {"tools", "functions", "available_tools", "custom_tools", "python_tools", "xml_tools"}
)


@dataclass(slots=True)
class TemplateSettings:
    variables: dict[str, Any]
    system_phrase: str = ""
    notices: list[Notice] = field(default_factory=list)


def build_template_settings(
    conversation: Conversation, controls: ReasoningControls, *, is_reasoning_model: bool
) -> TemplateSettings:
    """Merge the variables. Reasoning settings override `template_variables`, which may be operator defaults."""
    request_variables = conversation.template_variables
    if reserved := _RESERVED_VARIABLES.intersection(request_variables):
        message = f"chat_template_kwargs cannot set {', '.join(sorted(reserved))}"
        raise TemplateError(message, param="chat_template_kwargs")
    enabled, effort = conversation.thinking.enabled, conversation.thinking.effort
    if enabled is None and effort:
        enabled = effort != "none"
    if (
        enabled is None
        and isinstance(request_variables.get("enable_thinking"), bool)
        and request_variables.keys().isdisjoint(controls.disable_variables)
    ):
        enabled = request_variables["enable_thinking"]  # the name that clients use, which this template does not read

    settings = TemplateSettings(dict(request_variables))
    if enabled:
        level = controls.get_effort_variables(effort or "")
        mode = controls.adaptive_variables if conversation.thinking.is_adaptive else {}
        settings.variables |= {**controls.enable_variables, **mode, **level}
        if effort and not level:
            message = "The model's template has no setting for this reasoning effort, so the level had no effect."
            settings.notices.append(Notice("not_applied", "reasoning_effort", message))
    elif enabled is not None:
        settings.variables |= controls.disable_variables or controls.get_effort_variables("minimal")
        settings.system_phrase = controls.disable_phrase
        if not (controls.disable_variables or controls.disable_phrase) and is_reasoning_model:
            message = "The model's template has no setting that disables thinking, so the model may still think."
            settings.notices.append(Notice("not_applied", "thinking: disabled", message))
    _apply_preserve_setting(conversation.thinking.preserve, controls, settings)
    return settings


def _apply_preserve_setting(preserve: bool | None, controls: ReasoningControls, settings: TemplateSettings) -> None:
    """Set the variables that keep or omit earlier reasoning, under the names that the template reads."""
    if preserve is None and settings.variables.keys().isdisjoint(controls.preserve_variables):
        preserve = settings.variables.get("preserve_thinking")  # an operator default
    if not isinstance(preserve, bool):
        return
    settings.variables |= {name: value == preserve for name, value in controls.preserve_variables.items()}
    if not controls.preserve_variables and preserve != controls.preserves_by_default:
        behavior = "omits" if preserve else "renders"
        message = f"The model's template {behavior} the reasoning of earlier turns, and has no setting to change that."
        settings.notices.append(Notice("not_applied", "preserve_thinking", message))
