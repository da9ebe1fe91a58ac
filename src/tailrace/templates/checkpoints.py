"""Incremental rendering: a template's loops skip the iterations that an earlier rendering has already run.

The next turn of a conversation appends a few messages, but a template iterates over all of them. Rendering only the
new messages is unsafe, since a template may number its calls or drop old reasoning. So the template still runs on the
whole conversation, and each top-level loop saves a `LoopCheckpoint` at the start of its last iteration:

    turn 1    header   loop: [user assistant] checkpoint [tool]                  generation prompt
    turn 2    header   loop: (restored)                  [tool assistant tool]   generation prompt

Only namespaces and lists can carry state between iterations. So restoring the output and the namespaces is exact if:

1. Each variable that the loop can read (see `loop_analysis.py`) has the same value at its start as before. The loop's
   items and its *indexed* variables, such as `messages` in `messages[loop.index0 - 1]`, may have grown.
2. No skipped iteration was *unstable*. An unstable iteration mutates a list, or observes where an indexed variable
   ends. No checkpoint is saved after one.

Otherwise the loop runs in full. For example, a new user message changes Qwen3's `ns.last_query_index`.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from jinja2.runtime import Macro, Undefined
from jinja2.utils import Namespace

from tailrace.templates.taint import get_trust_mask, join_tracked

type _NamespaceStates = list[dict[str, Any]]

_SCALAR_TYPES = (bool, int, float, type(None))
_ITEM_OVERHEAD_BYTES = 100


@dataclass(frozen=True, slots=True)
class LoopCheckpoint:
    """The state of a loop before the iteration `index`. A *snapshot* is a comparable copy of a template value."""

    variables: list[object]  # snapshots at the start of the loop
    sequences: list[list[object]]  # snapshots of the loop's items, and of each indexed variable's items
    index: int
    output: str
    namespace_changes: _NamespaceStates
    size_bytes: int


type Checkpoints = Mapping[int, LoopCheckpoint]  # by loop id


@dataclass(slots=True)
class _LoopRun:
    variables: list[object]
    sequences: list[list[object]]
    snapshot_bytes: int
    indexed_ids: set[int]
    namespaces: list[Namespace]
    initial_states: _NamespaceStates
    output_start: int
    skip_count: int = 0
    next_index: int = 0
    is_stable: bool = True
    # At the start of the last iteration that only stable iterations precede:
    index: int = 0
    output_end: int = 0
    states: _NamespaceStates = field(default_factory=list)


class _UnsupportedValueError(Exception):
    """The value has no snapshot, because it has hidden state or may be an alias of a namespace."""


class _SnapshotBuilder:
    def __init__(self, input_labels: Mapping[int, object], macro_names: Sequence[str]) -> None:
        self._input_labels = input_labels
        self._macro_names = macro_names
        self.size_bytes = 0

    def snapshot_variable(self, value: object) -> object:
        return (
            (Namespace, self.snapshot_value(vars(value)))
            if isinstance(value, Namespace)
            else self.snapshot_value(value)
        )

    def snapshot_items(self, items: Sequence[object]) -> list[object]:
        self.size_bytes += _ITEM_OVERHEAD_BYTES * len(items)
        return [self._input_labels.get(id(item)) or self.snapshot_value(item) for item in items]

    def snapshot_value(self, value: object) -> object:
        if label := self._input_labels.get(id(value)):
            return label
        if isinstance(value, str):
            self.size_bytes += value.__sizeof__() + len(value)
            return type(value), value, get_trust_mask(value)
        if isinstance(value, _SCALAR_TYPES):
            return type(value), value.hex() if isinstance(value, float) else value  # 0.0 == -0.0
        if type(value) is Undefined:
            return Undefined
        if isinstance(value, list | tuple):
            return type(value), self.snapshot_items(value)
        if type(value) is dict:
            return dict, self.snapshot_items([*value, *value.values()])
        if isinstance(value, Macro) and value.name in self._macro_names:
            return Macro, value.name
        raise _UnsupportedValueError


class LoopRecorder:
    """Restores and saves the checkpoints of one rendering. The sandbox calls its hooks."""

    def __init__(self, previous: Checkpoints) -> None:
        self._previous = previous
        self._input_labels: dict[int, object] = {}
        self._output: list[str] = []
        self._captured: tuple[int, Sequence[str], Sequence[object]] = 0, (), ()
        self._runs: dict[int, _LoopRun] = {}
        self._run: _LoopRun | None = None

    def begin_rendering(self, variables: Mapping[str, Any], functions: Mapping[str, Any], output: list[str]) -> None:
        """Label the inputs that are known to be unchanged, so that they are not copied or compared."""
        messages, tools = variables["messages"], variables["tools"]
        labels: dict[int, object] = {id(message): number for number, message in enumerate(messages, 1)}
        labels.update((id(function), name) for name, function in functions.items())
        labels.update((id(tool), f"tools[{index}]") for index, tool in enumerate(tools or ()))
        self._input_labels, self._output = labels, output

    def capture_variables(self, indexed_count: int, macro_names: Sequence[str], values: Sequence[object]) -> None:
        self._captured = indexed_count, macro_names, values

    def begin_loop(self, loop_id: int, items: object) -> None:
        """Restore the checkpoint of the loop over `items`, if it has a valid one."""
        self._run = None
        if not isinstance(items, list | tuple | range):
            return
        indexed_count, macro_names, values = self._captured
        indexed = {index: value for index, value in enumerate(values[:indexed_count]) if type(value) is list}
        builder = _SnapshotBuilder(self._input_labels, macro_names)
        try:
            variables = [None if index in indexed else builder.snapshot_variable(v) for index, v in enumerate(values)]
            sequences = [builder.snapshot_items(sequence) for sequence in (items, *indexed.values())]
        except (_UnsupportedValueError, RecursionError):
            return
        namespaces = [value for value in values if isinstance(value, Namespace)]
        variables.append([namespaces.index(namespace) for namespace in namespaces])  # which of them are aliases
        self._runs[loop_id] = self._run = run = _LoopRun(
            variables,
            sequences,
            builder.size_bytes,
            set(map(id, indexed.values())),
            namespaces,
            [vars(namespace).copy() for namespace in namespaces],
            len(self._output),
        )
        checkpoint = self._previous.get(loop_id)
        if checkpoint is None or checkpoint.variables != variables:
            return
        if all(new[: len(old)] == old for old, new in zip(checkpoint.sequences, sequences, strict=True)):
            run.skip_count = checkpoint.index
            self._output.append(checkpoint.output)
            for namespace, changes in zip(namespaces, checkpoint.namespace_changes, strict=True):
                vars(namespace).update(changes)

    def begin_iteration(self) -> bool:
        """Return whether the iteration must be skipped."""
        if (run := self._run) is None:
            return False
        index, run.next_index = run.next_index, run.next_index + 1
        if index < run.skip_count:
            return True
        if run.is_stable:
            run.index, run.output_end = index, len(self._output)
            run.states = [vars(namespace).copy() for namespace in run.namespaces]
        return False

    def mark_unstable(self) -> None:
        if self._run:
            self._run.is_stable = False

    def report_length_dependency(self, sequence: object) -> None:
        """Report that the template observed where `sequence` ends."""
        if self._run and id(sequence) in self._run.indexed_ids:
            self._run.is_stable = False

    def build_checkpoints(self) -> Checkpoints:
        """Return the checkpoints for a later rendering. Call it after this one has succeeded."""
        checkpoints = {}
        for loop_id, run in self._runs.items():
            if not run.index:
                continue
            changes = [
                {
                    name: Undefined() if type(value) is Undefined else value  # drops its reference to a message
                    for name, value in state.items()
                    if name not in initial or value is not initial[name]
                }
                for initial, state in zip(run.initial_states, run.states, strict=True)
            ]
            values = [value for state in changes for value in state.values()]
            if not all(isinstance(value, (str, Undefined, *_SCALAR_TYPES)) for value in values):
                continue  # a container would be shared between renderings
            output = join_tracked(self._output[run.output_start : run.output_end])
            text_bytes = sum(text.__sizeof__() + len(text) for text in (output, *values) if isinstance(text, str))
            checkpoints[loop_id] = LoopCheckpoint(
                run.variables, run.sequences, run.index, output, changes, run.snapshot_bytes + text_bytes
            )
        return checkpoints


current_recorder: ContextVar[LoopRecorder | None] = ContextVar("recorder", default=None)


@contextmanager
def record_loops(previous: Checkpoints) -> Iterator[LoopRecorder]:
    """Resume the one rendering in this block from `previous`, and record its loops.

    `previous` must come from the same template on the same date, with identical tools and with messages that are an
    identical prefix of this rendering's. Other variables may differ.
    """
    token = current_recorder.set(recorder := LoopRecorder(previous))
    try:
        yield recorder
    finally:
        current_recorder.reset(token)


def capture_variables(description: tuple[int, Sequence[str]], *values: object) -> None:
    if recorder := current_recorder.get():
        recorder.capture_variables(*description, values)


def begin_loop[T](items: T, loop_id: int) -> T:
    if recorder := current_recorder.get():
        recorder.begin_loop(loop_id, items)
    return items


def begin_iteration(_: None) -> bool:
    recorder = current_recorder.get()
    return recorder is not None and recorder.begin_iteration()


def scan_indices(indices: Iterable[int], sequence: object) -> Iterator[int]:
    """Yield `indices`, which end at `len(sequence)`. A loop that exhausts them depends on that length."""
    yield from indices
    if recorder := current_recorder.get():
        recorder.report_length_dependency(sequence)
