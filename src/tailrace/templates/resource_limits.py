"""CPU time and memory limits for one template rendering, and size estimates for operations before they run."""

import re
from collections.abc import Collection, ItemsView, KeysView, Mapping, Sequence, ValuesView
from string import Formatter
from typing import Any

from tailrace.errors import TemplateLimitError
from tailrace.templates.executor import CpuTimer, yield_to_scheduler

BASE_TIMEOUT_SECONDS = 5.0  # thread CPU time, so system load cannot cause a timeout
_MAX_TIMEOUT_SECONDS = 30.0
_SECONDS_PER_MESSAGE_PAIR = 1e-5  # some legitimate templates are quadratic in the message count
_BASE_SIZE = 1_000_000
_SIZE_PER_INPUT = 8
_TOTAL_ALLOCATION_FACTOR = 500  # templates that append to one string copy the whole prompt per message
_STEPS_PER_DEADLINE_CHECK = 16
_STEPS_PER_YIELD = 64
_ITEM_OVERHEAD = 8  # per-item overhead of a list
_CHEAP_WITHOUT_ARGUMENTS = frozenset(
    {"length", "trim", "strip", "tojson", "string", "items", "list", "default"}
)  # common
_CONTAINER_TYPES = (list, tuple, dict, set, ItemsView, KeysView, ValuesView)


class RenderBudget:
    """Limits a rendering's CPU time, the size of each value and their total. Sizes approximate character counts."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        self._sizes: dict[int, tuple[object, int]] = {}  # references each value so that its id is not reused
        self._mutable_list_ids: set[int] = set()  # ids of lists that the template created and no value contains
        self._unmeasured_input: Mapping[str, Any] | None = variables
        self.max_value_size = _BASE_SIZE  # until `_add_input_allowance` raises it
        self._remaining_size = _TOTAL_ALLOCATION_FACTOR * self.max_value_size
        self._step_count = 0
        self._timeout_seconds = min(
            BASE_TIMEOUT_SECONDS + _SECONDS_PER_MESSAGE_PAIR * len(variables["messages"]) ** 2, _MAX_TIMEOUT_SECONDS
        )
        self._timer = CpuTimer(self._timeout_seconds)

    def charge_step(self) -> None:
        self._step_count += 1
        if self._step_count % _STEPS_PER_DEADLINE_CHECK:
            return
        if not self._step_count % _STEPS_PER_YIELD:
            yield_to_scheduler()
        if self._timer.has_expired():
            raise TemplateLimitError(f"the chat template ran for more than {self._timeout_seconds:.0f} seconds")

    def _add_input_allowance(self) -> None:
        """Raise the limits in proportion to the input's size. Few renderings need that, and measuring it is slow."""
        if self._unmeasured_input is not None:
            allowance = _SIZE_PER_INPUT * self.measure_size(self._unmeasured_input)
            self._unmeasured_input = None
            self.max_value_size += allowance
            self._remaining_size += _TOTAL_ALLOCATION_FACTOR * allowance

    def check_size(self, size: int) -> None:
        if size <= self.max_value_size:
            return
        self._add_input_allowance()
        if size > self.max_value_size:
            raise TemplateLimitError(
                f"the chat template created a value of more than {self.max_value_size:,} characters"
            )

    def charge_value[T](self, value: T) -> T:
        """Charge the size of `value`, which the template has just created, to the budget and return `value`."""
        self.charge_step()
        if isinstance(value, str):
            cost = size = len(value)
        else:
            size = self.measure_size(value)
            cost = _ITEM_OVERHEAD * len(value) if isinstance(value, list | tuple | dict) else size
        if size > self.max_value_size:
            self.check_size(size)
        self._remaining_size -= cost
        if self._remaining_size < 0:
            self._add_input_allowance()
            if self._remaining_size < 0:
                raise TemplateLimitError("the chat template used too much memory")
        return value

    def measure_size(self, value: object) -> int:
        """Return the serialized size of `value`. A list that contains another list twice counts it twice."""
        if isinstance(value, str | bytes):
            return len(value)
        if isinstance(value, int):
            return _ITEM_OVERHEAD * value.bit_length()  # big-integer arithmetic is superlinear
        if not isinstance(value, _CONTAINER_TYPES):
            return _ITEM_OVERHEAD
        if id(value) not in self._sizes:
            items = [*value, *value.values()] if isinstance(value, dict) else value
            if self._mutable_list_ids:  # appending to a nested list would invalidate the cached size
                self._mutable_list_ids.difference_update(map(id, items))
            self._sizes[id(value)] = value, _ITEM_OVERHEAD * len(items) + sum(map(self.measure_size, items))
        return self._sizes[id(value)][1]

    def register_mutable_list[T](self, items: list[T]) -> list[T]:
        """Charge for a list literal that the template has just created, and mark it as mutable."""
        self.charge_value(items)
        self._mutable_list_ids.add(id(items))
        return items

    def is_mutable_list(self, items: object) -> bool:
        return id(items) in self._mutable_list_ids

    def charge_append(self, items: list[Any], item: object) -> None:
        """Charge for `item` before it is appended to `items`."""
        size = self.measure_size(items) + self.measure_size(self.charge_value([item]))
        self.check_size(size)
        self._sizes[id(items)] = items, size

    def check_result_size(self, operation: str, operand: Any, arguments: Sequence[Any]) -> None:
        """Raise `TemplateLimitError` if the result of an operator, filter or method would exceed the size limit."""
        if not arguments and operation in _CHEAP_WITHOUT_ARGUMENTS:
            return
        match operation, arguments:
            case "*", [int(times)]:
                self.check_size(0 if isinstance(operand, int | float) else self.measure_size(operand) * times)
            case "*", [repeated] if isinstance(operand, int):
                self.check_size(0 if isinstance(repeated, float) else self.measure_size(repeated) * operand)
            case "**", [int(power)] if isinstance(operand, int):
                self.check_size(self.measure_size(operand) * power)
            case "center" | "ljust" | "rjust" | "zfill" | "to_bytes" | "round" | "tojson", _:
                self.check_size(_get_max_integer(arguments))
            case "batch" | "slice", _:
                self.check_size(_get_max_integer(arguments) * _ITEM_OVERHEAD)
            case "indent" | "expandtabs", _:
                occurrence_count = len(str(operand).splitlines()) + str(operand).count("\t") + 1
                self.check_size(occurrence_count * max([_get_max_integer(arguments), *map(_get_length, arguments)]))
            case "replace", _:
                occurrence_count = (
                    str(operand).count(arguments[0]) if isinstance(arguments[0], str) else self.measure_size(operand)
                )
                self.check_size(occurrence_count * max(map(self.measure_size, arguments[1:]), default=0))
            case "join", [first, *_]:
                self.check_size(_get_length(operand) * _get_length(first))
            case "translate" | "wordwrap" | "fromkeys" | "sum", _:
                self.check_size(_get_length(operand) * self.measure_size(arguments))
            case "strip" | "lstrip" | "rstrip" | "trim", [characters]:
                self.check_size(
                    _get_length(operand) * (_get_length(characters) // 100)
                )  # one linear search per character
            case "encode" | "decode" | "striptags" | "urlize", _:
                self.check_size(self.measure_size(operand) ** 2)  # each can take quadratic time
            case "format" | "format_map", _ if any("{" in (field[2] or "") for field in Formatter().parse(operand)):
                raise TemplateLimitError(
                    "the chat template computes the width of a format field, which cannot be bounded"
                )
            case "%" | "format" | "format_map", _ if not isinstance(operand, int | float):
                self.check_size(self._estimate_formatted_size(str(operand), arguments))

    def _estimate_formatted_size(self, pattern: str, arguments: Sequence[Any]) -> int:
        """Return an upper bound: each field has the largest argument, padded to the largest possible width."""
        numbers = re.findall(r"\d+", pattern + str(arguments) if "*" in pattern else pattern)
        width = max((int(digits[-20:]) for digits in numbers), default=0)
        return (pattern.count("%") + pattern.count("{")) * (max(map(self.measure_size, arguments), default=0) + width)


def _get_max_integer(arguments: Sequence[object]) -> int:
    return max((abs(argument) for argument in arguments if isinstance(argument, int)), default=0)


def _get_length(value: object) -> int:
    return len(value) if isinstance(value, Collection) else 0
