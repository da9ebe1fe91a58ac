"""Checks that parse time is linear: python benchmarks/scaling.py [DIALECT...]

Each input is parsed at one size and at ten times that size, in four-character chunks and as one chunk. Each result is
the ratio of the two CPU times, so 10 is linear and 100 is quadratic. The exit status is 1 if any exceeds 20.
"""

import gc
import json
import sys
from collections.abc import Callable
from statistics import median
from time import thread_time

import tailrace
from tailrace.dialects.writer import write_reply

BASE_SIZE = 4_000
MAX_RATIO = 20
CODE = 'def gate(level):\n    return {"open": level < 3}\n'
TOOLS = [{"name": "save", "parameters": {"properties": {"body": {"type": "string"}, "data": {"type": "array"}}}}]


def build_input_generators(dialect: tailrace.Dialect) -> dict[str, Callable[[int], str]]:
    def write_call(**arguments: object) -> str:
        return write_reply(dialect, calls=[tailrace.Call("save", json.dumps(arguments))])

    def repeat_to_size(unit: str, size: int) -> str:
        return unit * (size // len(unit))

    def nest_calls(depth: int) -> str:
        return f"{before * depth}B{end_tags * depth}"

    sample = write_call(body="VALUE")
    start_tag, call_header = sample[: sample.index("save")] or "save", sample[: sample.index("body")]
    before, _, end_tags = sample.partition("VALUE")
    nested = write_call(data=[["VALUE"]])
    return {
        "long argument": lambda size: write_call(body=repeat_to_size(CODE, size)),
        "openers": lambda size: repeat_to_size(start_tag, size),
        "heads": lambda size: repeat_to_size(call_header, size),
        "whitespace": lambda size: repeat_to_size(" \n", size).join([start_tag, call_header, sample, "x"]),
        "nesting": lambda size: nested[: nested.index("VALUE")].rstrip('"') + repeat_to_size("[", size),
        "calls": lambda size: repeat_to_size(sample, size),
        "quoted openers": lambda size: write_call(body=f"A {repeat_to_size(call_header, size)} Z"),
        "nested calls": lambda size: write_call(body=f"A {nest_calls(size // len(sample))} Z"),
        "quoted calls": lambda size: write_call(body=f"A {repeat_to_size(sample + ' and ', size)} Z"),
        "quoted closers": lambda size: write_call(body=f"A {repeat_to_size(end_tags + ' ', size)} Z"),
        "calls that quote": lambda size: repeat_to_size(write_call(body=f"A {sample} Z"), size),
        "calls and prose": lambda size: repeat_to_size(sample + " So. ", size),
        "code spans": lambda size: repeat_to_size("`a` ```\n", size) + sample,
    }


def measure_parse_seconds(dialect: tailrace.Dialect, text: str, step: int) -> float:
    chunks = [text[offset : offset + step] for offset in range(0, len(text), step)]
    best = float("inf")
    for _ in range(3):
        parser = tailrace.Parser(dialect, TOOLS)
        start = thread_time()
        for chunk in chunks:
            parser.feed(chunk)
        parser.finish()
        best = min(best, thread_time() - start)
    return best


def main() -> int:
    gc.disable()  # a collection would skew only one of the two sizes
    ratios: dict[tuple[str, str], dict[str, float]] = {}
    for dialect in [tailrace.get_dialect(name) for name in sys.argv[1:]] or tailrace.all_dialects():
        for kind, generate_input in build_input_generators(dialect).items():
            small, large = generate_input(BASE_SIZE), generate_input(10 * BASE_SIZE)
            for mode, step in (("streamed", 4), ("whole", len(large))):
                ratio = measure_parse_seconds(dialect, large, step) / measure_parse_seconds(dialect, small, step)
                ratios.setdefault((kind, mode), {})[dialect.name] = ratio
        gc.collect()
    print(f"{'input':<18}{'mode':<10}{'median':>7}{'worst':>7}")
    for (kind, mode), by_dialect in ratios.items():
        worst = max(by_dialect, key=by_dialect.__getitem__)
        print(f"{kind:<18}{mode:<10}{median(by_dialect.values()):>7.1f}{by_dialect[worst]:>7.1f}  {worst}")
    return int(any(ratio > MAX_RATIO for by_dialect in ratios.values() for ratio in by_dialect.values()))


if __name__ == "__main__":
    sys.exit(main())
