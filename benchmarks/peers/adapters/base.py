"""The adapter interface, which runs a peer's own serving code on a scripted generation."""

import importlib
import importlib.abc
import importlib.machinery
import importlib.metadata
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, TypedDict

import families
from families import Chunk

End = Literal["stop", "length"]
Json = dict[str, Any]
Step = tuple[str, list[int], End | None]
Feed = Callable[[str, list[int], End | None], object]
Serve = Callable[[], bytes]


class Call(TypedDict):
    name: str
    arguments: str


class Reply(TypedDict):
    content: str
    reasoning: str
    calls: list[Call]
    error: str | None


class Parsers(NamedTuple):
    """A peer's names for its parsers of a dialect."""

    tool: str
    reasoning: str | None = None


@dataclass(frozen=True)
class Job:
    """One request and its server configuration."""

    dialect: str
    tool_parser: str
    reasoning_parser: str | None
    thinking: bool
    in_reasoning: bool
    body: Json
    prompt: str
    prompt_ids: list[int]
    tokenizer: Any

    def build_steps(self, chunks: Sequence[Chunk], end: End) -> list[Step]:
        """Build engine steps. `stop` adds a step with only EOS; `length` is reported on the last chunk."""
        steps: list[Step] = [(chunk.text, list(chunk.ids), None) for chunk in chunks]
        if end == "stop":
            return [*steps, ("", [self.tokenizer.eos_token_id], end)]
        text, ids, _ = steps.pop() if steps else ("", [], None)
        return [*steps, (text, ids, end)]


def aggregate_deltas(deltas: Iterable[Json]) -> Reply:
    """Aggregate OpenAI chat deltas (or one non-streaming message) as a client does."""
    reply = Reply(content="", reasoning="", calls=[], error=None)
    calls: dict[int, Call] = {}
    for delta in deltas:
        reply["content"] += delta.get("content") or ""
        reply["reasoning"] += delta.get("reasoning") or delta.get("reasoning_content") or ""
        for position, item in enumerate(delta.get("tool_calls") or ()):
            index = position if item.get("index") is None else item["index"]
            call = calls.setdefault(index, Call(name="", arguments=""))
            function = item.get("function") or {}
            call["name"] += function.get("name") or ""
            call["arguments"] += function.get("arguments") or ""
    reply["calls"] = [calls[index] for index in sorted(calls)]
    return reply


def iter_sse_deltas(stream: bytes) -> Iterator[Json]:
    for frame in stream.decode().split("\n\n"):
        if frame.startswith("data: {"):
            event = json.loads(frame.removeprefix("data: "))
            if "error" in event:
                raise RuntimeError(event["error"])
            yield from (choice["delta"] for choice in event["choices"])


class Peer(ABC):
    package: ClassVar[str]
    parsers: ClassVar[dict[str, Parsers]]

    @property
    def version(self) -> str:
        return importlib.metadata.version(self.package)

    def run_non_streaming(self, job: Job, chunks: list[Chunk]) -> Reply:
        return self._capture_errors(lambda: [self.get_message(job, chunks, "stop")])

    def run_streaming(self, job: Job, chunks: list[Chunk]) -> Reply:
        return self._capture_errors(
            lambda: iter_sse_deltas(self.prepare_stream(job, job.build_steps(chunks, "stop"))())
        )

    def make_job(self, dialect: str, tools: list[Json], *, thinking: bool, in_reasoning: bool) -> Job:
        body: Json = {
            "model": "stand-in",
            "messages": [{"role": "user", "content": "Go."}],
            "chat_template_kwargs": {"enable_thinking": thinking, "thinking": thinking},
            "tools": tools,
        }
        prompt = families.get_prompt_suffix(in_reasoning)
        return Job(
            dialect=dialect,
            tool_parser=self.parsers[dialect].tool,
            reasoning_parser=self.parsers[dialect].reasoning,
            thinking=thinking,
            in_reasoning=in_reasoning,
            body=body,
            prompt=prompt,
            prompt_ids=families.encode_text(dialect, prompt),
            tokenizer=families.get_tokenizer(dialect),
        )

    @staticmethod
    def _capture_errors(run: Callable[[], Iterable[Json]]) -> Reply:
        try:
            return aggregate_deltas(run())
        except Exception as error:  # a peer that raises is a result, not a harness failure
            return Reply(content="", reasoning="", calls=[], error=f"{type(error).__name__}: {error}"[:200])

    @abstractmethod
    def get_message(self, job: Job, chunks: list[Chunk], end: End) -> Json:
        """Return the assistant message of a non-streaming request."""

    @abstractmethod
    def prepare_stream(self, job: Job, steps: list[Step]) -> Serve:
        """Prepare a streaming Chat request. The returned function parses `steps` and returns the SSE bytes."""

    @abstractmethod
    def make_stream_parser(self, job: Job) -> Feed:
        """Return the streaming parser alone, for timing: no detokenizer and no wire encoding."""

    @abstractmethod
    def make_batch_parser(self, job: Job, chunk: Chunk) -> Callable[[], object]:
        """Return the non-streaming parser alone, for timing."""
