"""Counts the parser's work on long inputs, and prints it as JSON: python -m tests.work_counter DIALECT SIZE

Work is the number of Python lines executed and of characters that regexes scan. Neither depends on the machine. This is
a separate program because regexes must be wrapped before tailrace compiles them. It does not count the copying or
searching that `str` does, or regex backtracking; `benchmarks/scaling.py` times those.
"""

import json
import re
import sys
from collections import Counter

GROWTH_FACTOR = 4
work_counts = Counter()


class CountedRegex:
    def __init__(self, regex):
        self._regex = regex

    def __getattr__(self, name):
        return getattr(self._regex, name)

    def _call_and_count(self, method, text, start=0, stop=sys.maxsize):
        match = getattr(self._regex, method)(text, start, stop)
        if match:
            work_counts["characters"] += match.end() - start
        elif method == "search":
            work_counts["characters"] += min(stop, len(text)) - start
        return match

    def match(self, *arguments):
        return self._call_and_count("match", *arguments)

    def fullmatch(self, *arguments):
        return self._call_and_count("fullmatch", *arguments)

    def search(self, *arguments):
        return self._call_and_count("search", *arguments)

    def finditer(self, text, start=0, stop=sys.maxsize):
        for match in self._regex.finditer(text, start, stop):
            work_counts["characters"] += match.end() - start
            start = match.end()
            yield match
        work_counts["characters"] += min(stop, len(text)) - start

    def findall(self, text, start=0, stop=sys.maxsize):
        work_counts["characters"] += min(stop, len(text)) - start
        return self._regex.findall(text, start, stop)


def instrument_regexes():
    original_compile = re.compile

    def compile_with_counting(*arguments, **options):
        regex = original_compile(*arguments, **options)
        return CountedRegex(regex) if sys._getframe(1).f_globals["__name__"].startswith("tailrace.") else regex

    re.compile = compile_with_counting


def measure_work(parser, text, chunk_size):
    line_count = 0

    def count_line(frame, event, argument):
        nonlocal line_count
        line_count += 1
        return count_line

    work_counts.clear()
    sys.settrace(lambda frame, *_: None if frame.f_globals is globals() else count_line)
    for offset in range(0, len(text), chunk_size):
        parser.feed(text[offset : offset + chunk_size])
    parser.finish()
    sys.settrace(None)
    return {"lines": line_count, "characters": work_counts["characters"]}


def main(name, size):
    instrument_regexes()
    import tailrace
    from benchmarks.scaling import TOOLS, build_input_generators

    dialect = tailrace.get_dialect(name)
    counts = {}
    for kind, make_input in build_input_generators(dialect).items():
        texts = make_input(size), make_input(GROWTH_FACTOR * size)
        for mode, chunk_size in (("streamed", 4), ("whole", sys.maxsize)):
            warm_up = tailrace.Parser(dialect, TOOLS)  # regexes are compiled on first use
            for offset in range(0, len(texts[0]), chunk_size):
                warm_up.feed(texts[0][offset : offset + chunk_size])
            warm_up.finish()
            counts[f"{kind}, {mode}"] = [
                {"size": len(text), **measure_work(tailrace.Parser(dialect, TOOLS), text, chunk_size)} for text in texts
            ]
    print(json.dumps(counts))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
