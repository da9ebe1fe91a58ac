"""Times one parser, for compare.py: python speed.py PEER

Streaming results are microseconds of thread CPU time per token, one token per step: once from the token's text to the
bytes of its Chat event, and once for the parser alone. Detokenization, and constructing the request and the parser, are
not timed. Non-streaming results are MB/s. Each is the best of up to five runs.
"""

from __future__ import annotations

import gc
import json
import random
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from time import thread_time

import adapters
import families
from adapters.base import Job, Peer, Reply, Step
from families import Chunk
from render import TOOLS, Calls, render_reply

STREAMING = ("prose2k", "think2k", "arg2k", "calls20")
NON_STREAMING = ("arg20k", "calls20")
TIME_BUDGET_SECONDS = 0.5  # CPU seconds, after which no further run is started
_VOCABULARY = """the river turns a wheel below the mill and water leaves by a narrow channel while
each gate keeps its level through spring when snow melts on high ground"""
WORDS = _VOCABULARY.split()
LAST_LINE = "# THE END"


@dataclass(frozen=True)
class Workload:
    in_reasoning: bool
    reasoning: str
    content: str
    calls: Calls
    tokens: list[Chunk]


def generate_sentence(rng: random.Random) -> str:
    return " ".join(rng.choices(WORDS, k=rng.randint(8, 18))).capitalize() + rng.choice((". ", ". ", ".\n\n"))


def generate_code(rng: random.Random) -> str:
    a, b, c = rng.sample(WORDS, 3)
    return (
        f'def {a}_{b}({c}):\n    if {c} < {rng.randint(1, 99)}:\n        return {{"{a}": [{c}]}}\n    return None\n\n'
    )


def generate_filler(dialect: str, generate_piece: Callable[[random.Random], str], size: int) -> str:
    rng = random.Random(size)
    tokens = families.split_into_chunks(dialect, "".join(generate_piece(rng) for _ in range(size // 8)))
    return families.merge_chunks(tokens[:size]).text.strip()


@cache
def build_workload(dialect: str, name: str) -> Workload:
    size = 20_000 if name.endswith("20k") else 2_000
    reasoning = content = ""
    calls: Calls = []
    if name.startswith("prose"):
        content = generate_filler(dialect, generate_sentence, size)
    elif name.startswith("think"):
        reasoning, content = (
            generate_filler(dialect, generate_sentence, size),
            generate_filler(dialect, generate_sentence, 200),
        )
    elif name.startswith("arg"):
        calls = [
            (
                "write_file",
                {"path": "mill.py", "content": f"{generate_filler(dialect, generate_code, size)}\n{LAST_LINE}"},
            )
        ]
    else:
        calls = [("get_weather", {"city": WORDS[n].capitalize(), "days": n}) for n in range(20)]
    text, in_reasoning = render_reply(dialect, reasoning, content, calls)
    return Workload(in_reasoning, reasoning, content, calls, families.split_into_chunks(dialect, text))


def measure_best_seconds(prepare: Callable[[], Callable[[], object]]) -> float:
    durations: list[float] = []
    while len(durations) < 5 and sum(durations) < TIME_BUDGET_SECONDS:
        run, start = prepare(), thread_time()
        run()
        durations.append(thread_time() - start)
    return min(durations)


def prepare_parser_run(peer: Peer, job: Job, steps: list[Step]) -> Callable[[], None]:
    feed = peer.make_stream_parser(job)

    def run() -> None:
        for text, ids, end in steps:
            feed(text, ids, end)

    return run


def is_correct(reply: Reply, load: Workload) -> bool:
    try:
        calls = [(call["name"], json.loads(call["arguments"])) for call in reply["calls"]]
    except ValueError:
        return False
    return (reply["reasoning"].strip(), reply["content"].strip(), calls) == (load.reasoning, load.content, load.calls)


def measure_dialect(peer: Peer, dialect: str) -> dict[str, object]:
    loads = {name: build_workload(dialect, name) for name in {*STREAMING, *NON_STREAMING}}
    jobs = {
        name: peer.make_job(dialect, TOOLS, thinking=bool(load.reasoning), in_reasoning=load.in_reasoning)
        for name, load in loads.items()
    }
    gc.collect()
    gc.freeze()  # keep the collector off the imported libraries' heap
    measurements, incorrect = {}, []
    for name in STREAMING:
        load, job = loads[name], jobs[name]
        steps = job.build_steps(load.tokens, "stop")
        measurements[name] = measure_best_seconds(partial(peer.prepare_stream, job, steps)) / len(steps) * 1e6
        measurements[f"bare {name}"] = (
            measure_best_seconds(partial(prepare_parser_run, peer, job, steps)) / len(steps) * 1e6
        )
        if not is_correct(peer.run_streaming(job, load.tokens), load):
            incorrect.append(name)
    for name in NON_STREAMING:
        load, merged = loads[name], families.merge_chunks(loads[name].tokens)
        seconds = measure_best_seconds(partial(peer.make_batch_parser, jobs[name], merged))
        measurements[f"whole {name}"] = len(merged.text.encode()) / seconds / 1e6
        if not is_correct(peer.run_non_streaming(jobs[name], load.tokens), load):
            incorrect.append(f"whole {name}")
    return {"version": peer.version, "dialect": dialect, "figures": measurements, "wrong": incorrect}


def main() -> None:
    """Measure one dialect per input line, so that the caller can interleave the peers."""
    peer = adapters.load_peer(sys.argv[1])
    for line in sys.stdin:
        dialect = line.strip()
        print("RESULT", json.dumps(measure_dialect(peer, dialect) if dialect in peer.parsers else None), flush=True)


if __name__ == "__main__":
    main()
