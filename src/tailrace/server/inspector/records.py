"""Lists and loads records for the inspector. These functions do blocking I/O."""

from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct, to_builtins

from tailrace.errors import RequestError, SetupError
from tailrace.records.analysis import list_outputs
from tailrace.records.formatter import replay_choices
from tailrace.records.outcome import summarize_choice
from tailrace.records.schema import Record, RecordedToolCall, decode_record, read_record
from tailrace.records.store import MAX_FILES, RecordStore

PAGE_SIZE = 100

_PREVIEW_LENGTH = 80  # characters
_MAX_BADGES = 8


class RecordNotFoundError(RequestError):
    status = 404


class RecordQuery(Struct):
    """Selects one page of the record list."""

    search: str = ""  # matches the request id, route, model, preview or a badge, in any letter case
    problems_only: bool = False
    page: Annotated[int, Meta(ge=0)] = 0


def list_records(store: RecordStore, owner: str, query: RecordQuery) -> dict[str, Any]:
    """Return a page of summaries of the records of `owner`, newest first, and its position among all that match."""
    paths = [store.path / name for name in store.list_names(owner)]
    if query.search or query.problems_only:  # otherwise only the page's files are read
        paths = [path for path in paths if (summary := _summarize_record(path)) and _matches_query(summary, query)]
    page = min(query.page, max(len(paths) - 1, 0) // PAGE_SIZE)
    start, stop = page * PAGE_SIZE, min((page + 1) * PAGE_SIZE, len(paths))
    return {
        "records": list(filter(None, map(_summarize_record, paths[start:stop]))),
        "paging": {"page": page, "start": start, "stop": stop, "total": len(paths)},
    }


def _matches_query(summary: dict[str, Any], query: RecordQuery) -> bool:
    if query.problems_only and all(badge["level"] == "mild" for badge in summary["marks"]):
        return False
    fields = [summary[name] or "" for name in ("id", "route", "model", "preview")]
    fields += [badge["text"] for badge in summary["marks"]]
    return any(query.search.strip().casefold() in field.casefold() for field in fields)


def load_stored_record(store: RecordStore | None, name: str, owner: str) -> dict[str, Any]:
    path = store and store.get_path(name, owner)
    with suppress(OSError):
        if path:
            return load_record_bytes(path.read_bytes()) | {"path": str(path)}
    raise RecordNotFoundError("There is no such record. It may have been removed to stay within --record-max-mib.")


def load_record_bytes(data: bytes) -> dict[str, Any]:
    try:
        record = decode_record(data, "This file")
        verdict_messages = [verdict for verdict, _ in replay_choices(record)]
        outputs = [list_outputs(record, choice) for choice in record.choices]
    except SetupError as error:
        raise RequestError(str(error)) from error
    except ValueError as error:
        raise RequestError(f"This file is a corrupt record: {error}") from error
    outcomes = [summarize_choice(record, choice) for choice in record.choices]
    return {
        "record": to_builtins(record),
        "verdicts": verdict_messages,
        "outputs": to_builtins(outputs),
        "outcomes": to_builtins(outcomes or [summarize_choice(record, None)]),
    }


@lru_cache(maxsize=2 * MAX_FILES)  # records are immutable
def _summarize_record(path: Path) -> dict[str, Any] | None:
    try:
        record = read_record(path)
    except SetupError:
        return None
    fields = {name: getattr(record, name) for name in ("id", "time", "route", "model")}
    return {
        "name": path.name,
        **fields,
        "preview": _build_preview(record)[:_PREVIEW_LENGTH],
        "marks": _build_badges(record)[:_MAX_BADGES],
    }


def _build_preview(record: Record) -> str:
    """Return the error message, or else the tool calls, or else the model's last text, or else the route."""
    parts = [part for choice in record.choices[:1] for part in choice.reply.parts]
    calls = [f"{part.name} {part.arguments[:_PREVIEW_LENGTH]}" for part in parts if isinstance(part, RecordedToolCall)]
    texts = [part.text for part in parts if not isinstance(part, RecordedToolCall)]
    return record.error.message if record.error else ", ".join(calls) or "".join(texts[-1:]) or record.route


def _build_badges(record: Record) -> list[dict[str, str]]:
    """Return the record's badges. Request notices have the lowest severity: an agent may get one on every request."""
    replies = [choice.reply for choice in record.choices]
    badges = {f"error {record.status}": "bad"} if record.error else {}
    for kind in (notice.kind for reply in replies for notice in reply.notices):
        badges[kind] = "bad" if kind in ("cut_call", "invalid_call") else "doubt"  # a failed call has either
    if any(reply.finish_reason == "length" for reply in replies):
        badges["token limit"] = "doubt"
    badges |= {notice.kind: "mild" for notice in record.notices}
    return [{"text": text.replace("_", " "), "level": level} for text, level in badges.items()]
