"""mlx-lm."""

import importlib
import importlib.abc
import importlib.machinery
import importlib.metadata
import io
import json
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, ClassVar

from families import Chunk

from adapters.base import End, Feed, Job, Json, Parsers, Peer, Serve, Step


class MlxLm(Peer):
    """Runs `APIHandler.handle_completion`, which parses token by token even for non-streaming requests."""

    package = "mlx-lm"
    parsers: ClassVar = {
        "hermes": Parsers("json_tools"),
        "qwen3-coder": Parsers("qwen3_coder"),
        "glm": Parsers("glm47"),
    }

    def __init__(self) -> None:
        from mlx_lm import server, tokenizer_utils

        self._server, self._wrapper = server, tokenizer_utils.TokenizerWrapper

    def _make_context(self, job: Job) -> Any:
        module = importlib.import_module(f"mlx_lm.tool_parsers.{job.tool_parser}")
        wrapper = self._wrapper(
            job.tokenizer,
            lambda tokenizer: None,  # the steps are already text
            tool_call_start=module.tool_call_start,
            tool_call_end=module.tool_call_end,
            tool_parser=module.parse_tool_call,
        )
        return self._server.GenerationContext(
            has_tool_calling=True,
            has_thinking=wrapper.has_thinking,
            tool_parser=module.parse_tool_call,
            text_sm=self._server.make_text_state_machine(wrapper),
            initial_state="reasoning" if job.in_reasoning and wrapper.has_thinking else "normal",
            prompt=job.prompt_ids,
        )

    def _prepare_request(self, job: Job, steps: list[Step], stream: bool) -> Serve:
        server = self._server

        class Handler(server.APIHandler):  # type: ignore[name-defined,misc]
            def __init__(self) -> None:
                pass

            def __getattr__(self, name: str) -> Any:  # sampling settings: unused here
                return None

            send_response = send_header = end_headers = _set_completion_headers = _set_stream_headers = lambda *_: None

        outputs = [server.Response(text, ids[-1] if ids else 0, 0.0, end, ()) for text, ids, end in steps]
        handler = Handler()
        handler.wfile, handler.stream, handler.top_logprobs = io.BytesIO(), stream, 0
        handler.object_type = "chat.completion.chunk" if stream else "chat.completion"
        generation = self._make_context(job), outputs
        handler.response_generator = SimpleNamespace(generate=lambda *_, **__: generation)

        def handle_request() -> bytes:
            handler.handle_completion(SimpleNamespace(tools=job.body.get("tools")), [])
            return bytes(handler.wfile.getvalue())

        return handle_request

    def get_message(self, job: Job, chunks: list[Chunk], end: End) -> Json:
        return dict(
            json.loads(self._prepare_request(job, job.build_steps(chunks, end), stream=False)())["choices"][0][
                "message"
            ]
        )

    def prepare_stream(self, job: Job, steps: list[Step]) -> Serve:
        return self._prepare_request(job, steps, stream=True)

    def make_stream_parser(self, job: Job) -> Feed:
        context = self._make_context(job)
        split, state = context.text_sm.split, context.text_sm.make_state(context.initial_state)
        format_calls = self._server.ToolCallFormatter(context.tool_parser, job.body.get("tools"), True)
        buffer: list[str] = []

        def feed(text: str, ids: list[int], end: End | None) -> object:
            nonlocal state
            state, segments = split(state, text)
            for part, piece in segments:
                if part == "tool":
                    buffer.append(piece)
                elif buffer:
                    format_calls(["".join(buffer)])
                    buffer.clear()
            return segments

        return feed

    def make_batch_parser(self, job: Job, chunk: Chunk) -> Callable[[], object]:
        feed = self.make_stream_parser(job)
        return lambda: feed(chunk.text, [], "stop")
