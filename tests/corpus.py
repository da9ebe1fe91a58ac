"""Third-party templates, requests and renderings, which the project may read but not redistribute."""

import json
import os
from functools import cache
from pathlib import Path

import pytest

CORPUS = Path(os.environ["TAILRACE_CORPUS"]) if os.environ.get("TAILRACE_CORPUS") else None
needs_corpus = pytest.mark.skipif(CORPUS is None, reason="TAILRACE_CORPUS is not set")

# The minimum size of the corpus. With a smaller one, the tests would pass while covering less.
MIN_FILE_COUNTS = {"templates/*.jinja": 89, "requests/*.json": 62}
MIN_LINE_COUNTS = {
    "templates/INDEX.tsv": 90,
    "cases/rendered.jsonl": 317,
    "cases/outside/ollama.jsonl": 661,
    "cases/outside/jsonschemabench.jsonl": 300,
}

NO_CORPUS_WARNING = (
    f"TAILRACE_CORPUS is not set, so this run left out {MIN_LINE_COUNTS['cases/rendered.jsonl']} replies rendered by "
    f"models' own templates, {MIN_LINE_COUNTS['cases/outside/ollama.jsonl']} cases from Ollama's tests, "
    f"{MIN_LINE_COUNTS['cases/outside/jsonschemabench.jsonl']} schemas of JSONSchemaBench, "
    f"and every test of {MIN_FILE_COUNTS['templates/*.jinja']} chat templates and "
    f"{MIN_FILE_COUNTS['requests/*.json']} captured requests."
)


def find_missing_parts(corpus):
    """Return a message for each part of the `corpus` directory that is below its minimum count."""
    actual_counts = {pattern: len(list(corpus.glob(pattern))) for pattern in MIN_FILE_COUNTS}
    for name in MIN_LINE_COUNTS:
        actual_counts[name] = (corpus / name).read_bytes().count(b"\n") if (corpus / name).is_file() else 0
    expected_counts = MIN_FILE_COUNTS | MIN_LINE_COUNTS
    return [
        f"{part} has {count} of {expected_counts[part]}"
        for part, count in actual_counts.items()
        if count < expected_counts[part]
    ]


def parametrize_corpus_files(pattern, *, sample_step=1):
    """Return test parameters for the files that match `pattern`, or one skip when there is no corpus.

    With `sample_step=3`, CI runs every third file, and the others are marked `exhaustive`.
    """
    if CORPUS is None:
        return [pytest.param(None, marks=needs_corpus)]
    paths = sorted(CORPUS.glob(pattern))
    if not paths:
        raise FileNotFoundError(f"TAILRACE_CORPUS has no {pattern}")
    return [
        pytest.param(path, id=path.stem, marks=[pytest.mark.exhaustive] if index % sample_step else [])
        for index, path in enumerate(paths)
    ]


@cache
def load_corpus_cases(name):
    """Return the cases in `cases/{name}.jsonl`, or an empty list when there is no corpus."""
    if CORPUS is None:
        return []
    with (CORPUS / "cases" / f"{name}.jsonl").open(encoding="utf-8", newline="\n") as lines:
        return [json.loads(line) for line in lines]
