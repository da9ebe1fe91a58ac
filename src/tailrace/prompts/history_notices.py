"""The changes applied to a conversation before rendering, and the notice that reports each one.

A *repair* inserts text, or moves or drops client text, so `Renderer.sample` rejects it unless `repair=True`. An
*adaptation* only converts the same content to the model's format. A prompt has one notice for each kind of change,
however often it was applied, and the notice's `raw` is the name of the change.
"""

from collections.abc import Iterable

from tailrace.parsing.events import Notice

HistoryChanges = set[str]  # keys of the tables below

_REPAIR_MESSAGES = {
    "missing_result": "A call had no result, so it was given 'This call was not run.'",
    "stray_result": "A result matched no call, so it was rendered as user text, after 'Tool result:'.",
    "result_reassigned": "A result's id matched no pending call, so it was assigned to the next call without a result.",
    "results_moved": "Results were moved, to follow their calls in the same order.",
    "messages_merged": "Consecutive messages with the same role were merged into one.",
    "user_turn_added": "The template requires a user message that was missing, so 'Continue.' was added.",
    "answer_added": "The template requires an assistant message that was missing, so 'OK.' was added.",
    "system_as_user": "The template does not support a system message there, so it was rendered as a user message.",
    "system_in_result": "A system message would alter the tool loop before it, so it was appended to the last result.",
    "calls_split": "The template renders one call per turn, so a turn with several was split into several turns.",
    "prose_moved": "The template drops text content in a message with calls, so it was moved to where it is rendered.",
    "results_as_text": "The template omits tool results, so they were rendered as user text, after 'Tool result:'.",
    "images_moved": "The template does not support an image in a result, so it was moved to a following user message.",
    "control_token_split": "The engine accepts only text, so a literal control token was split by a zero-width space.",
    "blank_result": "The template omits an empty result, so it was rendered as '(no output)'.",
    "blank_message": "The template rejects an empty first message, so it was rendered as a space.",
    "system_added": "The template lists tools only in a system message, so 'You can call tools.' was added.",
    "tools_described": "The template does not list these tools, so they were described in the system message.",
    "schema_rewritten": "The template would omit part of a tool's schema, so the schema was rewritten.",
    "reasoning_dropped": "A turn's reasoning cannot follow this prompt, so it was omitted. Thinking may be disabled.",
}
_ADAPTATION_MESSAGES = {
    "billing_line": "A billing line, which differs on every request, was removed from the system message.",
    "think_tags": "Reasoning in an assistant message's content was passed to the template as reasoning.",
    "thinking_phrase": "The phrase that disables this model's thinking was added to the system message.",
    "arguments_decoded": "A call's arguments were encoded twice, and were decoded.",
    "arguments_escaped": "The template does not escape a call's strings, so they were escaped for it.",
    "call_ids": "The call ids were replaced with ids in the model's format.",
    "calls_as_text": "The template would omit calls, so they were serialized as text in the model's dialect.",
}
_REPAIR_KINDS = frozenset({"history_repaired", "history_arguments_dropped", "media_omitted", "item_skipped"})


def build_history_notices(changes: HistoryChanges) -> list[Notice]:
    tables = {"history_repaired": _REPAIR_MESSAGES, "history_adapted": _ADAPTATION_MESSAGES} if changes else {}
    return [Notice(kind, name, table[name]) for kind, table in tables.items() for name in table if name in changes]


def reject_repairs(notices: Iterable[Notice]) -> None:
    if repairs := [notice.message for notice in notices if notice.kind in _REPAIR_KINDS]:
        raise ValueError(f"this conversation needs a repair, which repair=True allows. {' '.join(repairs)}")


def deduplicate_notices(notices: Iterable[Notice]) -> list[Notice]:
    return list({(notice.kind, notice.raw): notice for notice in notices}.values())
