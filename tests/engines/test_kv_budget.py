from contextlib import ExitStack

import pytest

from tailrace.engines.kv_budget import KvBudget


@pytest.fixture
def kv_budget():
    return KvBudget(1000)


@pytest.fixture
def submit_job(kv_budget):
    with ExitStack() as stack:

        def reserve_tokens(tokens, priority=0, is_preemptible=True):
            reservation = stack.enter_context(kv_budget.reserve_tokens(tokens, priority, is_preemptible=is_preemptible))
            kv_budget.try_admit(reservation)
            return reservation

        yield reserve_tokens


def test_single_job_may_use_entire_context(kv_budget, submit_job):
    reservation = submit_job(1000)
    assert reservation.is_running
    assert not kv_budget.should_preempt(reservation)


def test_job_waits_until_prompt_fits(kv_budget, submit_job):
    with kv_budget.reserve_tokens(600, 0) as first:
        kv_budget.try_admit(first)
        second = submit_job(600)
        assert not second.is_running
    assert kv_budget.try_admit(second)


def test_short_jobs_overtake_waiting_job_without_starving_it(submit_job):
    reservations = [submit_job(tokens) for tokens in (300, 700, 200, 200)]
    assert [reservation.is_running for reservation in reservations] == [True, False, True, False]
    assert submit_job(200, priority=-1).is_running


def test_lowest_priority_preemptible_job_is_preempted(kv_budget, submit_job):
    reservations = [submit_job(200, priority=1), submit_job(200), submit_job(200, priority=2, is_preemptible=False)]
    assert not any(map(kv_budget.should_preempt, reservations))
    reservations[1].token_count = 590
    assert list(map(kv_budget.should_preempt, reservations)) == [True, False, False]


def test_job_is_pinned_only_if_all_pinned_jobs_fit_at_full_length():
    budget = KvBudget(1000)
    with budget.reserve_tokens(10, 0, is_preemptible=True) as second:
        with budget.reserve_tokens(10, 0, is_preemptible=True) as first:
            assert [budget.try_pin(first, 700), budget.try_pin(second, 700)] == [True, False]
            assert [first.is_preemptible, second.is_preemptible] == [False, True]
        assert budget.try_pin(second, 700)
