"""Runs unmodified pi on the real model. Pass `-s` to see cached token counts with and without `--exact-history`."""

from contextlib import asynccontextmanager
from dataclasses import replace
from itertools import groupby

import pytest

from tailrace.backends.raw.backend import RawBackend
from tailrace.models.config import DEMO_MODEL, InProcessRuntime, ModelSource
from tailrace.models.model import Defaults
from tailrace.server.app import create_app
from tailrace.server.http_server import serve_in_background
from tests.agent_config.agent_runner import PI, run_agent
from tests.gguf_models import fetch_gguf_model

pytestmark = [pytest.mark.heavy, pytest.mark.model]

TASK = "Use the read tool on next.txt. Then use the read tool on the file that it names."
MAX_TURNS, MAX_TOKENS = 3, 40
BRIEF_PI = replace(PI, arguments=f"{PI.arguments} --tools read --system-prompt 'You read files.'")  # for a CPU


class RecordingEngine:
    """Records each job's prompt, sampled ids and cached token count, and ends the run after `MAX_TURNS` turns."""

    def __init__(self, engine):
        self._engine, self.turns = engine, []

    @asynccontextmanager
    async def generate(self, job):
        limit = MAX_TOKENS if len(self.turns) + 1 < MAX_TURNS else 1
        self.turns.append(turn := {"prompt": job.input.token_ids, "reply": [], "cached": 0})
        async with self._engine.generate(replace(job, max_tokens=limit)) as steps:
            yield self._record_steps(steps, turn)

    async def _record_steps(self, steps, turn):
        async for step in steps:
            turn["reply"] += step.token_ids
            turn["cached"] += step.cached_tokens
            yield step

    async def aclose(self):
        pass

    def count_prefix_mismatches(self):
        pairs = zip(self.turns, self.turns[1:], strict=False)
        sequences = ((earlier["prompt"] + earlier["reply"], later["prompt"]) for earlier, later in pairs)
        return sum(prompt[: len(sequence)] != sequence for sequence, prompt in sequences)


def run_recorded_agent(model, directory):
    engine = RecordingEngine(model.engine)
    with serve_in_background(create_app(RawBackend(replace(model, engine=engine)))) as url:
        finished = run_agent(BRIEF_PI, url, directory, TASK)
    assert len(engine.turns) > 1, finished.stdout
    cache_ratios = [f"{turn['cached']} of {len(turn['prompt'])} (+{len(turn['reply'])})" for turn in engine.turns]
    print(f"exact history: {model.history is not None}, cached: {', '.join(cache_ratios)}")
    return engine


def test_agent_run_is_one_token_sequence(tmp_path):
    (directory := tmp_path / "work").mkdir()
    (directory / "next.txt").write_text("tides.txt\n")
    (directory / "tides.txt").write_text("High tide is at 06:12.\n")
    defaults = Defaults({"temperature": 0}, history_bytes=2**24)
    model = ModelSource(str(fetch_gguf_model()), InProcessRuntime(), defaults, context_length=16_384).load()
    exact = run_recorded_agent(model, directory)
    assert exact.count_prefix_mismatches() == 0
    for earlier, later in zip(exact.turns, exact.turns[1:], strict=False):
        assert later["cached"] >= len(earlier["prompt"]) + len(earlier["reply"]) - 1  # the end token is not cached
    run_recorded_agent(replace(model, history=None), directory)


def test_the_example_collects_a_rollout():
    from examples.rollout import collect_rollout  # it imports torch

    rollout = collect_rollout(DEMO_MODEL, "When is high tide at Oban?")
    turns = [is_generated for is_generated, _ in groupby(rollout.mask)]
    assert turns == [False, True, False, True]
    assert all(
        (logprob < 0) <= is_generated for logprob, is_generated in zip(rollout.logprobs, rollout.mask, strict=True)
    )
