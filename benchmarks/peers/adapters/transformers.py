"""Hugging Face transformers."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from types import SimpleNamespace
from typing import Any, ClassVar

from families import Chunk

from adapters.base import End, Feed, Job, Json, Parsers, Peer, Serve, Step


class Transformers(Peer):
    """The `transformers serve` helpers, with the response templates that ship in the package."""

    package = "transformers"
    parsers: ClassVar = {"hermes": Parsers("qwen3"), "qwen3-coder": Parsers("qwen3_5")}

    def __init__(self) -> None:
        from transformers.cli.serving import chat_completion, utils
        from transformers.utils import chat_parsing

        self._serve, self._parsing = utils, chat_parsing
        self._handler = object.__new__(chat_completion.ChatCompletionHandler)

    @staticmethod
    def _get_model_arguments(job: Job) -> tuple[Any, Any]:
        return job.tokenizer, SimpleNamespace(model_type=job.tool_parser)

    @staticmethod
    def _format_call(index: int, call: Any) -> Json:
        return {"index": index, "function": {"name": call.name, "arguments": call.arguments}}

    def get_message(self, job: Job, chunks: list[Chunk], end: End) -> Json:
        ids = [id_ for _, step_ids, _ in job.build_steps(chunks, end) for id_ in step_ids]
        content, reasoning, calls = self._serve.parse_assistant_message(
            *self._get_model_arguments(job), ids, job.prompt_ids, tools=job.body.get("tools")
        )
        tool_calls = [self._format_call(index, call) for index, call in enumerate(calls or ())]
        return {"content": content, "reasoning": reasoning, "tool_calls": tool_calls}

    def prepare_stream(self, job: Job, steps: list[Step]) -> Serve:
        feed: Any = self.make_stream_parser(job)
        chunk = partial(self._handler._build_chunk_sse, "r", model="m", created=0)
        content = self._handler.sse_template(chunk(content="<text>"), content="<text>")
        reasoning = self._handler.sse_template(chunk(reasoning_content="<text>"), reasoning_content="<text>")

        def iter_frames() -> Iterator[str]:
            calls = count()
            for text, ids, end in steps:
                for item in feed(text, ids, end):
                    if isinstance(item, self._serve.ToolCall):
                        yield chunk(
                            tool_calls=[{**self._format_call(next(calls), item), "type": "function", "id": "c"}]
                        )
                    elif isinstance(item, self._serve.ReasoningText):
                        yield reasoning.format(reasoning_content=json.dumps(item, ensure_ascii=False))
                    else:
                        yield content.format(content=json.dumps(item, ensure_ascii=False))

        return lambda: b"".join([frame.encode() for frame in iter_frames()])

    def make_stream_parser(self, job: Job) -> Feed:
        template = self._serve.get_response_template(*self._get_model_arguments(job))
        parser = self._parsing.ResponseParser(template, prefix=job.prompt, tools=job.body.get("tools"))
        translate = self._serve.response_events_to_chunks
        return lambda text, ids, end: translate(parser.feed(text) + (parser.finalize()[1] if end else []))

    def make_batch_parser(self, job: Job, chunk: Chunk) -> Callable[[], object]:
        feed = self.make_stream_parser(job)
        return lambda: feed(chunk.text, [], "stop")
