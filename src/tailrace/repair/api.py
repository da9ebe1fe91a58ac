"""`tailrace.mend`: repairs a client library's response, whether SDK objects or dicts, streaming or not."""

from collections.abc import AsyncGenerator, AsyncIterable, Generator, Iterable, Iterator, Mapping
from inspect import isawaitable
from typing import Any, Self, TypedDict, Unpack, overload

from tailrace.parsing.dialect import Dialect
from tailrace.parsing.parser import CallMode, UnknownTools
from tailrace.parsing.tools import Tool, WireToolChoice
from tailrace.repair.aggregation import Json, aggregate_chunks, convert_to_chunk, is_error_chunk
from tailrace.repair.choices import RepairOptions
from tailrace.repair.final_message import FinalMessageFilter
from tailrace.repair.stream import RepairedChunk, StreamRepairer


class MendKeywordArguments(TypedDict, total=False):
    dialect: Dialect | str | None
    in_reasoning: bool
    tool_choice: WireToolChoice
    parallel_tool_calls: bool
    unknown_tools: UnknownTools
    calls: CallMode


class _ChunkAdapter:
    """Feeds one stream's chunks to a `StreamRepairer`, and converts the output back to the input type."""

    def __init__(self, repair_options: RepairOptions) -> None:
        self._repairer = StreamRepairer(repair_options)
        self._message_filter = FinalMessageFilter()
        self._last_chunk: Any = None
        self._has_failed = False

    def feed(self, chunk: Any) -> list[Any]:
        data = _convert_to_dict(chunk)
        self._has_failed |= is_error_chunk(data)
        if self._has_failed:  # a failed stream must never look finished
            return [chunk]
        self._last_chunk = chunk
        return self._restore_chunk_type(self._repairer.feed(self._message_filter.convert_chunk(data)))

    def finish(self, *, has_raised: bool = False) -> list[Any]:
        if self._last_chunk is None or self._has_failed or (has_raised and not self._repairer.is_finished):
            return []
        return self._restore_chunk_type(self._repairer.finish())

    def _restore_chunk_type(self, repaired: list[RepairedChunk]) -> list[Any]:
        return [_convert_to_type(self._last_chunk, item.chunk) for item in repaired]


class _StreamProxy:
    def __init__(self, source: Any) -> None:
        self._source = source

    def __getattr__(self, name: str) -> Any:
        """Delegate public attributes, such as the SDK's `response`, to the source stream."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._source, name)


class RepairedStream[Chunk](_StreamProxy):
    """An iterator of repaired chunks. Closing it, or exiting its `with` block, closes the source."""

    def __init__(self, source: Iterable[Chunk], repair_options: RepairOptions) -> None:
        super().__init__(source)
        self._chunks = self._repair_chunks(source, _ChunkAdapter(repair_options))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        return next(self._chunks)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._chunks.close()
        if close := getattr(self._source, "close", None):
            close()

    @staticmethod
    def _repair_chunks(source: Iterable[Chunk], adapter: _ChunkAdapter) -> Generator[Chunk, None, None]:
        try:
            for chunk in source:
                yield from adapter.feed(chunk)
        except Exception:
            yield from adapter.finish(has_raised=True)
            raise
        yield from adapter.finish()


class AsyncRepairedStream[Chunk](_StreamProxy):
    """The equivalent of `RepairedStream` for `async for` and `async with`."""

    def __init__(self, source: AsyncIterable[Chunk], repair_options: RepairOptions) -> None:
        super().__init__(source)
        self._chunks = self._repair_chunks(source, _ChunkAdapter(repair_options))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        return await anext(self._chunks)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._chunks.aclose()
        close = getattr(self._source, "aclose", None) or getattr(self._source, "close", None)
        if close and isawaitable(closing := close()):
            await closing

    aclose = close

    @staticmethod
    async def _repair_chunks(source: AsyncIterable[Chunk], adapter: _ChunkAdapter) -> AsyncGenerator[Chunk, None]:
        try:
            async for chunk in source:
                for repaired in adapter.feed(chunk):
                    yield repaired
        except Exception:
            for repaired in adapter.finish(has_raised=True):
                yield repaired
            raise
        for repaired in adapter.finish():
            yield repaired


@overload
def mend[Chunk](
    reply: AsyncIterable[Chunk], tools: Iterable[Tool] | None = None, **options: Unpack[MendKeywordArguments]
) -> AsyncRepairedStream[Chunk]: ...
@overload
def mend[Chunk](
    reply: Iterator[Chunk] | list[Chunk], tools: Iterable[Tool] | None = None, **options: Unpack[MendKeywordArguments]
) -> RepairedStream[Chunk]: ...
@overload
def mend[NonStreamingResponse](
    reply: NonStreamingResponse, tools: Iterable[Tool] | None = None, **options: Unpack[MendKeywordArguments]
) -> NonStreamingResponse: ...
def mend(reply: Any, tools: Iterable[Tool] | None = None, **options: Unpack[MendKeywordArguments]) -> Any:
    """Repair a Chat Completions response from any server, and return it as the same type.

    Tool calls and reasoning that the server left in the text are extracted, and errors in its parsed calls and its
    finish reason are corrected. All other fields pass through unchanged. A stream is repaired incrementally.

    Args:
        reply: A non-streaming response, a stream or an async stream, of OpenAI SDK objects or of plain dicts.
        tools: The request's tools. Only calls to these are extracted from the text.
        options: `dialect` is the model's dialect or its name; by default, any dialect with an unambiguous marker is
            detected. `in_reasoning` means that the content starts inside reasoning that the prompt opened.
            `tool_choice`, `parallel_tool_calls`, `unknown_tools` and `calls` are as for `Parser`.

    Raises:
        TypeError: `reply` is not one of those types.
        ValueError: The dialect is unknown, a tool is malformed, or an option has a wrong value.

    >>> leaked = {"choices": [{"message": {"content": '<tool_call>{"name": "jobs"}</tool_call>'}}]}
    >>> mend(leaked, [{"name": "jobs"}])["choices"][0]["message"]["tool_calls"][0]["function"]
    {'name': 'jobs', 'arguments': '{}'}
    """
    if unknown := options.keys() - MendKeywordArguments.__annotations__.keys():
        raise TypeError(f"mend has no option {min(unknown)!r}")
    repair_options = RepairOptions.from_parser_options(tools, **options)
    if isinstance(reply, Mapping) or hasattr(reply, "model_dump"):
        return _repair_response(reply, repair_options)
    if isinstance(reply, AsyncIterable):
        return AsyncRepairedStream(reply, repair_options)
    if isinstance(reply, Iterable) and not isinstance(reply, str | bytes):
        return RepairedStream(reply, repair_options)
    hint = "await it first" if isawaitable(reply) else "for raw text, use tailrace.parse"
    raise TypeError(f"mend takes a Chat Completions reply or its stream, not {type(reply).__name__}: {hint}")


def _repair_response(reply: Any, repair_options: RepairOptions) -> Any:
    body = _convert_to_dict(reply)
    choices = body.get("choices")
    if is_error_chunk(body) or choices == []:
        return reply
    if not (isinstance(choices, list) and all(isinstance(item, dict) and "message" in item for item in choices)):
        raise TypeError("mend takes a whole Chat Completions reply, whose choices have a message, or all of a stream")
    repairer = StreamRepairer(repair_options)
    repaired = aggregate_chunks(
        item.chunk for item in [*repairer.feed(convert_to_chunk(body)), *repairer.finish(received_done=True)]
    )
    return reply if repaired == body else _convert_to_type(reply, repaired)


def _convert_to_dict(value: Any) -> Json:
    if isinstance(value, (dict, Mapping)):  # `dict` avoids the slow ABC check
        return dict(value)
    if not hasattr(value, "model_dump"):
        raise TypeError(f"a chunk is a dict or an SDK's object, not {type(value).__name__}")
    data: Json = value.model_dump(exclude_unset=True, warnings=False)
    return data


def _convert_to_type(prototype: Any, data: Json) -> Any:
    """Convert `data` to the type of `prototype`. OpenAI objects skip validation, as in the SDK, to keep any value."""
    if isinstance(prototype, (dict, Mapping)):
        return data
    response_class = type(prototype)
    instance = (
        response_class.construct(**data) if response_class.__module__.startswith("openai.") else response_class(**data)
    )
    for name in ("_request_id", "_hidden_params"):  # OpenAI's and LiteLLM's
        if value := getattr(prototype, name, None):
            setattr(instance, name, value)
    return instance
