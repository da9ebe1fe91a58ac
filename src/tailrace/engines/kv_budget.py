"""Admission control for jobs that share one context's KV cache. It counts tokens, and is independent of any engine.

Output length is unknown in advance, and most requests allow the whole context. So a job reserves only its current
tokens, and is admitted if they fit alongside those of the running jobs. A single job is always admitted.

    context     [................................]
    running     [AAAAAAAAAAAA BBBBBB             ]
    waiting      CCCCCCCCCCCCCCCCCC                  does not fit until A or B ends
    arriving     DD                                  is admitted, since it does not delay C

Outputs then grow. An engine with a fixed-size KV cache calls `should_preempt` after each token.
"""

from bisect import insort
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import inf
from threading import Lock

_ADMISSION_THRESHOLD = 15 / 16  # of the context; the hysteresis stops a preempted job restarting at once
_PREEMPTION_THRESHOLD = 31 / 32  # the engine runs a few tokens ahead of our count


@dataclass(slots=True, eq=False)
class KvReservation:
    token_count: int  # updated by the job that owns it
    priority: int
    is_preemptible: bool
    is_running: bool = False
    pinned_token_count: int = 0  # the most tokens that it can reach, once `try_pin` has succeeded


class KvBudget:
    """A thread-safe token budget. With `token_capacity=None`, every job is admitted."""

    def __init__(self, token_capacity: int | None = None) -> None:
        self._capacity = token_capacity or inf
        self._reservations: list[KvReservation] = []  # in order of priority, then of arrival
        self._lock = Lock()

    @contextmanager
    def reserve_tokens(
        self, token_count: int, priority: int, *, is_preemptible: bool = False
    ) -> Iterator[KvReservation]:
        reservation = KvReservation(token_count, priority, is_preemptible)
        with self._lock:
            insort(self._reservations, reservation, key=lambda entry: entry.priority)
        try:
            yield reservation
        finally:
            with self._lock:
                self._reservations.remove(reservation)

    def try_admit(self, reservation: KvReservation) -> bool:
        """Admit the job if it fits. It overtakes a waiting job only if that one still fits once earlier jobs end."""
        with self._lock:
            preceding_reservations = self._reservations[: self._reservations.index(reservation)]
            bypassed_indices = (index for index, other in enumerate(preceding_reservations) if not other.is_running)
            groups = [
                _filter_running(self._reservations),
                *(
                    [preceding_reservations[index], *_filter_running(self._reservations[index:])]
                    for index in bypassed_indices
                ),
            ]
            limit = self._capacity * _ADMISSION_THRESHOLD - reservation.token_count
            reservation.is_running = all(not group or _sum_tokens(group) <= limit for group in groups)
            return reservation.is_running

    def try_pin(self, reservation: KvReservation, max_token_count: int) -> bool:
        """Exempt the job from preemption if all pinned jobs fit at their maximum lengths. One job always fits."""
        with self._lock:
            if not reservation.pinned_token_count:
                pinned_tokens = sum(other.pinned_token_count for other in self._reservations)
                if not pinned_tokens or pinned_tokens + max_token_count <= self._capacity * _ADMISSION_THRESHOLD:
                    reservation.pinned_token_count, reservation.is_preemptible = max_token_count, False
            return bool(reservation.pinned_token_count)

    def should_preempt(self, reservation: KvReservation) -> bool:
        """Return whether the context is nearly full and this is the last preemptible job (or the last, if none is)."""
        with self._lock:
            running = _filter_running(self._reservations)
            if len(running) < 2 or _sum_tokens(running) <= self._capacity * _PREEMPTION_THRESHOLD:
                return False
            return reservation is ([entry for entry in running if entry.is_preemptible] or running)[-1]


def _filter_running(reservations: list[KvReservation]) -> list[KvReservation]:
    return [reservation for reservation in reservations if reservation.is_running]


def _sum_tokens(reservations: list[KvReservation]) -> int:
    return sum(reservation.token_count for reservation in reservations)
