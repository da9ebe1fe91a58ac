"""Repairs another server's Chat Completions response. It does no I/O and needs only the standard library.

`stream` is the entry point. It passes each choice to `choices`, where `content_parser` extracts the calls and reasoning
that the upstream left unparsed, using `dialect_markers` to detect the dialect. `tool_call_deltas` accumulates the calls
that the upstream parsed, and `call_queue` emits calls from both sources, in order and deduplicated. `aggregation`
converts a non-streaming response to a chunk, and chunks to a non-streaming response.
"""
