"""Engines that produce a failed first attempt."""

import asyncio
import re
from contextlib import asynccontextmanager

from tailrace.engines.protocol import Capabilities, Step

_TOKEN_PATTERN = re.compile(r"<[^<>\s]*>|\s*\w+|.", re.DOTALL)


class QueueEngine:
    """Plays one queued output for each job, a tag or a word at a time. The last output is played repeatedly."""

    def __init__(self, **capabilities):
        self.capabilities = Capabilities(**capabilities)
        self.queue_outputs()

    def queue_outputs(self, *outputs):
        """Replace the queue. An output is its text, a pair of its text and its end reason, or None to hang."""
        self.outputs, self.jobs, self.open_job_count = list(outputs), [], 0

    @asynccontextmanager
    async def generate(self, job):
        output = self.outputs[min(len(self.jobs), len(self.outputs) - 1)]
        self.jobs.append(job)
        self.open_job_count += 1
        try:
            yield self.play_output(job, *((output, "stop") if isinstance(output, str | None) else output))
        finally:
            self.open_job_count -= 1

    async def play_output(self, job, text, end):
        if text is None:
            yield Step("", 1)
            await asyncio.Event().wait()
        tokens = _TOKEN_PATTERN.findall(text)
        for token in tokens[: job.max_tokens]:
            yield Step(token, 1)
        yield Step(end="length" if len(tokens) > job.max_tokens else end)

    async def aclose(self):
        pass


class InjectingEngine:
    """Plays `injected_output` with the model's own token ids for one job, and passes other jobs to its real engine."""

    def __init__(self, model):
        self.capabilities = model.engine.capabilities
        self.injected_output = None
        self.jobs = []
        self._model = model

    @asynccontextmanager
    async def generate(self, job):
        self.jobs.append(job)
        output, self.injected_output = self.injected_output, None
        if output is None:
            async with self._model.engine.generate(job) as steps:
                yield steps
        else:
            yield self.play_output(output)

    async def play_output(self, text):
        for piece in filter(None, re.split("(<tool_call>)", text)):
            token_ids = self._model.renderer.encode_reply(piece)
            yield Step(piece, len(token_ids), token_ids=token_ids)
        yield Step(end="stop")

    async def aclose(self):
        await self._model.engine.aclose()
