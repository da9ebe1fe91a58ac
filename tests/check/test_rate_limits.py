"""Retries after a rate limit, and the estimate of the remaining time."""

import itertools
import time
from email.utils import formatdate

import pytest

from tailrace.check.client import CheckClient
from tailrace.check.probe_types import READ_PROMPT, ProbeRequest
from tailrace.check.progress import TimeEstimator
from tailrace.check.run import CheckProgress
from tailrace.check.transport import CheckAbortedError, RateLimitPolicy, parse_retry_after
from tailrace.cli import main
from tests.check.servers import run_proxy

NOON = "Fri, 25 Dec 2026 12:00:00 GMT"


@pytest.mark.parametrize(
    ("header", "seconds"),
    [
        ("7", 7),
        ("0.2", 1),
        ("Fri, 25 Dec 2026 12:00:20 GMT", 20),
        ("Friday, 25-Dec-26 12:00:20 GMT", 20),
        ("Fri Dec 25 12:00:20 2026 GMT", 20),
        ("Fri Dec 25 12:00:20 2026", 20),
        *((nonsense, None) for nonsense in ("", "soon", "nan", "inf", "Fri, 25 Dec 99999 12:00:20 GMT")),
    ],
)
def test_retry_after_is_seconds_or_date_relative_to_server_clock(header, seconds):
    assert parse_retry_after(header, NOON) == seconds


def test_retry_after_uses_local_clock_without_date_header():
    assert 0 < parse_retry_after(formatdate(time.time() + 600, usegmt=True), "") <= 600


def inject_rate_limit(times, status, header):
    counter = itertools.count()

    def mutate(exchange):
        if next(counter) < times:
            exchange.reject_request(status, "slow down")
            exchange.reply_headers = {"Retry-After": header} if header else {}

    return mutate


def send_with_retries(url, delays):
    client = CheckClient(url, retry_policy=RateLimitPolicy(100, lambda seconds, error_message: delays.append(seconds)))
    return client.send_request(ProbeRequest(READ_PROMPT, 200), stream=True)


@pytest.mark.parametrize(
    ("status", "header", "expected"),
    [(429, "7", [7] * 3), (429, "0", [1] * 3), (429, "", [1, 2, 4]), (503, "2", [2] * 3)],
)
def test_rate_limited_request_is_retried(plain_url, status, header, expected):
    with run_proxy(plain_url, inject_rate_limit(3, status, header)) as url:
        assert send_with_retries(url, delays := []).calls
    assert delays == expected


@pytest.mark.parametrize(("header", "expected"), [("40", [40, 40]), ("3600", []), ("", [1, 2, 4, 8, 16, 30, 30])])
def test_total_retry_wait_is_limited(plain_url, header, expected):
    delays = []
    with (
        run_proxy(plain_url, inject_rate_limit(99, 429, header)) as url,
        pytest.raises(CheckAbortedError, match=r"slow down.*--max-wait"),
    ):
        send_with_retries(url, delays)
    assert delays == expected


def test_command_reports_retry_wait(plain_url, capsys):
    with run_proxy(plain_url, inject_rate_limit(1, 429, "1")) as url:
        assert main(["check", url, "--quick"]) == 0
    assert "Waiting 1 s, since the server answered HTTP 429" in capsys.readouterr().err


def test_time_estimate_follows_request_rate_and_excludes_model_load():
    estimator = TimeEstimator(iter([0, 500, 510, 520, 570, 9999]).__next__)
    first, second = CheckProgress("a", 0, 2, 0, 15), CheckProgress("b", 1, 2, 3, 12)
    estimates = [estimator.update_estimate(stage) for stage in [first] * 3 + [second] * 3]
    assert estimates == ["", "", "", "about 2 min left", "about 70 s left", "about 5 s left"]
