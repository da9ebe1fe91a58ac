"""Converts input items to the complete form in which list routes return them."""

from tailrace.apis.writer_utils import JsonObject, generate_random_id

_ID_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc", "function_call_output": "fco"}


def complete_item(item: JsonObject, id_suffix: str | None = None) -> JsonObject:
    """Return `item` with the `type`, `id`, `status` and content parts that a client may omit."""
    item_type = item.get("type") or "message"
    item_id = item.get("id") or f"{_ID_PREFIXES.get(item_type, 'item')}_{id_suffix or generate_random_id(24)}"
    completed = {**item, "type": item_type, "id": item_id, "status": item.get("status") or "completed"}
    if item_type == "message":
        content = item.get("content") or []
        text_type = "output_text" if item.get("role") == "assistant" else "input_text"
        parts = [{"type": text_type, "text": content}] if isinstance(content, str) else content
        completed["content"] = [_complete_part(part) for part in parts]
    return completed


def _complete_part(part: JsonObject) -> JsonObject:
    if part.get("type") == "output_text":
        return {"annotations": [], "logprobs": [], **part}
    return {"detail": "auto", **part} if part.get("type") == "input_image" else part
