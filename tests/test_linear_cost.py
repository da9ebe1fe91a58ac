"""Parsing takes linear time, shown by counting work and never by timing it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import tailrace

# One dialect for each body type and framing.
SAMPLE_DIALECTS = {"hermes", "mistral", "harmony", "qwen3-coder", "glm", "minimax-m3", "gemma4", "pythonic"}
DIALECTS = [
    pytest.param(dialect.name, marks=[] if dialect.name in SAMPLE_DIALECTS else [pytest.mark.exhaustive])
    for dialect in tailrace.all_dialects()
]
# On four times the input, the work for each character stays the same if linear, and is 4 times if quadratic.
MAX_GROWTH_RATIO = 1.5


def find_superlinear_cases(dialect, size):
    command = [sys.executable, "-m", "tests.work_counter", dialect, str(size)]
    counts = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[1]))
    small, _ = counts["calls, streamed"]
    assert min(small["lines"], small["characters"]) > small["size"] / 10, "the counters see nothing"
    growth = {
        f"{kind}, {unit}": (large[unit] / large["size"]) / (max(small[unit], 1) / small["size"])
        for kind, (small, large) in counts.items()
        for unit in ("lines", "characters")
    }
    return {kind: ratio for kind, ratio in growth.items() if ratio > MAX_GROWTH_RATIO}


@pytest.mark.sweep
@pytest.mark.parametrize("dialect", DIALECTS)
def test_work_per_character_is_constant(dialect):
    # Work per character may grow until the reply exceeds the bounded lookahead, so a failure is retried larger.
    if find_superlinear_cases(dialect, 1_500):
        assert find_superlinear_cases(dialect, 6_000) == {}
