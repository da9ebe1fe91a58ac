"""A model's chat template. The sandbox is imported at the first rendering, so that `import tailrace` loads no Jinja."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

from tailrace.templates.capabilities import TemplateCapabilities, detect_capabilities
from tailrace.templates.message_format import Messages, Tools

if TYPE_CHECKING:
    import jinja2


class ChatTemplate:
    """Jinja source and the special tokens that it may reference. Thread-safe.

    `response_template` is the checkpoint's unvalidated description of its output format, or None if it has none.
    """

    def __init__(
        self,
        source: str,
        *,
        bos_token: str = "",
        eos_token: str = "",
        response_template: object = None,
        **other_tokens: str,
    ) -> None:
        self.source = source
        self.response_template = response_template
        self.bos_token = bos_token
        self.eos_token = eos_token
        self._special_tokens = {"bos_token": bos_token, "eos_token": eos_token, **other_tokens}

    def with_response_template(self, response_template: object) -> "ChatTemplate":
        """Return a copy with `response_template`, or `self` if it already has one."""
        if response_template is None or self.response_template is not None:
            return self
        return ChatTemplate(self.source, response_template=response_template, **self._special_tokens)

    def render(
        self,
        messages: Messages,
        tools: Tools | None = None,
        *,
        add_generation_prompt: bool = True,
        **variables: Any,
    ) -> str:
        """Render `messages` unmodified, as `apply_chat_template` does in transformers.

        Raises `TemplateError` on any failure, including an exceeded resource limit.
        """
        from tailrace.templates.sandbox import run_template
        from tailrace.templates.taint import mark_literal

        inputs = {"messages": messages, "tools": tools, "add_generation_prompt": add_generation_prompt}
        tokens = {name: token and mark_literal(token) for name, token in self._special_tokens.items()}
        return run_template(self._compiled, {"documents": None, **tokens, **variables, **inputs})

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_compiled"}

    @cached_property
    def capabilities(self) -> TemplateCapabilities:
        """The capabilities when tools are passed. Raises `TemplateError` if one user message cannot be rendered."""
        return detect_capabilities(self, with_tools=True)

    @cached_property
    def capabilities_without_tools(self) -> TemplateCapabilities:
        """The capabilities without tools. Many templates then take a branch that does not render tool calls."""
        return detect_capabilities(self, with_tools=False)

    @cached_property
    def _compiled(self) -> "jinja2.Template":
        from tailrace.templates.sandbox import compile_template

        return compile_template(self.source)


def render_formatted_messages(
    template: ChatTemplate,
    messages: Messages,
    tools: Tools | None = None,
    *,
    add_generation_prompt: bool,
    **variables: Any,
) -> str:
    """Convert and render messages with string content, object arguments and reasoning in `reasoning_content`."""
    capabilities = template.capabilities if tools else template.capabilities_without_tools
    return capabilities.message_format.render(template, messages, tools, add_generation_prompt, variables)
