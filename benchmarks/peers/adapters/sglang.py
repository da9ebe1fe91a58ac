"""SGLang."""

import asyncio
import importlib
import importlib.abc
import importlib.machinery
import importlib.metadata
import sys
from collections.abc import AsyncIterator, Callable
from functools import cache
from types import ModuleType, SimpleNamespace
from typing import Any, ClassVar
from unittest.mock import MagicMock

import families
from families import Chunk

from adapters.base import End, Feed, Job, Json, Parsers, Peer, Serve, Step


@cache
def _get_event_loop() -> asyncio.AbstractEventLoop:
    return asyncio.new_event_loop()


def _collect_frames(frames: AsyncIterator[str]) -> list[str]:
    async def drain() -> list[str]:
        return [frame async for frame in frames]

    return _get_event_loop().run_until_complete(drain())


class _StubModule(ModuleType):
    __path__ = ()
    __version__ = "3.6.0"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return MagicMock()


class _StubModuleFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Provides stub modules for GPU and image packages that SGLang's server imports and no parser uses."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name.partition(".")[0] in ("triton", "torchvision"):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> ModuleType:
        return _StubModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


class Sglang(Peer):
    """`OpenAIServingChat._generate_stream_content` and `._build_chat_response`."""

    package = "sglang"
    parsers: ClassVar = {
        "hermes": Parsers("qwen", "qwen3"),
        "qwen3-coder": Parsers("qwen3_coder", "qwen3"),
        "glm": Parsers("glm47", "glm45"),
        "deepseek-dsml": Parsers("deepseekv4", "deepseek-v4"),
    }

    def __init__(self) -> None:
        # These probe for the missing packages, so they must be imported before the stubs are installed.
        for name in ("torch._inductor.compile_fx", "torch.utils.flop_counter", "transformers.processing_utils"):
            importlib.import_module(name)
        sys.meta_path.append(_StubModuleFinder())
        from sglang.srt.entrypoints.openai import serving_chat

        serving_chat.get_serving = lambda: SimpleNamespace(
            incremental_streaming_output=True,
            enable_cache_report=False,
            return_input_ids=False,
            return_output_ids=False,
        )
        self._module = serving_chat

    def _make_server_and_request(self, job: Job) -> tuple[Any, Any]:
        server = object.__new__(self._module.OpenAIServingChat)
        server.tool_call_parser, server.reasoning_parser = job.tool_parser, job.reasoning_parser
        server.tokenizer_manager = SimpleNamespace(tokenizer=job.tokenizer)
        server.template_manager = SimpleNamespace(force_reasoning=job.in_reasoning)
        server._get_reasoning_from_request = lambda request: job.thinking
        server._starts_in_inline_reasoning = lambda request: False
        server._encoding_adapter = server.chat_encoding_spec = None
        return server, self._module.ChatCompletionRequest(**job.body)

    @staticmethod
    def _make_output(text: str, end: End | None) -> Json:
        finish = {"type": end, "matched": None} if end else None
        meta = {"id": "r", "finish_reason": finish, "prompt_tokens": 1, "completion_tokens": 1, "weight_version": "0"}
        return {"text": text, "meta_info": meta}

    def get_message(self, job: Job, chunks: list[Chunk], end: End) -> Json:
        server, request = self._make_server_and_request(job)
        response = server._build_chat_response(request, [self._make_output(families.merge_chunks(chunks).text, end)], 0)
        if not hasattr(response, "choices"):
            raise RuntimeError(response.body.decode())
        return dict(response.choices[0].message.model_dump())

    def prepare_stream(self, job: Job, steps: list[Step]) -> Serve:
        server, request = self._make_server_and_request(job)
        state: list[dict[int, Any]] = [{}, {}, {}, {}]
        outputs = [(self._make_output(text, end), end) for text, _, end in steps]

        async def iter_frames() -> AsyncIterator[str]:
            for output, end in outputs:
                finish = output["meta_info"]["finish_reason"]
                async for frame in server._generate_stream_content(
                    output, 0, request, 0, *state, None, end, False, {}, {}, {}, finish_reason=finish
                ):
                    yield frame

        return lambda: "".join(_collect_frames(iter_frames())).encode()

    def _make_parsers(self, job: Job, stream: bool) -> tuple[Any, Any]:
        _, request = self._make_server_and_request(job)
        reasoning = self._module.ReasoningParser(
            job.reasoning_parser, stream, job.thinking, request, tokenizer=job.tokenizer, tool_call_parser_active=True
        )
        return reasoning, self._module.FunctionCallParser(request.tools, job.tool_parser, tokenizer=job.tokenizer)

    def make_stream_parser(self, job: Job) -> Feed:
        reasoning, tools = self._make_parsers(job, stream=True)

        def feed(text: str, ids: list[int], end: End | None) -> object:
            text = reasoning.parse_stream_chunk(text)[1] or ""
            if end is None:
                return tools.parse_stream_segments(text)
            text += reasoning.parse_stream_end()[1] or ""
            return tools.parse_stream_segments(text, finished=True, finish_reason={"type": end})

        return feed

    def make_batch_parser(self, job: Job, chunk: Chunk) -> Callable[[], object]:
        reasoning, tools = self._make_parsers(job, stream=False)

        def parse_text() -> object:
            text = reasoning.parse_non_stream(chunk.text)[1]
            return tools.parse_non_stream(text) if tools.has_tool_call(text) else text

        return parse_text
