"""Compares per-token parse time with an earlier commit: python benchmarks/compare_commits.py COMMIT

Both parsers are loaded in one process and run alternately. Each result is the ratio of their best CPU times, new / old.
"""

import importlib
import json
import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from time import thread_time
from types import ModuleType

ROOT = Path(__file__).parents[1]
ROUNDS = 40
DIALECTS = ("hermes", "qwen3-coder", "glm", "gemma4", "harmony", "muse")
TOKEN = re.compile(r"<[^<>\n]{1,30}>| ?\w+| ?[^\w\s<]{1,2}\n*|\s+(?!\S)|\s|<")
WORDS = re.findall(r"\w+", "the river turns a wheel below the mill and water leaves by a narrow channel")
CODE = 'def gate(level):\n    if level < 3:\n        return {"open": [level]}\n    return None\n\n'
TYPES = {"path": {"type": "string"}, "text": {"type": "string"}, "days": {"type": "integer"}}
TOOLS = [{"name": "save", "parameters": {"properties": TYPES}}]


def import_tailrace(source: Path) -> ModuleType:
    for name in [name for name in sys.modules if name.partition(".")[0] == "tailrace"]:
        del sys.modules[name]
    sys.path.insert(0, str(source))
    return importlib.import_module("tailrace")


def build_replies(tailrace: ModuleType, name: str) -> dict[str, str]:
    write, rng = importlib.import_module("tailrace.dialects.writer").write_reply, random.Random(1)
    sentences = [" ".join(rng.choices(WORDS, k=12)).capitalize() + rng.choice((". ", ".\n\n")) for _ in range(160)]
    short_calls = [tailrace.Call("save", json.dumps({"path": "Oban", "days": days})) for days in range(20)]
    parts = {
        "Prose": {"content": "".join(sentences)},
        "Prose with a code span in each sentence": {"content": "`gate` ".join(sentences)},
        "Reasoning": {"reasoning": "".join(sentences)},
        "Long argument": {"calls": [tailrace.Call("save", json.dumps({"path": "a.py", "text": CODE * 80}))]},
        "20 short calls": {"calls": short_calls},
    }
    return {kind: write(tailrace.get_dialect(name), **fields) for kind, fields in parts.items()}


def measure_parse_seconds(tailrace: ModuleType, name: str, tokens: list[str]) -> float:
    parser, start = tailrace.Parser(name, TOOLS), thread_time()
    for token in tokens:
        parser.feed(token)
    parser.finish()
    return thread_time() - start


def main(commit: str) -> None:
    with tempfile.TemporaryDirectory() as directory:
        archive = subprocess.run(["git", "archive", commit, "src"], cwd=ROOT, capture_output=True, check=True)
        subprocess.run(["tar", "-x", "-C", directory], input=archive.stdout, check=True)
        baseline, current = import_tailrace(Path(directory) / "src"), import_tailrace(ROOT / "src")
    print("| Dialect |", " | ".join(build_replies(current, DIALECTS[0])), "|")
    for name in DIALECTS:
        ratios = []
        for tokens in map(TOKEN.findall, build_replies(current, name).values()):
            rounds = [
                (measure_parse_seconds(current, name, tokens), measure_parse_seconds(baseline, name, tokens))
                for _ in range(ROUNDS)
            ]
            ratios.append(min(new for new, _ in rounds) / min(old for _, old in rounds))
        print(f"| {name} |", " | ".join(f"{ratio:.2f}" for ratio in ratios), "|")


if __name__ == "__main__":
    main(*sys.argv[1:])
