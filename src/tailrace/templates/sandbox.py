"""The Jinja environment that transformers uses for chat templates, with CPU time and memory limits.

A chat template is untrusted code. Jinja's sandbox blocks access to Python internals, but does not limit run time or
memory. So each rendering gets a `RenderBudget`, which is charged in two ways:

1. The sandbox's hooks intercept operators, calls and filters, and can reject an expensive one before it runs.
2. There is no hook for a loop iteration, a literal, a slice, `~` or a comparison. `MeteringTransformer` rewrites the
   AST so that each of those passes through a filter that charges for it.

In `{% for m in messages %}{{ m.role ~ ": " }}{% endfor %}`, each iteration costs a step, and the result of `~` costs
its size. In the next template, the hook for `*` computes the size first, so the string is never allocated:

>>> run_template(compile_template("{{ 'ab' * 10**9 }}"), {"messages": []})
Traceback (most recent call last):
tailrace.errors.TemplateLimitError: ...

A compiled template is shared between threads, so the budget of the current rendering is in a context variable.
The same hooks propagate the taint masks of `taint.py`, and report to the loop recorder of `checkpoints.py`.
"""

import functools
import inspect
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from datetime import date, datetime
from types import BuiltinMethodType
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from tailrace.errors import TemplateError
from tailrace.templates import checkpoints, loop_analysis
from tailrace.templates.checkpoints import current_recorder
from tailrace.templates.metering import (
    CHARGE_FILTER,
    CONCAT_FILTER,
    LIST_FILTER,
    LITERAL_FILTER,
    STEP_FILTER,
    MeteringTransformer,
)
from tailrace.templates.resource_limits import RenderBudget
from tailrace.templates.taint import TemplateLiteral, add_tracked, join_tracked, mark_literal, run_tracked_operation

_current_budget: ContextVar[RenderBudget] = ContextVar("budget")
_DICT_ATTRIBUTES = frozenset(dir(dict))
_COMMON_LOOP_ATTRIBUTES = frozenset({"index", "index0", "first", "last"})
_JINJA_INTERNAL_KWARGS = ("_loop_vars", "_block_vars")  # Jinja adds these to every call


def compile_template(source: str) -> jinja2.Template:
    try:
        tree = _SANDBOX.parse(source)
        loop_analysis.insert_early_exits(tree)
        loop_analysis.insert_checkpoint_hooks(tree)
        MeteringTransformer().visit(tree)
        tree.set_environment(_SANDBOX)
        return _SANDBOX.from_string(tree)
    except jinja2.TemplateSyntaxError as error:
        raise TemplateError(f"the chat template does not compile: line {error.lineno}: {error.message}") from error
    except (
        RecursionError,
        SyntaxError,
        MemoryError,
        ValueError,
    ) as error:  # Python's limits on nesting depth and integer size
        raise TemplateError(f"the chat template does not compile: {error}") from error


def run_template(template: jinja2.Template, variables: Mapping[str, Any]) -> str:
    try:
        token = _current_budget.set(RenderBudget(variables))
        try:
            output: list[str] = []
            if recorder := current_recorder.get():
                recorder.begin_rendering(variables, _SANDBOX.globals, output)
            return _join_with_limit(template.generate(variables), output)
        finally:
            _current_budget.reset(token)
    except TemplateError:
        raise
    except RecursionError:
        raise TemplateError("the chat template recursed too deeply") from None
    except Exception as error:  # a template is untrusted code and can raise anything
        raise TemplateError(f"the chat template failed: {type(error).__name__}: {error}") from error


class _GenerationExtension(Extension):
    """Ignores `{% generation %}`, which marks assistant text for training masks."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _SandboxNamespace(Namespace):
    """A mutable namespace. Its size cannot be tracked, so its repr omits its contents."""

    __getattribute__ = object.__getattribute__  # the values are instance attributes, which is faster than Jinja's way

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"namespace attribute {name!r} starts with an underscore")
        self.__dict__[name] = value

    def __repr__(self) -> str:
        return "<Namespace>"


class _MeteredSandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%", "//"})

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[_GenerationExtension, loopcontrols],
            finalize=_charge_output,
            optimized=False,  # constant folding would run template code without a budget
        )
        self.filters["tojson"] = _serialize_json
        self.filters = {name: _meter_filter(name, function) for name, function in self.filters.items()}
        self.filters.update(
            {
                CHARGE_FILTER: _charge_value,
                STEP_FILTER: _charge_step,
                LIST_FILTER: _register_mutable_list,
                LITERAL_FILTER: _mark_template_literal,
                CONCAT_FILTER: _concat_values,
                loop_analysis.VARIABLES_FILTER: checkpoints.capture_variables,
                loop_analysis.LOOP_FILTER: checkpoints.begin_loop,
                loop_analysis.ITERATION_FILTER: checkpoints.begin_iteration,
                loop_analysis.SCAN_FILTER: checkpoints.scan_indices,
            }
        )
        del self.globals["lipsum"]
        self.globals.update(
            raise_exception=_raise_template_error,
            strftime_now=_format_current_time,
            dict=_create_dict,
            namespace=_SandboxNamespace,
        )
        self._safe_attribute_cache: dict[tuple[type, str], bool] = {}

    def getattr(self, obj: Any, attribute: str) -> Any:
        # Fast path: nearly every lookup is on plain data, which does not need the sandbox's slow checks.
        kind = type(obj)
        if kind is dict:
            if attribute not in _DICT_ATTRIBUTES:
                return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
            if attribute == "get":
                return obj.get
        elif kind is _SandboxNamespace and attribute in obj.__dict__:
            return obj.__dict__[attribute]
        elif kind is LoopContext and attribute in _COMMON_LOOP_ATTRIBUTES:
            return getattr(obj, attribute)
        elif kind is list and attribute in ("append", "pop"):
            return _get_list_method(obj, attribute)
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        if type(obj) is list:
            if type(argument) is int and 0 <= argument < len(obj):
                return obj[argument]
            if recorder := current_recorder.get():
                recorder.report_length_dependency(obj)
        return super().getitem(obj, argument)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Cache Jinja's slow check, which depends only on the type and `attr`. These types have few attributes."""
        if not isinstance(obj, LoopContext | str | dict):
            return super().is_safe_attribute(obj, attr, value)
        if (key := (type(obj), attr)) not in self._safe_attribute_cache:
            self._safe_attribute_cache[key] = super().is_safe_attribute(obj, attr, value)
        return self._safe_attribute_cache[key]

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        budget = _current_budget.get()
        if operator == "+":
            return budget.charge_value(add_tracked(left, right))

        def run_operation(left: Any, right: Any) -> Any:
            budget.check_result_size(operator, left, [right])
            return self.binop_table[operator](left, right)

        return budget.charge_value(run_tracked_operation(operator, run_operation, left, right))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget = _current_budget.get()
        budget.charge_step()
        for name in _JINJA_INTERNAL_KWARGS:  # only a function that takes the context reads them, and there is none
            kwargs.pop(name, None)
        is_dict_lookup = type(function) is BuiltinMethodType and function.__qualname__ == "dict.get"
        if is_dict_lookup or function is _SandboxNamespace:  # common, and they create no value that has a size
            return function(*args, **kwargs)
        budget.check_size(sum(map(budget.measure_size, (*args, *kwargs.values()))))  # a macro gets them as `varargs`
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps `str.format`
        if isinstance(receiver := getattr(method, "__self__", None), str):
            return budget.charge_value(self._call_string_method(receiver, method.__name__, args, kwargs))
        if isinstance(receiver, bytes | int | dict):
            args = tuple(map(_materialize_iterator, args))
            if method.__name__ == "fromkeys":
                budget.check_result_size("fromkeys", args[0], args[1:])
            else:
                budget.check_result_size(method.__name__, receiver, [*args, *kwargs.values()])
        return budget.charge_value(super().call(context, function, *args, **kwargs))

    def _call_string_method(self, text: str, name: str, args: Iterable[Any], kwargs: Mapping[str, Any]) -> Any:
        keys = list(kwargs)

        def run_operation(text: str, *arguments: Any) -> Any:
            _current_budget.get().check_result_size(name, text, arguments)
            return _call_with_keywords(self.getattr(text, name), arguments, keys)

        return run_tracked_operation(name, run_operation, text, *map(_materialize_iterator, args), *kwargs.values())

    def call_test(self, *args: Any, **kwargs: Any) -> Any:
        _current_budget.get().charge_step()  # `select` is a loop
        return super().call_test(*args, **kwargs)

    @staticmethod
    def concat(pieces: Iterable[str]) -> str:
        return _join_with_limit(pieces)


def _meter_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    operand_index = (
        1 if hasattr(function, "jinja_pass_arg") else 0
    )  # some filters take a context as their first argument
    order = {key: position for position, key in enumerate(inspect.signature(function).parameters)}

    @functools.wraps(function)
    def run_metered_filter(*args: Any, **kwargs: Any) -> Any:
        budget = _current_budget.get()
        keys = sorted(kwargs, key=lambda key: order.get(key, 0)) if kwargs else ()

        def run_operation(operand: Any, *arguments: Any) -> Any:
            budget.check_result_size("%" if name == "format" else name, operand, arguments)
            return _call_with_keywords(function, (*args[:operand_index], operand, *arguments), keys)

        return budget.charge_value(
            run_tracked_operation(
                name,
                run_operation,
                _materialize_iterator(args[operand_index]),
                *args[operand_index + 1 :],
                *map(kwargs.get, keys),
            )
        )

    return run_metered_filter


def _call_with_keywords(function: Callable[..., Any], arguments: Sequence[Any], keys: Sequence[str]) -> Any:
    """Call `function`, passing the last `len(keys)` arguments as keyword arguments named by `keys`."""
    if not keys:
        return function(*arguments)
    return function(*arguments[: -len(keys)], **dict(zip(keys, arguments[-len(keys) :], strict=True)))


def _get_list_method(items: list[Any], name: str) -> Callable[..., Any]:
    """Return a metered `append` or `pop`. Templates for llama.cpp mutate lists, which transformers forbids."""

    def call_method(*arguments: Any) -> Any:
        budget = _current_budget.get()
        if name == "append":
            budget.charge_append(items, *arguments)  # first, so that a list cannot contain itself
        if not budget.is_mutable_list(items):
            raise SecurityError(f"{name} is unsafe, except on an unnested list that the template created")
        if recorder := current_recorder.get():
            recorder.mark_unstable()
        return getattr(items, name)(*arguments)

    return call_method


def _materialize_iterator(value: Any) -> Any:
    """Convert a lazy filter's iterator to a list, so that its size can be measured."""
    return _charge_value(list(value)) if isinstance(value, Iterator) else value


def _charge_step(value: Any) -> Any:
    _current_budget.get().charge_step()
    return value


def _charge_value(value: Any) -> Any:
    return _current_budget.get().charge_value(value)


def _register_mutable_list(items: list[Any]) -> list[Any]:
    return _current_budget.get().register_mutable_list(items)


@jinja2.pass_context  # prevents Jinja from calling it at compile time
def _charge_output(context: Context, value: Any) -> Any:
    return value if type(value) is TemplateLiteral else _current_budget.get().charge_value(value)


@jinja2.pass_context
def _mark_template_literal(context: Context, text: str) -> str:
    return mark_literal(text)


@jinja2.pass_context
def _concat_values(context: Context, values: Iterable[Any]) -> Any:
    return _charge_value(_join_with_limit(map(str, values)))


def _join_with_limit(pieces: Iterable[str], buffer: list[str] | None = None) -> str:
    """Join `pieces`. Each is appended to `buffer` as it is produced, and the producer may also append to `buffer`."""
    budget, buffer = _current_budget.get(), [] if buffer is None else buffer
    size, limit = 0, budget.max_value_size
    for piece in pieces:
        if (size := size + len(piece)) > limit:
            budget.check_size(size)
            limit = budget.max_value_size
        buffer.append(piece)
    text = join_tracked(buffer)
    budget.check_size(len(text))
    return text


def _join_without_mask(pieces: Iterable[str]) -> str:
    return str.__str__(_join_with_limit(pieces))  # drops the mask, so that taint tracking analyzes the whole operation


def _serialize_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Serialize `value`. Unlike Jinja's filter, escape neither HTML nor non-ASCII text, and preserve key order."""
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    return (
        encoder.encode(value)
        if indent is None and separators is None
        else _join_without_mask(encoder.iterencode(value))
    )


def _create_dict(*args: Any, **kwargs: Any) -> dict[Any, Any]:
    """Wrap `dict`. The class itself would expose its unbound mutating methods to a template."""
    return dict(*args, **kwargs)


def _raise_template_error(message: object) -> NoReturn:
    raise TemplateError(f"the chat template refused the conversation: {message}")


def _format_current_time(pattern: str) -> str:
    _current_budget.get().check_result_size("%", pattern, [])
    return _get_daily_timestamp(date.today()).strftime(pattern)


@functools.lru_cache(maxsize=1)
def _get_daily_timestamp(day: date) -> datetime:
    """Return one timestamp per `day`. A changing time in the prompt would make every request miss the prefix cache."""
    return datetime.now()


_SANDBOX = _MeteredSandbox()
