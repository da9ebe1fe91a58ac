"""Test selection options, and fixtures shared between directories."""

import logging
import os
from collections import Counter
from pathlib import Path

import pytest

from tests.corpus import CORPUS, NO_CORPUS_WARNING, find_missing_parts

pytest.register_assert_rewrite("tests.contract.suite")  # so that its failures show their values

os.environ["HF_HUB_ETAG_TIMEOUT"] = "600"  # some tests call the Hub's client directly, which overflows on huge values

PARSER_TESTS = Path(__file__).parent / "parsing"
QUICK_MIN_CASES, QUICK_STEP = 30, 11


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="run every case of each sweep instead of a sample")
    parser.addoption("--quick", action="store_true", help=f"sample the tests that have {QUICK_MIN_CASES} or more cases")


def pytest_configure():
    if CORPUS and (missing := find_missing_parts(CORPUS)):
        raise pytest.UsageError(f"TAILRACE_CORPUS names {CORPUS}, which is incomplete: {'; '.join(missing)}")


@pytest.hookimpl(tryfirst=True)  # before `-m` reads the marks
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.path.is_relative_to(PARSER_TESTS) and not item.get_closest_marker("sweep"):
            item.add_marker("covered")
    selected = [item for item in items if config.getoption("--exhaustive") or not item.get_closest_marker("exhaustive")]
    if config.getoption("--quick"):
        selected = list(sample_test_cases(selected))
    config.hook.pytest_deselected(items=list(set(items) - set(selected)))
    items[:] = selected


def sample_test_cases(items):
    counts, seen = Counter(item.function for item in items), Counter()
    for item in items:
        if counts[item.function] < QUICK_MIN_CASES or seen[item.function] % QUICK_STEP == 0:
            yield item
        seen[item.function] += 1


def pytest_terminal_summary(terminalreporter):
    if CORPUS is None:
        terminalreporter.write_line(NO_CORPUS_WARNING, yellow=True, bold=True)


@pytest.fixture(autouse=True)
def _restore_logging():
    """Restore the loggers, which a test that runs `tailrace serve` in this process reconfigures."""
    loggers = [logging.getLogger(name) for name in ("tailrace", "uvicorn", "asyncio", "py.warnings")]
    before = [(logger.level, list(logger.handlers)) for logger in loggers]
    yield
    for logger, (level, handlers) in zip(loggers, before, strict=True):
        if logger.handlers != handlers:
            logger.handlers = handlers
            logger.setLevel(level)


@pytest.fixture
def anyio_backend():
    return "asyncio"
