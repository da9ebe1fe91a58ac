"""The public API for trainers. Modules that need the `renderer` extra are imported on first use."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Self

from tailrace.dialect_detection.resolver import resolve_dialect
from tailrace.dialects.registry import coerce_dialect
from tailrace.errors import RequestError, SetupError, TemplateError
from tailrace.extras import require_extra
from tailrace.parsing.dialect import Dialect
from tailrace.parsing.events import EndReason, Notice
from tailrace.parsing.parser import DialectParser, UnknownTools
from tailrace.parsing.tools import Tool
from tailrace.prompts.conversation import Conversation
from tailrace.prompts.history_notices import reject_repairs
from tailrace.prompts.images import omit_images
from tailrace.prompts.renderer import PromptRenderer
from tailrace.prompts.turn_bridge import TurnBridge
from tailrace.templates.template import ChatTemplate
from tailrace.training.extension_check import find_unsupported_reason
from tailrace.training.last_turn import TurnFinder
from tailrace.training.results import Sample, TokenPrompt, TokenReply
from tailrace.training.sample_builder import SampleBuilder

if TYPE_CHECKING:
    from tokenizers import Tokenizer

type Messages = Iterable[Mapping[str, Any]]
type Variables = Mapping[str, Any] | None


class Renderer:
    """Converts Chat messages to a model's token ids, and sampled ids to a reply, as the server does.

    Create one with `Renderer.load`. It is picklable and thread-safe. Each method takes the available `tools`, and those
    that build a prompt take `reasoning_effort` and `chat_template_kwargs`, as a Chat request does.

    Attributes:
        dialect: The model's dialect.
        stop_token_ids: The tokens at which the engine must end a reply.
    """

    def __init__(
        self,
        template: ChatTemplate,
        dialect: Dialect,
        tokenizer: "Tokenizer",
        end_tokens: Sequence[str] = (),
        variables: Variables = None,
    ) -> None:
        self._arguments = template, dialect, tokenizer, end_tokens, variables
        self._tokenizer = tokenizer
        self._vocabulary_size = tokenizer.get_vocab_size()
        self._variables = dict(variables or {})
        self._renderer = PromptRenderer(template, dialect, tokenizer)
        self._bridge = TurnBridge(self._renderer, end_tokens)
        self._turn_finder = TurnFinder(self._bridge, tokenizer)
        self._sample_builder = SampleBuilder(self._bridge, self._turn_finder)
        self._unsupported_reasons = {
            with_tools: find_unsupported_reason(
                self._bridge, self._turn_finder, self._sample_builder, with_tools=with_tools
            )
            for with_tools in (False, True)
        }
        markup = self._renderer.marker_ids.values()
        self.dialect = dialect
        self._end_ids = set(self._bridge.end_tokens.values())
        self.stop_token_ids = sorted({*self._bridge.end_detector.end_ids.values(), *self._end_ids.difference(markup)})

    @classmethod
    def load(
        cls,
        model: str | os.PathLike[str],
        *,
        chat_template: str | os.PathLike[str] | None = None,
        dialect: Dialect | str | None = None,
        chat_template_kwargs: Variables = None,
    ) -> Self:
        """Load a model's tokenizer and template, but no weights, and probe whether prompts can be extended.

        Args:
            model: A directory, or a model name on the Hugging Face Hub.
            chat_template: Jinja source, or the path of a template file, that overrides the model's template.
            dialect: A dialect or its name, which overrides the one detected from the template.
            chat_template_kwargs: Default template variables. Those passed to a method override them.

        Raises:
            SetupError: The `renderer` extra is not installed, or the model's files are missing or cannot be used.
            ValueError: The dialect is unknown.
        """
        require_extra("renderer", needed_by="tailrace.Renderer")
        from tailrace.models.resolvers.huggingface import resolve_hf_files

        resolved_dialect = None if dialect is None else coerce_dialect(dialect)
        with TemporaryDirectory() as directory:
            if isinstance(chat_template, str) and ("{{" in chat_template or "{%" in chat_template):
                source, chat_template = chat_template, Path(directory, "chat_template.jinja")
                chat_template.write_text(source, encoding="utf-8")
            files = resolve_hf_files(os.fspath(model), chat_template=Path(chat_template) if chat_template else None)
        try:
            if not isinstance(dialect, Dialect):
                resolved_dialect = resolve_dialect(files.template, dialect).dialect
            assert resolved_dialect is not None
            return cls(files.template, resolved_dialect, files.tokenizer, files.eos_tokens, chat_template_kwargs)
        except TemplateError as error:
            raise SetupError(f"cannot use the chat template of {model}: {error}") from error

    def render(
        self,
        messages: Messages,
        tools: Iterable[Tool] | None = None,
        *,
        continue_final_message: bool = False,
        reasoning_effort: str | None = None,
        chat_template_kwargs: Variables = None,
    ) -> TokenPrompt:
        """Return the prompt that the server would render for `messages`.

        Raises:
            ValueError: A message or a tool is malformed, or the template rejects them.
        """
        conversation, notices = self._parse_request(
            messages, tools, reasoning_effort, chat_template_kwargs, continue_final_message=continue_final_message
        )
        prompt = self._renderer.render(conversation)
        return TokenPrompt(prompt.text, prompt.token_ids, notices + prompt.notices, prompt.in_reasoning)

    def parse(
        self,
        token_ids: Sequence[int],
        tools: Iterable[Tool] | None = None,
        *,
        prompt: TokenPrompt | Sequence[int] | None = None,
        end: EndReason | None = None,
        unknown_tools: UnknownTools = "content",
    ) -> TokenReply:
        """Parse sampled ids into a reply, with `spans`: the slice of `token_ids` for each of its `parts`.

        Args:
            token_ids: What the model sampled, with or without its end token.
            tools: The tools that were offered.
            prompt: The prompt or its ids, which determine whether the reply starts inside reasoning.
            end: Why generation ended. By default it is `stop` if the ids have an end token, and `length` if not. So
                pass `stop` if your engine omits that token.
            unknown_tools: Whether a call to a tool that was not offered is `content`, or is passed on as a `call`.

        Raises:
            ValueError: An id is not in the vocabulary, or a tool is malformed.
        """
        from tailrace.training.reply_parser import parse_token_reply

        ids = self._validate_token_ids(token_ids, len(token_ids))
        is_ended = bool(ids) and ids[-1] in self._end_ids
        if ids and ids[-1] in self.stop_token_ids:
            ids.pop()
        if isinstance(prompt, TokenPrompt):
            in_reasoning = prompt.in_reasoning
        else:
            in_reasoning = prompt is not None and len(prompt) > 0 and self._turn_finder.ends_in_reasoning(list(prompt))
        tools = list(tools or ())
        policy = unknown_tools if tools else "content"
        parser = DialectParser(self.dialect, tools, in_reasoning=in_reasoning, unknown_tools=policy, offsets=True)
        return parse_token_reply(parser, self._tokenizer, ids, end or ("stop" if is_ended else "length"))

    def extend(
        self,
        token_ids: Sequence[int],
        messages: Messages,
        tools: Iterable[Tool] | None = None,
        *,
        reasoning_effort: str | None = None,
        chat_template_kwargs: Variables = None,
    ) -> TokenPrompt:
        """Return the next prompt: `token_ids` unchanged, then the template's output up to the next assistant turn.

        Only the last turn is decoded, and only the new messages are tokenized. A turn with no end token is closed.

        Args:
            token_ids: The last prompt's ids, and then those that the model sampled.
            messages: What follows the model's turn, such as the results of its calls.
            tools: The tools that the first prompt offered.

        Raises:
            ValueError: The input is malformed, or this template does not support extension. The message says why.
        """
        conversation, notices = self._parse_request(messages, tools, reasoning_effort, chat_template_kwargs)
        self._require_bridge(conversation)
        if conversation.messages[0].role == "assistant":
            raise ValueError("messages starts with an assistant message, but that turn is already in token_ids")
        ids = self._validate_token_ids(token_ids, 1)
        bridge_prompt = self._bridge.render_bridge(self._turn_finder.parse_last_turn(ids, conversation), conversation)
        ids += bridge_prompt.token_ids
        text = partial(self._tokenizer.decode, ids, skip_special_tokens=False)
        return TokenPrompt(text, ids, notices + bridge_prompt.notices, bridge_prompt.in_reasoning)

    def sample(
        self,
        messages: Messages,
        tools: Iterable[Tool] | None = None,
        *,
        repair: bool = False,
        reasoning_effort: str | None = None,
        chat_template_kwargs: Variables = None,
    ) -> Sample:
        """Tokenize a complete conversation, with a `mask` that is true for the tokens that the model generates.

        Each assistant turn appears as it would have been sampled, with its reasoning and its end token.

        Args:
            messages: The conversation, with at least one assistant turn.
            tools: The tools that were offered.
            repair: Whether text may be added, moved or omitted so that the template can render the conversation.

        Raises:
            ValueError: The input is malformed, it needs a repair, or this template does not support samples.
        """
        conversation, notices = self._parse_request(messages, tools, reasoning_effort, chat_template_kwargs)
        self._require_bridge(conversation)
        sample = self._sample_builder.build_sample(conversation)
        notices += sample.notices
        if not repair:
            reject_repairs(notices)
        return replace(sample, notices=notices)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments

    def _parse_request(
        self, messages: Messages, tools: Iterable[Tool] | None, effort: str | None, variables: Variables, **fields: Any
    ) -> tuple[Conversation, list[Notice]]:
        """Parse the input as the server parses a request to a text-only model."""
        from tailrace.apis.chat.reader import ChatRequest, read_request
        from tailrace.apis.serialization import convert_value

        fields |= {"reasoning_effort": effort, "chat_template_kwargs": {**self._variables, **(variables or {})}}
        body = {"messages": list(messages), "tools": list(tools or ()), **fields}
        try:
            request = read_request(convert_value(body, ChatRequest, ""))
            notices = list(request.notices)
            texts = tuple(omit_images(message, notices) for message in request.conversation.messages)
        except RequestError as error:
            raise ValueError(str(error)) from None
        if request.conversation.tools and not self.dialect.calls:
            raise ValueError("the model has no known dialect for tool calls: load it with dialect= or chat_template=")
        return replace(request.conversation, messages=texts), notices

    def _require_bridge(self, conversation: Conversation) -> None:
        if unsupported_reason := self._unsupported_reasons[bool(conversation.tools)]:
            raise ValueError(f"turns cannot be joined token by token for this model: {unsupported_reason}")

    def _validate_token_ids(self, token_ids: Sequence[int], count: int) -> list[int]:
        """Return `token_ids` as a new list, validating the last `count`. Arrays and tensors use `tolist`."""
        ids: list[int] = token_ids.tolist() if hasattr(token_ids, "tolist") else list(token_ids)
        for id in ids[-count:]:
            if (
                not isinstance(id, int)
                or id < 0
                or (id >= self._vocabulary_size and not self._tokenizer.id_to_token(id))
            ):
                raise ValueError(f"{id!r} is not a token id in the model's vocabulary")
        return ids
