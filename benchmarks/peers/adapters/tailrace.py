"""tailrace, from wherever PYTHONPATH finds it."""

import json
from collections.abc import Callable
from types import SimpleNamespace
from typing import ClassVar

import families
from families import Chunk

from adapters.base import End, Feed, Job, Json, Parsers, Peer, Serve, Step
from tailrace import Parser, get_dialect
from tailrace.apis.delta_encoder import create_stream_encoder
from tailrace.apis.handlers import ChatHandler
from tailrace.apis.protocol import HandlerContext, ResponseEncoder
from tailrace.backends.generation_state import GenerationState
from tailrace.backends.usage import Usage


class Tailrace(Peer):
    """The parser, and the encoder of the server's Chat route."""

    package = "tailrace"
    version = ""  # imported from PYTHONPATH, not installed
    parsers: ClassVar = {dialect: Parsers(dialect) for dialect in families.MARKERS}

    @staticmethod
    def _make_encoder(job: Job) -> ResponseEncoder:
        backend = SimpleNamespace(name="m", accepts_model_name=lambda name: False, dialect=get_dialect(job.dialect))
        context = HandlerContext(store=SimpleNamespace())  # Chat uses no store, and a real one needs SQLAlchemy
        return ChatHandler(json.dumps(job.body).encode(), context).create_encoder(backend)

    def get_message(self, job: Job, chunks: list[Chunk], end: End) -> Json:
        events = self.make_stream_parser(job)(families.merge_chunks(chunks).text, [], end)
        return json.loads(self._make_encoder(job).encode_response(events, GenerationState(Usage(1))))["choices"][0][
            "message"
        ]

    def prepare_stream(self, job: Job, steps: list[Step]) -> Serve:
        feed, encode = (
            self.make_stream_parser(job),
            create_stream_encoder(self._make_encoder(job), GenerationState(Usage(1))),
        )
        return lambda: b"".join([encode(events) for text, ids, end in steps if (events := feed(text, ids, end))])

    def make_stream_parser(self, job: Job) -> Feed:
        parser = Parser(job.dialect, job.body["tools"], in_reasoning=job.in_reasoning)

        def feed(text: str, ids: list[int], end: End | None) -> object:
            events = parser.feed(text)
            return [*events, *parser.finish(end)] if end else events

        return feed

    def make_batch_parser(self, job: Job, chunk: Chunk) -> Callable[[], object]:
        feed = self.make_stream_parser(job)
        return lambda: feed(chunk.text, [], "stop")
