"""Request fields shared by all APIs: sampling, tool choice, output format, reasoning budget and token limits.

A field that affects the result is never silently dropped. A reader applies it, rejects it (`reject_fields`), or
reports it in a notice (`report_not_applied`). Fields that clients send by default are reported, since rejecting them
would make those clients unusable.
"""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from operator import attrgetter
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct

from tailrace.apis.request_limits import MAX_ALLOWED_TOOLS, MAX_BIASES, MAX_ENTRIES, check_count
from tailrace.apis.serialization import convert_value, decode_json
from tailrace.apis.text_formats import TEXT_FORMAT_KINDS, read_text_format
from tailrace.backends.request import TextFormat
from tailrace.errors import RequestError
from tailrace.parsing.events import Notice
from tailrace.parsing.tools import Tool, ToolChoice, convert_to_chat_tools
from tailrace.prompts.conversation import Conversation, HistoryToolCall, Message, ReasoningSettings

Schema = dict[str, Any]

_ANY_OBJECT = {"type": "object"}


class AllowedTools(Struct):
    tools: Annotated[list[dict[str, Any]], Meta(max_length=MAX_ALLOWED_TOOLS)]
    mode: Literal["auto", "required"] | None = None

    def to_tool_choice(self, path: str, get_names: Callable[[dict[str, Any], str], Iterable[str]]) -> ToolChoice:
        names: list[str] = []
        for index, tool in enumerate(self.tools):
            names += get_names(tool, f"{path}.tools[{index}]")
            check_count(len(names), MAX_ENTRIES, "tools", f"{path}.tools")  # a namespace expands to many
        return ToolChoice(self.mode or "auto", tuple(dict.fromkeys(names)))


class OutputFormat(Struct):
    type: Literal["text", "json_object", "json_schema"] | None = None
    schema: Schema | None = None

    def get_output_schema(self, path: str) -> Schema | None:
        """Return the output schema, or None for text. llama.cpp's clients also send a schema with `json_object`."""
        if self.schema is None and self.type == "json_schema":
            raise RequestError(f"{path}.schema: this field is required", param=f"{path}.schema")
        if self.type == "text":
            return None
        return _ANY_OBJECT if self.schema is None and self.type == "json_object" else self.schema


class _StructuredOutputs(Struct):
    json: Schema | str | None = None
    json_object: bool | None = None


class RequestedOutputFormat(NamedTuple):
    schema: Schema | None = None
    param: str = "response_format"  # the request field that set the format
    text: TextFormat | None = None


def read_output_format(
    structured_outputs: Mapping[str, Any] | None, fields: Mapping[str, OutputFormat | None]
) -> RequestedOutputFormat:
    """Return the output format set in vLLM's `structured_outputs` or in `fields`. Raises if they conflict."""
    result = RequestedOutputFormat()
    for path, output_format in (_read_structured_outputs(structured_outputs or {}), *fields.items()):
        schema = output_format.get_output_schema(path) if output_format else None
        if schema is None:
            continue
        if result.schema not in (None, schema):
            raise RequestError(f"{path}: {result.param} specifies another format", param=path)
        result = RequestedOutputFormat(schema, path)
    return result


def _read_structured_outputs(fields: Mapping[str, Any]) -> tuple[str, OutputFormat | None]:
    """Return the field path and JSON format of vLLM's `structured_outputs`. Raises for an unsupported option."""
    for name, value in fields.items():
        is_set = value is not None and value is not False
        path = f"structured_outputs.{name}"
        if is_set and name not in _StructuredOutputs.__struct_fields__ and path not in TEXT_FORMAT_KINDS:
            raise RequestError(f"{path}: only json, json_object, regex, choice and grammar are supported", param=path)
    options = convert_value(fields, _StructuredOutputs, "structured_outputs")
    if options.json is None:
        any_object = OutputFormat("json_object") if options.json_object else None
        return "structured_outputs.json_object", any_object
    return "structured_outputs.json", read_schema(options.json, "structured_outputs.json")


def read_schema(value: Schema | str | None, path: str) -> OutputFormat | None:
    """Convert a schema to an `OutputFormat`. As in the engines, it may be an object or a JSON string."""
    if value is None:
        return None
    try:
        schema = decode_json(value.encode(), Schema) if isinstance(value, str) else value
    except RequestError as error:
        raise RequestError(f"{path}: {error}", param=path) from error
    return OutputFormat("json_schema", schema)


def read_reasoning_budget(fields: Mapping[str, Any], notices: list[Notice]) -> int | None:
    """Return the smallest reasoning budget in `fields`, or None.

    Clients send a budget by default, so a value that is not a non-negative integer is reported and not rejected.
    """
    counts = {name: value for name, value in fields.items() if type(value) is int and value >= 0}
    notices += [
        Notice("not_applied", name, f"The budget in {name} is not a count of tokens, so it had no effect.")
        for name in fields
        if name not in counts and fields[name] is not None
    ]
    return min(counts.values(), default=None)


NO_LIMIT = -1
_Fraction = Annotated[float, Meta(ge=0, le=1)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_RepetitionPenalty = Annotated[float, Meta(ge=0.1, le=10)]
_Bias = Annotated[float, Meta(ge=-100, le=100)]
type FieldRejection = tuple[str, object, str]  # (field name, whether to reject it, error message)
_UNSUPPORTED_CONSTRAINT_FIELDS = ("guided_whitespace_pattern", "guided_decoding_backend", "structural_tag")
_SCHEMA_FIELDS = ("json_schema", "guided_json")
_get_format_values = attrgetter(
    *{path.partition(".")[0] for path in (*_UNSUPPORTED_CONSTRAINT_FIELDS, *_SCHEMA_FIELDS, *TEXT_FORMAT_KINDS)}
)
_IGNORED_ENGINE_FIELDS = ("truncate_prompt_tokens", "kv_transfer_params")
_TokenCount = Annotated[int, Meta(ge=0, le=2**20)]
_TokenIds = Annotated[list[Annotated[int, Meta(ge=0, lt=2**31)]], Meta(max_length=MAX_BIASES)]
_Scale = Annotated[float, Meta(ge=0, le=100)]
_ShortText = Annotated[str, Meta(min_length=1, max_length=128)]
_PenaltyWindow = Annotated[int, Meta(ge=-1, le=2**20)]  # llama.cpp allocates it in advance


class SamplingFields(Struct, kw_only=True):
    """The sampling fields of a request, or of `--sampling`."""

    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: _Fraction | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    min_p: _Fraction | None = None
    seed: int | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: _RepetitionPenalty | None = None
    logit_bias: Annotated[dict[int, _Bias], Meta(max_length=MAX_BIASES)] | None = None

    # Extensions, which only some engines have. `engines/sampling_extensions` lists them by engine.
    ignore_eos: bool | None = None
    min_tokens: _TokenCount | None = None
    stop_token_ids: _TokenIds | None = None
    allowed_token_ids: _TokenIds | None = None
    bad_words: Annotated[list[_ShortText], Meta(max_length=128)] | None = None
    samplers: Annotated[list[_ShortText], Meta(max_length=16)] | Annotated[str, Meta(max_length=16)] | None = None
    min_keep: _TokenCount | None = None
    repeat_last_n: _PenaltyWindow | None = None
    typical_p: _Fraction | None = None
    top_n_sigma: Annotated[float, Meta(ge=-1, le=100)] | None = None
    dry_multiplier: _Scale | None = None
    dry_base: _Scale | None = None
    dry_allowed_length: _TokenCount | None = None
    dry_penalty_last_n: _PenaltyWindow | None = None
    dry_sequence_breakers: Annotated[list[_ShortText], Meta(max_length=64)] | None = None  # each scans the vocabulary
    xtc_probability: _Fraction | None = None
    xtc_threshold: _Fraction | None = None
    dynatemp_range: _Scale | None = None
    dynatemp_exponent: _Scale | None = None
    mirostat: Annotated[int, Meta(ge=0, le=2)] | None = None
    mirostat_tau: _Scale | None = None
    mirostat_eta: _Fraction | None = None
    adaptive_target: Annotated[float, Meta(ge=-1, le=1)] | None = None
    adaptive_decay: Annotated[float, Meta(ge=0, le=0.99)] | None = None

    def get_sampling_params(self) -> dict[str, Any]:
        """Return the fields that are set, by name. An empty list counts as unset, since engines reject it."""
        names = SamplingFields.__struct_fields__
        return {name: value for name in names if (value := getattr(self, name)) is not None and value != []}


class CommonFields(SamplingFields, kw_only=True):
    """The fields with the same meaning on every API. Most are inference engine extensions."""

    model: str | None = None
    stream: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    preserve_thinking: bool | None = None
    clear_thinking: bool | None = None  # the negation of `preserve_thinking`
    continue_final_message: bool | None = None
    cache_salt: str | None = None
    priority: int | None = None
    repeat_penalty: _RepetitionPenalty | None = None  # llama-server's name for `repetition_penalty`
    structured_outputs: dict[str, Any] | None = None
    json_schema: Schema | str | None = None
    guided_json: Schema | str | None = None

    # `read_text_format` validates these.
    grammar: Any = None
    regex: Any = None
    ebnf: Any = None
    guided_regex: Any = None
    guided_choice: Any = None
    guided_grammar: Any = None

    # vLLM would apply these. They are reported as not applied.
    truncate_prompt_tokens: Any = None
    kv_transfer_params: Any = None

    # Unsupported: declared only so that they can be rejected.
    guided_whitespace_pattern: Any = None
    guided_decoding_backend: Any = None
    structural_tag: Any = None

    def get_sampling_params(self) -> dict[str, Any]:
        values = super().get_sampling_params()
        if self.repeat_penalty is not None:
            differs = values.setdefault("repetition_penalty", self.repeat_penalty) != self.repeat_penalty
            reject_fields(("repeat_penalty", differs, "repetition_penalty has a different value"))
        return values

    def report_ignored_fields(self) -> list[Notice]:
        return report_not_applied({name: getattr(self, name) or None for name in _IGNORED_ENGINE_FIELDS})

    def get_output_format(self, api_fields: Mapping[str, OutputFormat | None]) -> RequestedOutputFormat:
        """Return the requested output format, from an engine extension field or from the API's own fields."""
        if all(value is None for value in (*_get_format_values(self), *api_fields.values())):
            return RequestedOutputFormat()
        message = f"not supported; send a JSON Schema in {next(iter(api_fields))}"
        reject_fields(*((name, getattr(self, name), message) for name in _UNSUPPORTED_CONSTRAINT_FIELDS))
        schemas = {name: read_schema(getattr(self, name), name) for name in _SCHEMA_FIELDS}
        json_format = read_output_format(self.structured_outputs, {**schemas, **api_fields})
        values = {path: getattr(self, path, None) for path in TEXT_FORMAT_KINDS}
        values |= {f"structured_outputs.{name}": value for name, value in (self.structured_outputs or {}).items()}
        if (text_format := read_text_format(values)) is None:
            return json_format
        conflict_message = f"{json_format.param} specifies another format"
        reject_fields((text_format.param, json_format.schema is not None, conflict_message))
        return RequestedOutputFormat(None, text_format.param, text_format)

    def build_conversation(
        self, messages: tuple[Message, ...], tools: tuple[Tool, ...], thinking: ReasoningSettings
    ) -> Conversation:
        """Build a `Conversation` from the API-specific arguments and the common fields that affect the prompt."""
        should_continue = bool(self.continue_final_message)
        ends_with_assistant = bool(messages) and messages[-1].role == "assistant"
        reject_fields(
            (
                "continue_final_message",
                should_continue and not ends_with_assistant,
                "the final message must be the assistant's",
            ),
        )
        template_kwargs = drop_nulls(self.chat_template_kwargs)
        if isinstance(enable_thinking := template_kwargs.get("enable_thinking"), bool):  # overrides the API's own field
            thinking = replace(thinking, enabled=enable_thinking, is_adaptive=False)
        preserve_values = (  # in order of precedence
            template_kwargs.get("preserve_thinking"),
            self.preserve_thinking,
            None if self.clear_thinking is None else not self.clear_thinking,
        )
        if (preserve := next((value for value in preserve_values if isinstance(value, bool)), None)) is not None:
            thinking = replace(thinking, preserve=preserve)
        return Conversation(messages, tools, thinking, template_kwargs, should_continue)


class IgnoredChatFields(CommonFields, kw_only=True):
    """Chat Completions fields that clients also send to other APIs, where they have no effect."""

    stop: Any = None
    n: Any = None
    response_format: Any = None
    max_completion_tokens: Any = None

    def report_ignored_fields(self) -> list[Notice]:
        fields = {name: getattr(self, name) or None for name in ("stop", "response_format", "max_completion_tokens")}
        return [*super().report_ignored_fields(), *report_not_applied(fields | {"n": None if self.n == 1 else self.n})]


def reject_fields(*rejections: FieldRejection) -> None:
    for name, should_reject, message in rejections:
        if should_reject:
            raise RequestError(f"{name}: {message}", param=name)


def read_token_limit(fields: Mapping[str, int | None]) -> int | None:
    """Return the first token limit that is set, or None. llama-server's clients send -1 for no limit."""
    limits = {name: limit for name, limit in fields.items() if limit is not None and limit != NO_LIMIT}
    reject_fields(*((name, limit < 1, "must be >= 1, or -1 for no limit") for name, limit in limits.items()))
    return next(iter(limits.values()), None)


def report_not_applied(fields: Mapping[str, Any]) -> list[Notice]:
    """Return a `not_applied` notice for each set field. Clients send these by default, so none is rejected."""
    return [Notice("not_applied", name) for name in drop_nulls(fields)]


def validate_tools(tools: Iterable[Tool]) -> tuple[Tool, ...]:
    """Validate tools in any API's format, and convert them to the Chat format that templates expect."""
    try:
        return tuple(convert_to_chat_tools(tools))
    except ValueError as error:
        raise RequestError(str(error), param="tools") from error


def drop_nulls(fields: Mapping[str, Any] | None) -> dict[str, Any]:
    return {name: value for name, value in (fields or {}).items() if value is not None}


def build_past_call(id: str | None, name: str, arguments: object) -> HistoryToolCall:
    """Build a tool call for the history. `arguments` may be a JSON string, a decoded value, or None."""
    text = arguments if isinstance(arguments, str) else json.dumps(arguments or {}, ensure_ascii=False)
    return HistoryToolCall(id or "", name, text)
