"""The parser for arguments in which objects and lists are nested tags.

A leaf is raw text, and streams until the first markup token. Unless that is its end tag followed by another tag, the
rest of the turn is buffered, and `value_boundaries` finds where the leaf ends. A list is a run of item tags, or, if the
schema declares an array, a repeated tag. In a nested object that the schema does not describe, any tag may turn out to
be repeated, so that object is buffered until it ends.
"""

from dataclasses import dataclass
from enum import Enum, auto

from tailrace.parsing.body_parser import BodyParser, is_at_body_end
from tailrace.parsing.call_builder import CallBuilder
from tailrace.parsing.call_end_validator import AMBIGUOUS_VALUE_ERROR, CallEndValidator
from tailrace.parsing.compiled_frames import CompiledFrame, CompiledNestedFrame, MarkupKind
from tailrace.parsing.literal_parser import MAX_DEPTH
from tailrace.parsing.scanner import ParseCoroutine, Scanner, Sink, discard_text
from tailrace.parsing.schema import Schema
from tailrace.parsing.string_parser import escape_json
from tailrace.parsing.type_coercion import ValueCoercer
from tailrace.parsing.value_boundaries import OpenLeaf, resolve_leaf_end


class _ContainerType(Enum):
    OBJECT = auto()
    LIST = auto()
    REPEATED_TAG = auto()  # a list with no enclosing tag


@dataclass(slots=True)
class _TagContainer:
    key: str
    schema: Schema | None
    container_type: _ContainerType = _ContainerType.OBJECT
    is_empty: bool = True
    buffered_fields: dict[str, list[list[str]]] | None = None  # the JSON fragments of each value of each key
    write_to_parent: Sink = discard_text


class NestedTagParser(BodyParser):
    def __init__(self, scanner: Scanner, call: CallBuilder, frame: CompiledFrame, validator: CallEndValidator) -> None:
        super().__init__(scanner, call, frame, validator)
        assert isinstance(frame, CompiledNestedFrame)
        self._frame = frame
        self._stack: list[_TagContainer] = []
        self._open_leaf: list[_TagContainer] = []  # empty between leaves
        self._write: Sink = call.write_json

    def parse_arguments(self) -> ParseCoroutine[bool]:
        is_closed = yield from self._parse_elements()
        for container in self._stack:
            if container.buffered_fields:
                self.call.report_dropped(_join_fields(container.buffered_fields), length=0)
        return is_closed

    def _parse_elements(self) -> ParseCoroutine[bool]:
        scanner, call, stack = self.scanner, self.call, self._stack
        _, char = yield from scanner.consume_whitespace()
        if char == "{":
            return (yield from self.parse_fallback_body(char))
        stack.append(_TagContainer("", call.schema))
        while True:
            yield from scanner.consume_whitespace()
            kind, key, length = yield from self._peek_markup(0)
            if stack[-1].container_type is _ContainerType.REPEATED_TAG and (kind, key) != (
                MarkupKind.KEY,
                stack[-1].key,
            ):
                stack.pop()
                self._write("]")
            elif kind is MarkupKind.KEY:
                self._consume_key(length)
                if not (yield from self._parse_element(key)):
                    return False
            elif len(stack) == 1:
                precedes_call = kind is MarkupKind.WRAPPER_START and call.check_required_parameters()
                is_inside_key = scanner.ends_inside(self._frame.stop_pattern) and not scanner.ends_inside(
                    self._frame.end_tags
                )
                return precedes_call or (
                    not is_inside_key and (yield from is_at_body_end(scanner, call, self._frame.end_tags))
                )
            elif (kind, key) == (MarkupKind.VALUE_END, stack[-1].key):
                self._consume_end_tag(key, length)
                self._close_container(stack.pop())
            else:
                return False

    def _peek_markup(self, lookahead: int) -> ParseCoroutine[tuple[MarkupKind | None, str, int]]:
        """Return the kind, key and length of the markup at `lookahead`."""
        stop_pattern = self._frame.stop_pattern
        match = yield from self.scanner.peek_match(stop_pattern, lookahead)
        if not match:
            return None, "", 0
        kind, key = stop_pattern.get_label(match), stop_pattern.get_slot(match, "key")
        return kind, self._resolve_closed_key(key) if kind is MarkupKind.VALUE_END else key, len(match[0])

    def _resolve_closed_key(self, key: str) -> str:
        """Return the open key that an end tag closes. It may spell a declared `timeout_ms` as `timeoutMs`."""
        elements = [*self._open_leaf, self._stack[-1]]
        if any(element.key == key for element in elements):
            return key
        return next((each.key for each in elements if each.schema and _fold_key(each.key) == _fold_key(key)), key)

    def _consume_end_tag(self, key: str, length: int) -> None:
        end_tag = self.scanner.consume_chars(length)
        if end_tag != self._frame.tags.closer.replace("{key}", key):
            message = f"The value of {key} did not have exactly one end tag."
            self.call.add_notice("drift", end_tag or key, message, len(end_tag))

    def _consume_key(self, length: int) -> None:
        before, _, after = self._frame.tags.opener.partition("{key}")
        self.call.label_range(self.scanner.position + len(before), self.scanner.position + length - len(after))
        self.scanner.consume_chars(length)

    def _parse_element(self, key: str) -> ParseCoroutine[bool]:
        """Parse a complete leaf, or the start of a container."""
        stack = self._stack
        schema = self._write_key(key)
        whitespace, char = yield from self.scanner.consume_whitespace()
        kind, child, _ = yield from self._peek_markup(0)
        json_types = schema.json_types - {"null"} if schema else set()
        if schema and json_types == {"array"} and _is_single_item(schema, char, kind, child == self._frame.tags.item):
            stack.append(_TagContainer(key, schema, _ContainerType.REPEATED_TAG))
            self._write("[")
            schema = self._write_key(key)
            json_types = schema.json_types - {"null"} if schema else set()
        if kind is not MarkupKind.KEY or json_types == {"string"}:
            self._open_leaf = [_TagContainer(key, schema)]
            is_closed = yield from self._parse_leaf(key, schema, whitespace)
            self._open_leaf = []
            return is_closed
        if len(stack) >= MAX_DEPTH:
            return False
        containers = json_types & {"array", "object"}
        is_list = "array" in containers if len(containers) == 1 else child == self._frame.tags.item
        stack.append(_TagContainer(key, schema, _ContainerType.LIST if is_list else _ContainerType.OBJECT))
        self._write("[" if is_list else "{")
        if not is_list and not (schema and (schema.properties or schema.get_property_schema(child))):
            stack[-1].buffered_fields, stack[-1].write_to_parent = {}, self._write
        return True

    def _close_container(self, container: _TagContainer) -> None:
        if container.buffered_fields is not None:
            self._write = container.write_to_parent
            self._write(_join_fields(container.buffered_fields))
        self._write("}" if container.container_type is _ContainerType.OBJECT else "]")

    def _write_key(self, key: str) -> Schema | None:
        """Start a field or an item of the open container, and return its schema."""
        call, parent = self.call, self._stack[-1]
        is_field = parent.container_type is _ContainerType.OBJECT
        prefix = ("" if parent.is_empty else ", ") + (f'"{escape_json(key)}": ' if is_field else "")
        parent.is_empty = False
        if len(self._stack) == 1:
            call.add_key(key)
            call.write_key(prefix)
        elif parent.buffered_fields is not None:
            fragments: list[str] = []
            parent.buffered_fields.setdefault(key, []).append(fragments)
            self._write = fragments.append
        elif prefix:
            self._write(prefix)
        return parent.schema and (parent.schema.get_property_schema(key) if is_field else parent.schema.item_schema)

    def _parse_leaf(self, key: str, schema: Schema | None, whitespace: str) -> ParseCoroutine[bool]:
        scanner, call, start = self.scanner, self.call, self.scanner.position - len(whitespace)
        json_types = schema.json_types if schema else {"string"}
        kind, closed_key, length = yield from self._peek_markup(0)
        if (
            "string" not in json_types
            and json_types & {"array", "object"}
            and (kind, closed_key) == (MarkupKind.VALUE_END, key)
        ):
            self._consume_end_tag(key, length)
            self._write("[]" if "array" in json_types else "{}")
            return True
        value = ValueCoercer(self._write, schema)
        if whitespace:
            value.write_text(whitespace)
        match = yield from scanner.scan_until(self._frame.stop_pattern, value.write_text)
        lengths = (
            (yield from self._resolve_leaf_end(key, is_empty=kind is not None and not whitespace)) if match else None
        )
        if lengths and lengths[0]:
            value.write_text(scanner.consume_chars(lengths[0]))
        call.label_range(start, scanner.position)
        if lengths is None:
            call.report_dropped(value.buffered_text)
            return match is not None and (yield from self.validator.discard_remaining_input(AMBIGUOUS_VALUE_ERROR))
        call.report_type_mismatch(value.buffered_text, is_valid=value.finish_value())
        self._consume_end_tag(key, lengths[1])
        return True

    def _resolve_leaf_end(self, key: str, *, is_empty: bool) -> ParseCoroutine[tuple[int, int] | None]:
        """At markup in a leaf, return the lengths of its remaining text and of its end tag, or None if ambiguous."""
        if end_tag_length := (yield from self._peek_end_tag_length(key)):
            return 0, end_tag_length
        markup_index, offset, is_turn_complete = yield from self.validator.resolve_call_end()
        ending = self.validator.ending
        if ending is None:
            return None
        leaf = OpenLeaf(key, is_empty, may_lack_end_tag=is_turn_complete and len(self._stack) == 1)
        return resolve_leaf_end(markup_index, offset, ending, self.call, leaf)

    def _peek_end_tag_length(self, key: str) -> ParseCoroutine[int]:
        """Return the length of the end tag for `key` if it is next and no text follows it, else 0."""
        kind, closed_key, length = yield from self._peek_markup(0)
        if (kind, closed_key) != (MarkupKind.VALUE_END, key):
            return 0
        lookahead, char = yield from self.scanner.peek_after_whitespace(length)
        kind, closed_key, next_length = yield from self._peek_markup(lookahead)
        if (kind, closed_key) == (MarkupKind.VALUE_END, key) and key != self._stack[-1].key:  # duplicated end tag
            return lookahead + next_length
        if kind is not None or not char or self.scanner.ends_inside(self._frame.stop_pattern, lookahead):
            return length
        return 0


def _fold_key(key: str) -> str:
    return key.lower().replace("_", "").replace("-", "")


def _join_fields(fields: dict[str, list[list[str]]]) -> str:
    """Return the JSON of an object's fields, without braces. A key with different values gets an array of them."""
    members = []
    for key, fragment_lists in fields.items():
        values = ["".join(fragments) for fragments in fragment_lists]
        members.append(f'"{escape_json(key)}": ' + (values[0] if len(set(values)) == 1 else f"[{', '.join(values)}]"))
    return ", ".join(members)


def _is_single_item(schema: Schema, char: str, kind: MarkupKind | None, is_item_tag: bool) -> bool:
    """Return whether an array's tag contains a single item instead of the entire list."""
    if kind is MarkupKind.KEY:
        return not is_item_tag and schema.item_schema is not None and schema.item_schema.json_types == {"object"}
    return kind is None and char not in ("[", "(", "") and "null" not in schema.json_types
