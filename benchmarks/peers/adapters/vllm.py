"""vLLM."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, ClassVar

import families
from families import Chunk

from adapters.base import End, Feed, Job, Json, Parsers, Peer, Serve, Step


class Vllm(Peer):
    """`ChatStreamProcessor` and `assemble_chat_message_fields`, and the chunks, as the chat endpoint makes them."""

    package = "vllm"
    parsers: ClassVar = {
        "hermes": Parsers("hermes", "qwen3"),
        "qwen3-coder": Parsers("qwen3_coder", "qwen3"),
        "glm": Parsers("glm47", "glm47"),
        "deepseek-dsml": Parsers("deepseek_v4", "deepseek_v4"),
    }

    def __init__(self) -> None:
        from vllm.entrypoints.openai.chat_completion import message_assembly, protocol, stream_processor
        from vllm.parser import ParserManager

        self._protocol = protocol
        self._assemble = message_assembly.assemble_chat_message_fields
        self._processor = stream_processor.ChatStreamProcessor
        self._parser_class = cache(ParserManager.get_parser)

    def _make_request_and_parser(self, job: Job) -> tuple[Any, Any]:
        request = self._protocol.ChatCompletionRequest(**job.body)
        parser_class = self._parser_class(job.tool_parser, job.reasoning_parser, True)

        def make_parser() -> Any:
            return parser_class(job.tokenizer, request.tools, chat_template_kwargs=request.chat_template_kwargs)

        return make_parser().adjust_request(request=request), make_parser()

    def _parse_message(self, job: Job, request: Any, parser: Any, chunk: Chunk, end: End) -> Any:
        ids = [*chunk.ids, job.tokenizer.eos_token_id] if end == "stop" else list(chunk.ids)
        parser.set_prompt_token_ids(job.prompt_ids)
        parts = parser.parse(chunk.text, request, enable_auto_tools=True, model_output_token_ids=ids)
        return self._assemble(request, *parts, enable_auto_tools=True, parser_cls=type(parser))

    def get_message(self, job: Job, chunks: list[Chunk], end: End) -> Json:
        fields = self._parse_message(job, *self._make_request_and_parser(job), families.merge_chunks(chunks), end)
        return {**fields._asdict(), "tool_calls": [call.model_dump() for call in fields.tool_calls]}

    def prepare_stream(self, job: Job, steps: list[Step]) -> Serve:
        feed: Any = self.make_stream_parser(job)
        choice, chunk = self._protocol.ChatCompletionResponseStreamChoice, self._protocol.ChatCompletionStreamResponse

        def iter_frames() -> Iterator[bytes]:
            for text, ids, end in steps:
                delta, reason = feed(text, ids, end)
                if delta is not None:
                    choices = [choice(index=0, delta=delta, logprobs=None, finish_reason=reason, token_ids=None)]
                    event = chunk(id="r", object="chat.completion.chunk", created=0, choices=choices, model="m")
                    yield f"data: {event.model_dump_json(exclude_unset=True)}\n\n".encode()

        return lambda: b"".join(iter_frames())

    def make_stream_parser(self, job: Job) -> Feed:
        request, parser = self._make_request_and_parser(job)
        step = self._processor(request, parser, enable_auto_tools=True, parser_cls=type(parser)).step
        return lambda text, ids, end: step(text, ids, end, job.prompt_ids)

    def make_batch_parser(self, job: Job, chunk: Chunk) -> Callable[[], object]:
        request, parser = self._make_request_and_parser(job)
        return lambda: self._parse_message(job, request, parser, chunk, "stop")
