"""Benchmarks tailrace's parser and its peers on the same tokens: `make bench`. Prints the tables and writes the chart.

Each parser runs in its own process. They alternate, one dialect at a time, and each keeps its best round.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

from chart import draw_chart

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
SOURCE = ROOT / "src"
ROUNDS = int(sys.argv[1]) if sys.argv[1:] else 6
DIALECTS = ("hermes", "qwen3-coder", "glm", "deepseek-dsml")
STREAMED = {"prose2k": "Prose", "think2k": "Reasoning", "arg2k": "Long argument", "calls20": "20 short calls"}
TABLES = {
    "From a token to the bytes of its event, in CPU microseconds": STREAMED,
    "The parser alone, in CPU microseconds a token": {f"bare {name}": title for name, title in STREAMED.items()},
    "The parser alone, given the whole reply, in MB/s": {"whole arg20k": "Long argument", "whole calls20": "20 calls"},
}
PARSERS = {  # a name, its adapter, and where tailrace is imported from
    "tailrace, compiled": ("tailrace", ROOT / ".tools" / "peers-compiled"),
    "tailrace": ("tailrace", SOURCE),
    "mlx-lm": ("mlx-lm", SOURCE),
    "transformers": ("transformers", SOURCE),
    "vLLM": ("vllm", SOURCE),
    "SGLang": ("sglang", SOURCE),
}
NO_TELEMETRY_ENV = {"HF_HUB_DISABLE_TELEMETRY": "1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}

Measurements = dict[tuple[str, str], dict[str, float]]  # by side and dialect


def start_peer(adapter: str, path: Path) -> subprocess.Popen[str]:
    command = [sys.executable, str(HERE / "speed.py"), adapter]
    environment = {**os.environ, **NO_TELEMETRY_ENV, "PYTHONPATH": str(path)}
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def request_measurement(process: subprocess.Popen[str], dialect: str) -> dict | None:
    print(dialect, file=process.stdin, flush=True)
    for line in process.stdout:
        if line.startswith("RESULT "):  # some peers print as they load
            return json.loads(line.removeprefix("RESULT "))
    raise SystemExit(f"{process.args[-1]} failed")


def require_compiled_build() -> None:
    """Exit unless the compiled side has extension modules for this Python. Its source would be imported instead."""
    _, directory = PARSERS["tailrace, compiled"]
    if not (module := directory / "tailrace" / "parsing" / f"scanner{EXTENSION_SUFFIXES[0]}").exists():
        raise SystemExit(f"{module} does not exist: run `make .tools/peers-compiled`")


def measure_peers() -> tuple[Measurements, set[tuple[str, str, str]]]:
    processes = {parser_name: start_peer(*source) for parser_name, source in PARSERS.items()}
    best: Measurements = {}
    incorrect = set()
    for round_ in range(ROUNDS):
        for dialect in DIALECTS:
            print(f"round {round_ + 1} of {ROUNDS}: {dialect}", file=sys.stderr)
            for parser_name, process in processes.items():
                if result := request_measurement(process, dialect):
                    best_values = best.setdefault((parser_name, dialect), result["figures"])
                    for column, value in result["figures"].items():
                        best_values[column] = (max if column.startswith("whole") else min)(best_values[column], value)
                    incorrect |= {(parser_name, dialect, column) for column in result["wrong"]}
    for process in processes.values():
        process.communicate()
    return best, incorrect


def main() -> int:
    require_compiled_build()
    best, incorrect = measure_peers()
    for heading, columns in TABLES.items():
        print(f"\n{heading}\n\n| Dialect | Parser | {' | '.join(columns.values())} |\n|{'---|' * (len(columns) + 2)}")
        for (parser_name, dialect), values in best.items():
            cells = [
                f"{values[column]:.3g}{' !' * ((parser_name, dialect, column) in incorrect)}" for column in columns
            ]
            print(f"| {dialect} | {parser_name} | {' | '.join(cells)} |")
    charted = ("prose2k", "arg2k", "calls20")
    panels = {
        STREAMED[name]: {parser_name: best[parser_name, "qwen3-coder"][name] for parser_name in PARSERS}
        for name in charted
    }
    title = "CPU microseconds from a token to the bytes of its event, qwen3-coder. Less is better."
    (ROOT / "docs" / "speed.svg").write_text(draw_chart(title, panels))
    return int(any(parser_name.startswith("tailrace") for parser_name, _, _ in incorrect))


if __name__ == "__main__":
    sys.exit(main())
