"""Renders a `Conversation` to a `Prompt`."""

import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any, get_args

from tailrace.errors import TemplateError, TemplateLimitError
from tailrace.parsing.dialect import Dialect
from tailrace.prompts.checkpoint_cache import CheckpointCache
from tailrace.prompts.conversation import Conversation, Message, MessageRole
from tailrace.prompts.history_adapter import HistoryAdapter
from tailrace.prompts.history_notices import HistoryChanges, build_history_notices
from tailrace.prompts.history_repair import add_to_system, drop_billing_line, escape_message, get_reasoning_markers
from tailrace.prompts.images import ImageFormatter, omit_images
from tailrace.prompts.prompt import Prompt
from tailrace.prompts.template_kwargs import build_template_settings
from tailrace.prompts.think_tags import ThinkTagExtractor
from tailrace.prompts.token_escape import (
    ControlTokenEscaper,
    EngineTokenizer,
    apply_trust_markers,
    unescape_tokens,
    wrap_trusted,
)
from tailrace.prompts.tokenization import TokenCache
from tailrace.prompts.tool_definition_renderer import ToolRenderer, contains_tool_names
from tailrace.templates.executor import yield_to_scheduler
from tailrace.templates.images import ImageCapabilities
from tailrace.templates.message_format import Tools
from tailrace.templates.taint import mark_literal, mark_trusted
from tailrace.templates.template import ChatTemplate

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_ROLES = get_args(MessageRole)
_CONTINUATION_SENTINEL = f"cut{secrets.token_hex(16)}"  # also stops a template from trimming preceding whitespace


class PromptRenderer:
    """Renders prompts for one model. Thread-safe. Raises `TemplateError` for input that the template rejects."""

    def __init__(
        self,
        template: ChatTemplate,
        dialect: Dialect,
        tokenizer: "Tokenizer | EngineTokenizer | None",
        images: ImageCapabilities | None = None,
        *,
        silent_changes: Collection[str] = (),
        is_for_text_engine: bool = False,
    ) -> None:
        """`silent_changes` names the changes that get no notice, because the template is designed to rely on them.

        `images` is required for a vision model. `is_for_text_engine` means that the engine tokenizes `Prompt.text`
        itself, so untrusted control tokens must be split in that text.
        """
        self.image_formatter = ImageFormatter(images or ImageCapabilities(""))
        self._silent_changes = silent_changes
        self._is_for_text_engine = is_for_text_engine
        self.template = template
        self.dialect = dialect
        self._capabilities = {
            True: template.capabilities,
            False: template.capabilities_without_tools,
        }  # keyed by has_tools
        self._history_adapters = {
            has_tools: HistoryAdapter(template, capabilities, dialect)
            for has_tools, capabilities in self._capabilities.items()
        }
        self._think_tag_extractor = ThinkTagExtractor(template, dialect)
        self._tool_renderer = ToolRenderer(template, dialect)
        markers = [
            *dialect.special_tokens,
            *dialect.end_tokens,
            *chain(*get_reasoning_markers(dialect)),
            self.image_formatter.marker,
        ]
        self.escaper = ControlTokenEscaper(tokenizer, template.source, markers)
        self.token_cache = TokenCache(self.escaper)
        self._checkpoints = CheckpointCache()
        greeting = self._render_text([Message("user", "Hello.")], (), {}, set(), "", add_generation_prompt=True)
        # A dialect parses its family's reasoning markers even if this model never generates them.
        self.is_reasoning_model = template.capabilities.reasoning_beside_calls or dialect.opens_reasoning(greeting)

    def render(self, conversation: Conversation, limit: int | None = None, cache_salt: str = "") -> Prompt:
        """Render and tokenize `conversation`. May raise `PromptTooLongError` early if it is far over `limit` tokens."""
        escaped_prompt = self.render_escaped(conversation, cache_salt=cache_salt)
        return replace(
            escaped_prompt,
            text=unescape_tokens(escaped_prompt.text),
            token_ids=self.token_cache.encode(escaped_prompt.text, limit, cache_salt),
        )

    def render_escaped(
        self, conversation: Conversation, *, add_generation_prompt: bool = True, cache_salt: str = ""
    ) -> Prompt:
        """Return a prompt with escaped text and no token ids. `escaper` encodes such text."""
        controls = self._capabilities[bool(conversation.tools)].reasoning_controls
        settings = build_template_settings(conversation, controls, is_reasoning_model=self.is_reasoning_model)
        notices, changes = settings.notices, HistoryChanges()
        try:
            tools, variables = self.escaper.escape_value([conversation.tools, settings.variables])
        except RecursionError:
            raise TemplateError("the tools or chat_template_kwargs are nested too deeply") from None
        for name, value in settings.variables.items():
            if isinstance(value, str) and value is not conversation.template_variables.get(name):
                variables[name] = mark_trusted(value)  # a reasoning control value that the template defines
        messages = []
        for message in drop_billing_line(self._think_tag_extractor.extract_reasoning(conversation, changes), changes):
            yield_to_scheduler()
            messages.append(escape_message(omit_images(message, notices), self.escaper, self.dialect, notices, changes))
        if not messages:
            raise TemplateError("there are no messages")
        if settings.system_phrase:
            changes.add("thinking_phrase")
            messages = add_to_system(messages, settings.system_phrase)
        messages = self.image_formatter.arrange_images(messages, changes)
        if conversation.continue_final_message:
            text, in_reasoning = self._render_continuation(messages, tools, variables, changes, cache_salt)
        else:
            text = self._render_text(
                messages, tools, variables, changes, cache_salt, add_generation_prompt=add_generation_prompt
            )
            in_reasoning = self.dialect.opens_reasoning(text)
        if self._is_for_text_engine:
            escaped_text, text = text, self.escaper.convert_for_text_engine(text)
            if text != unescape_tokens(escaped_text):
                changes.add("control_token_split")
        prompt = Prompt(
            text, [], in_reasoning, notices + build_history_notices(changes.difference(self._silent_changes))
        )
        return self.image_formatter.attach_media(prompt, messages, self.escaper)

    def encode_reply(self, text: str) -> list[int]:
        """Encode `text` as model output: its markers become control tokens, except inside `wrap_untrusted`."""
        return self.render_prefill(text)[1]

    def render_prefill(self, text: str) -> tuple[str, list[int]]:
        """Return the prompt text and the ids for `text`, which is model output as in `encode_reply`."""
        with self.escaper.track_taint():
            escaped_text = self.escaper.escape_untrusted_tokens(apply_trust_markers(wrap_trusted(text)))
        if self._is_for_text_engine:
            escaped_text = self.escaper.convert_for_text_engine(escaped_text)
        return unescape_tokens(escaped_text), self.escaper.encode(escaped_text)

    def encode_plain(self, text: str) -> list[int]:
        """Encode `text` with every control token in it treated as ordinary characters."""
        return self.escaper.encode(self.escaper.escape_value(text))

    @cached_property
    def marker_ids(self) -> dict[str, int]:
        """The token id of each dialect marker that is a single token."""
        return {marker: ids[0] for marker in self.dialect.special_tokens if len(ids := self.encode_reply(marker)) == 1}

    @property
    def template_source(self) -> str:
        return self.template.source

    def _render_continuation(
        self,
        messages: Sequence[Message],
        tools: Tools,
        variables: Mapping[str, Any],
        changes: HistoryChanges,
        cache_salt: str,
    ) -> tuple[str, bool]:
        """Return the prompt up to the end of the last message's text, and whether it ends inside reasoning."""
        *earlier, last = messages
        if last.role != "assistant" or last.calls:
            raise TemplateError("continue_final_message requires a final assistant message without tool calls")
        in_reasoning = bool(last.reasoning and not last.content)
        if in_reasoning:
            marked = replace(last, reasoning=last.reasoning + _CONTINUATION_SENTINEL)
        else:
            marked = replace(last, content=last.content + _CONTINUATION_SENTINEL)
        full_text = self._render_text(
            [*earlier, marked], tools, variables, changes, cache_salt, add_generation_prompt=False
        )
        text, sentinel, _ = full_text.partition(_CONTINUATION_SENTINEL)
        if not sentinel:
            raise TemplateError("continue_final_message: the chat template does not render the text to be continued")
        content = apply_trust_markers(last.content)
        for start_tag, end_tag in get_reasoning_markers(self.dialect):
            in_reasoning |= content.lstrip().startswith(start_tag) and end_tag not in content
        return text, in_reasoning

    def _render_text(
        self,
        messages: Sequence[Message],
        tools: Tools,
        variables: Mapping[str, Any],
        changes: HistoryChanges,
        cache_salt: str,
        *,
        add_generation_prompt: bool,
    ) -> str:
        """Render with the first tool presentation for which the template succeeds and lists every tool."""
        errors = []
        for history, template_tools, candidate_changes in self._tool_renderer.iter_presentations(messages, tools):
            message_format = self._capabilities[bool(template_tools)].message_format
            adapted = self._history_adapters[bool(template_tools)].adapt_messages(
                history, candidate_changes, add_generation_prompt=add_generation_prompt
            )
            try:
                with (
                    self.escaper.track_taint(),
                    self._checkpoints.resume_rendering(adapted, template_tools, cache_salt),
                ):
                    tracked_messages = [_add_trust_masks(message, self.image_formatter) for message in adapted]
                    text = message_format.render(
                        self.template, tracked_messages, template_tools, add_generation_prompt, variables
                    )
            except TemplateLimitError:
                raise
            except TemplateError as error:
                errors.append(error)
                continue
            if contains_tool_names(text, tools):
                changes |= candidate_changes
                return self.escaper.escape_untrusted_tokens(text)
        raise errors[0] if errors else TemplateError("the chat template omits the tools", param="tools")


def _add_trust_masks(message: Mapping[str, Any], image_formatter: ImageFormatter) -> dict[str, Any]:
    """Add trust masks to `message`. The role is trusted, so a template may build a control token from it."""
    texts = {
        key: image_formatter.build_content(message[key]) for key in ("content", "reasoning_content") if key in message
    }
    role = message["role"]
    return {**message, **texts, "role": mark_literal(role) if role in _ROLES else role}
