"""Chooses the action for a failed attempt, and builds the attempt that follows it."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import replace

from tailrace.backends.protocol import Attempt, Observer, Resumer
from tailrace.backends.recovery.feedback import build_feedback_requests
from tailrace.backends.recovery.policy import RETRY_ACTIONS, Failure, RetryAction
from tailrace.backends.recovery.turn import Turn
from tailrace.backends.request import Request
from tailrace.models.model import Defaults
from tailrace.parsing.reply import Call

type PendingAttempt = AbstractAsyncContextManager[Attempt]
type GenerateAttempt = Callable[[Request, Observer | None], PendingAttempt]

_SEED_STEP = 1_000_003  # far from the seeds of the request's other choices
_TOKEN_LIMIT_FIELDS = ("max_completion_tokens", "max_tokens")


def get_max_retries(request: Request, defaults: Defaults) -> int:
    """Return the retry limit. A trainer needs what the model sampled, so it gets retries only on request."""
    body = request.chat_body or {}
    if body.get("n") not in (None, 1):  # a proxied stream has events only for its first choice
        return 0
    if request.max_retries is not None:
        return min(request.max_retries, defaults.max_retries)
    needs_sampled_tokens = request.needs_token_log or body.get("logprobs") or body.get("return_token_ids")
    return 0 if needs_sampled_tokens or defaults.history_bytes else defaults.max_retries


class RetryPlanner:
    """Tracks the retries of one turn, and the conversation and token limit that they leave for the next one."""

    def __init__(
        self, generate_attempt: GenerateAttempt, turn: Turn, observer: Observer | None, defaults: Defaults
    ) -> None:
        self.actions: list[RetryAction] = []  # one for each retry that has started
        self._generate_attempt = generate_attempt
        self._turn = turn
        self._observer = observer
        self._defaults = defaults
        self._request = turn.request  # with the feedback so far
        self._unreported_text = ""  # valid output that `_request` does not have yet
        self._unreported_calls: list[Call] = []
        self._sent_token_count = 0

    @property
    def has_retries(self) -> bool:
        return len(self.actions) < get_max_retries(self._turn.request, self._defaults)

    def create_first_attempt(self) -> PendingAttempt:
        return self._generate_attempt(self._request, self._observer)

    def add_valid_output(self, text: str, calls: list[Call], sent_token_count: int) -> None:
        """Add what an attempt produced before its failure. Only what was sent counts towards the client's limit."""
        self._unreported_text += text
        self._unreported_calls += calls
        self._sent_token_count += sent_token_count

    async def iter_retries(
        self, failure: Failure, resumer: Resumer | None
    ) -> AsyncIterator[tuple[RetryAction, PendingAttempt]]:
        """Yield each action that applies to `failure`, best first, with its attempt, which has not started."""
        for action in RETRY_ACTIONS[failure.kind] if self._can_retry(failure) else ():
            if action == "feedback":
                text, calls = self._unreported_text, self._unreported_calls
                self._unreported_text, self._unreported_calls = "", []
                for request in build_feedback_requests(self._request, self._turn, failure, text, calls):
                    self._request = request
                    yield action, self._generate_attempt(self._build_request(), self._observer)
            elif attempt := await self._create_retry(action, failure, resumer):
                yield action, attempt

    def _can_retry(self, failure: Failure) -> bool:
        turn, request = self._turn, self._request
        if turn.has_sent_text and request.has_answer_format:  # more text would not match the format
            return False
        if failure.kind == "invalid_output" and request.conversation.tools and not turn.checks_calls:
            return False  # a live call may have been sent
        return self.has_retries and turn.can_call and self._get_remaining_tokens() != 0

    async def _create_retry(
        self, action: RetryAction, failure: Failure, resumer: Resumer | None
    ) -> PendingAttempt | None:
        if action in self.actions and failure.kind != "reasoning_limit":
            return None
        if action == "resample":
            # A new sample starts from the beginning, so it could contradict sent text or vary a sent call.
            is_useful = not (self._is_greedy(resumer) or self._turn.has_sent_text or self._turn.sent_calls)
            return self._generate_attempt(self._build_request(), self._observer) if is_useful else None
        if resumer and action == "close_reasoning":
            return await resumer.close_reasoning(self._get_remaining_tokens(), self._observer)
        call, later_names = failure.call, failure.later_tool_names
        if resumer and call and later_names <= {call.name}:  # the grammar would forbid a call to another tool
            return await resumer.rewind_call(
                call.name, self._get_remaining_tokens(), self._observer, has_later_calls=bool(later_names)
            )
        return None

    def _get_remaining_tokens(self) -> int | None:
        request = self._turn.request
        limit = next(filter(None, map((request.chat_body or {}).get, _TOKEN_LIMIT_FIELDS)), request.max_tokens)
        return max(limit - self._sent_token_count, 0) if type(limit) is int and limit > 0 else None

    def _get_sampling(self) -> dict[str, object]:
        request = self._turn.request
        proxied_values = {name: value for name, value in (request.chat_body or {}).items() if value is not None}
        return {**self._defaults.sampling, **request.sampling, **proxied_values}

    def _is_greedy(self, resumer: Resumer | None) -> bool:
        sampling = self._get_sampling()
        return resumer.is_greedy if resumer else sampling.get("temperature") == 0 or sampling.get("top_k") == 1

    def _build_request(self) -> Request:
        """Return the current request with the remaining token limit, and with another seed if it has one."""
        request, seed, max_tokens = self._request, self._get_sampling().get("seed"), self._get_remaining_tokens()
        overrides = {"seed": (seed + _SEED_STEP * (len(self.actions) + 1)) % 2**31} if type(seed) is int else {}
        if body := request.chat_body:
            limits = {name: max_tokens for name in _TOKEN_LIMIT_FIELDS if max_tokens and body.get(name)}
            return replace(request, chat_body={**body, **overrides, **limits})
        return replace(request, sampling={**request.sampling, **overrides}, max_tokens=max_tokens)
