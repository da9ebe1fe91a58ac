"""Selects how an engine enforces a request's output constraints: a grammar, a JSON schema field or a prefill."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from tailrace.backends.raw.output_validator import OutputContract
from tailrace.backends.request import Request
from tailrace.errors import GrammarTooComplexError, RequestError, UnsatisfiableSchemaError
from tailrace.models.model import Model
from tailrace.parsing.events import Notice
from tailrace.parsing.markers import get_canonical_marker
from tailrace.prompts.prompt import Prompt
from tailrace.prompts.token_escape import wrap_untrusted
from tailrace.structured_output.compiler import CompiledGrammar, compile_grammar
from tailrace.structured_output.spec import OutputSpec, get_answer_prefill, get_call_prefill, get_reasoning_end_text

_NO_PARAMETERS: Mapping[str, Any] = {"type": "object", "properties": {}}
_ANY_PARAMETERS: Mapping[str, Any] = {"type": "object"}


@dataclass(frozen=True, slots=True)
class Constraint:
    grammar: str = ""
    json_schema: Mapping[str, Any] | None = None
    prefill: str = ""
    marked_prefill: str = ""  # `prefill` with request text wrapped as untrusted, if it has any
    notices: tuple[Notice, ...] = ()
    contract: OutputContract | None = None  # validates the finished output
    tool_names: tuple[str, ...] = ()  # tool names, if the engine's JSON schema field selects the name after the prefill


def build_constraint(model: Model, request: Request, prompt: Prompt, *, has_reasoned: bool = False) -> Constraint:
    """Return the constraint for `request`.

    An unenforceable forced call or JSON format raises `RequestError`. An unenforceable `strict` only adds a notice,
    since clients send it by default.
    """
    spec = _build_output_spec(model, request, prompt)
    if spec is None:
        return Constraint()
    if has_reasoned:
        spec = replace(spec, reasoning="none")
    capabilities = model.capabilities
    end_tag = get_reasoning_end_text(model.dialect, prompt.text) if prompt.in_reasoning else ""
    if spec.has_answer_format:
        _validate_response_format(model, request, spec)
        if capabilities.notation is None:
            prefill = end_tag + get_answer_prefill(model.dialect)
            return Constraint(
                json_schema=spec.answer_schema, prefill=prefill, contract=OutputContract(spec.answer_schema)
            )
    try:
        grammar = _compile_engine_grammar(model, spec) if capabilities.notation else None
    except UnsatisfiableSchemaError as error:
        raise RequestError(f"tools: {error}", param="tools") from error
    except GrammarTooComplexError as error:
        if spec.must_call or spec.has_answer_format:
            raise RequestError(f"tools: the schemas cannot be enforced: {error}", param="tools") from error
        return Constraint(
            notices=(_build_unenforced_notice(str(error), "the schemas could not be compiled to a grammar"),)
        )
    if grammar:
        unenforced = (
            Notice("not_enforced", f"the schema keyword {keyword}") for keyword in grammar.unenforced_keywords
        )
        strict_schemas = {name: schema for name, schema in spec.tools.items() if schema is not _ANY_PARAMETERS}
        contract = OutputContract(spec.answer_schema, strict_schemas, spec.must_call)
        return Constraint(grammar.text, notices=tuple(unenforced), contract=contract)
    reason = f"{capabilities.name} takes no grammar"
    notices = (_build_unenforced_notice(reason, reason),)
    if not spec.must_call:
        return Constraint(notices=notices)
    only_name = next(iter(spec.tools)) if len(spec.tools) == 1 else None
    plain_prefill, marked_prefill = (
        end_tag + get_call_prefill(model.dialect, tool_name)
        for tool_name in (only_name, only_name and wrap_untrusted(only_name))
    )
    tool_names = tuple(spec.tools) if only_name is None and capabilities.takes_schema else ()
    return Constraint(prefill=plain_prefill, marked_prefill=marked_prefill, notices=notices, tool_names=tool_names)


def _build_unenforced_notice(detail: str, reason: str) -> Notice:
    message = f"Tool arguments were not constrained to their schemas, because {reason}."
    return Notice("not_enforced", f"the arguments: {detail}", message)


def _build_output_spec(model: Model, request: Request, prompt: Prompt) -> OutputSpec | None:
    functions = {tool["function"]["name"]: tool["function"] for tool in request.conversation.tools}
    for name in request.tool_choice.allowed or ():
        if name not in functions:
            raise RequestError(f"tool_choice names {name!r}, which is not among the tools", param="tool_choice")
    names = list(functions) if request.tool_choice.allowed is None else request.tool_choice.allowed
    must_call = request.tool_choice.mode == "required"
    if must_call and not names:
        raise RequestError("tool_choice requires a call, but there is no tool to call", param="tool_choice")
    has_format = request.has_answer_format and not must_call
    content_schema, text_format = (request.answer_schema, request.answer_text) if has_format else (None, None)
    if has_format and request.conversation.continue_final_message:
        param, description = _describe_answer_format(request)
        raise RequestError(f"{param}: a {description} cannot continue a final assistant message", param=param)
    strict_names = [name for name in names if must_call or model.defaults.strict_tools or name in request.strict_tools]
    if not strict_names and not has_format and len(names) == len(functions):
        return None
    tools = {
        name: (functions[name].get("parameters") or _NO_PARAMETERS) if name in strict_names else _ANY_PARAMETERS
        for name in names
    }
    return OutputSpec(
        tools,
        must_call,
        not request.parallel_tool_calls,
        content_schema,
        get_reasoning_state(model, prompt),
        (text_format.kind, text_format.sources) if text_format else None,
    )


def get_reasoning_state(model: Model, prompt: Prompt) -> Literal["open", "allowed", "none"]:
    """Return the reasoning state after `prompt`. A dialect may have reasoning tags that this model never uses."""
    if prompt.in_reasoning:
        return "open"
    end_tags = tuple(get_canonical_marker(span.closer).strip() for span in model.dialect.reasoning)
    is_known = any(end_tag.partition("><")[0] in model.renderer.template_source for end_tag in end_tags)
    return "allowed" if is_known and not prompt.text.rstrip().endswith(end_tags) else "none"


def _validate_response_format(model: Model, request: Request, spec: OutputSpec) -> None:
    """Raise `RequestError` if the answer format is unenforceable. The limits also protect schema-only engines."""
    capabilities, (param, description) = model.capabilities, _describe_answer_format(request)
    takes_format = capabilities.takes_schema and spec.answer_text is None
    if capabilities.notation is None and (spec.tools or not takes_format):
        qualifier = " together with tools" if takes_format else ""
        raise RequestError(f"{param}: {capabilities.name} cannot enforce a {description}{qualifier}", param=param)
    try:
        _compile_engine_grammar(model, replace(spec, tools={}))
    except UnsatisfiableSchemaError as error:
        raise RequestError(f"{param}: {error}", param=param) from error
    except GrammarTooComplexError as error:
        subject = description if spec.answer_text else "schema"
        raise RequestError(f"{param}: the {subject} cannot be enforced: {error}", param=param) from error


def _describe_answer_format(request: Request) -> tuple[str, str]:
    """Return the request field that set the answer's format, and the format's name for an error message."""
    text_format = request.answer_text
    return (text_format.param, text_format.kind) if text_format else (request.answer_param, "JSON format")


def _compile_engine_grammar(model: Model, spec: OutputSpec) -> CompiledGrammar:
    notation = model.capabilities.notation or "gbnf"
    return compile_grammar(model.dialect, spec, notation, model.renderer.marker_ids if notation == "lark" else {})
