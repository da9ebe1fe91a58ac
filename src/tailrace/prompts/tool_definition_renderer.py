"""Presents complete tool definitions to the model, whichever schema keywords its template supports.

Many templates render a schema in their own notation, and omit what they do not support: a `$ref`, a union, the
properties of array items. Each tool is rendered alone to detect omissions, and is passed in the first of these forms
that omits nothing:

1. Unchanged, so that the prompt is the template's native output.
2. With a simplified schema, and a note for each part that is still omitted, in the nearest rendered description.
3. With no parameters, and all of them in the tool's description, if the template rejects even a simplified schema.

If the template does not list tools at all, they are described in the system message.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tailrace.lru_cache import ThreadSafeLruCache
from tailrace.parsing.dialect import Dialect
from tailrace.parsing.reply import Call
from tailrace.prompts.conversation import Message
from tailrace.prompts.history_adapter import serialize_history_calls
from tailrace.prompts.history_notices import HistoryChanges
from tailrace.prompts.history_repair import add_to_system
from tailrace.prompts.schema_coverage import SchemaCoverage, SchemaCoverageAnalyzer
from tailrace.prompts.schema_simplifier import Schema, add_note, format_schema, simplify_schema
from tailrace.templates.executor import yield_to_scheduler
from tailrace.templates.message_format import Tools
from tailrace.templates.probes import TemplateProber
from tailrace.templates.template import ChatTemplate

type Tool = Mapping[str, Any]

_SIMPLE_NAME_PATTERN = re.compile("[a-zA-Z0-9_-]+")  # a template may escape or split any other name
_CACHE_CHARS = 4_000_000


class ToolRenderer:
    """Chooses how tools are passed to a template. Thread-safe."""

    def __init__(self, template: ChatTemplate, dialect: Dialect) -> None:
        self._capabilities = template.capabilities
        self._dialect = dialect
        self._coverage_analyzer = SchemaCoverageAnalyzer(
            TemplateProber(template, template.capabilities.message_format, ())
        )
        self._rewrite_cache = ThreadSafeLruCache[bytes, str](_CACHE_CHARS)  # each rewritten tool as JSON, or ""

    def iter_presentations(
        self, messages: Sequence[Message], tools: Tools
    ) -> Iterator[tuple[Sequence[Message], Tools, HistoryChanges]]:
        """Yield (messages, tools for the template, changes) for each way to present `tools`, best first."""
        if not tools:
            yield messages, (), set()
            return
        if self._capabilities.tools:
            needs_system = not self._capabilities.tools_without_system and messages[0].role != "system"
            history = add_to_system(messages, "You can call tools.") if needs_system else messages
            try:
                renderable_tools = [self._get_renderable_tool(tool) for tool in tools]
            except RecursionError:
                pass  # a `$ref` chain too long to inline
            else:
                applied = {"system_added": needs_system, "schema_rewritten": renderable_tools != list(tools)}
                yield history, renderable_tools, {name for name in applied if applied[name]}
        yield add_to_system(messages, describe_tools(tools, self._dialect)), (), {"tools_described"}

    def _get_renderable_tool(self, tool: Tool) -> Tool:
        yield_to_scheduler()
        serialized = json.dumps(tool)
        key = hashlib.sha256(serialized.encode()).digest()
        if (text := self._rewrite_cache.get(key)) is None:
            rewritten = self._rewrite_tool(json.loads(serialized))  # a copy, since coverage is keyed by `id()`
            text = json.dumps(rewritten) if rewritten else ""
            self._rewrite_cache.put(key, text, len(text))
        return json.loads(text) if text else tool

    def _rewrite_tool(self, tool: Tool) -> Tool | None:
        original_coverage = self._coverage_analyzer.analyze_tool(tool)
        if original_coverage and not original_coverage.incomplete:
            return None
        for require_types in False, True:
            function = _simplify_function(tool["function"], require_types)
            rewritten = {**tool, "function": function}
            if (coverage := self._coverage_analyzer.analyze_tool(rewritten)) is None:
                continue
            if id(function) not in coverage.annotatable:  # no description is rendered, so notes are impossible
                return None if original_coverage else rewritten
            _add_notes(function, coverage)
            return rewritten
        add_note(function, f"Parameters: {format_schema(function['parameters'])}")
        return {**tool, "function": {**function, "parameters": {"type": "object", "properties": {}, "required": []}}}


def _simplify_function(function: Mapping[str, Any], require_types: bool) -> dict[str, Any]:
    parameters = simplify_schema({"type": "object", **(function.get("parameters") or {})}, require_types=require_types)
    simplified = {**function, "description": function.get("description") or ""}
    if (note := parameters.pop("description")) not in simplified["description"]:  # few templates render it there
        add_note(simplified, note)
    parameters.setdefault("properties", {})
    parameters.setdefault("required", [])
    return {**simplified, "parameters": parameters}


def _add_notes(function: dict[str, Any], coverage: SchemaCoverage) -> None:
    parameters = function["parameters"]
    omitted = {}
    for name, parameter in parameters["properties"].items():
        if (targets := _find_note_targets(parameter, coverage)) is None:
            omitted[name] = parameter
        for schema in targets or ():
            add_note(schema, f"{'One of' if schema.get('enum') else 'Form'}: {format_schema(schema)}")
    if omitted:
        add_note(function, f"Parameters: {format_schema({'properties': omitted, 'required': parameters['required']})}")


def _find_note_targets(schema: Schema, coverage: SchemaCoverage) -> list[Schema] | None:
    """Return the nearest subschema with a rendered description for each omission, or None if one has none."""
    children = [*schema.get("properties", {}).values(), *([schema["items"]] if "items" in schema else ())]
    child_targets = [_find_note_targets(child, coverage) for child in children]
    if None not in child_targets and id(schema) not in coverage.incomplete:
        return [target for targets in child_targets for target in targets or ()]
    return [schema] if id(schema) in coverage.annotatable else None


def contains_tool_names(text: str, tools: Tools) -> bool:
    return all(name in text for tool in tools if _SIMPLE_NAME_PATTERN.fullmatch(name := tool["function"]["name"]))


def describe_tools(tools: Tools, dialect: Dialect) -> str:
    """Return a description of `tools` and the call format, for the system message."""
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = serialize_history_calls(dialect, [Call("TOOL_NAME", '{"PARAMETER_NAME": "VALUE"}')])
    return (
        f"You can call these tools, each given with a JSON Schema of its parameters:\n\n{listing}\n\n"
        f"To call a tool, write exactly this form, then stop and wait for the result:\n\n{example}"
    )
