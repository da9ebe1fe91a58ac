"""Runs the attempts of one turn, and presents them as one generation."""

import logging
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing
from types import TracebackType
from typing import Self, cast

from tailrace.backends.generation_state import GenerationState
from tailrace.backends.protocol import Attempt, AttemptResult, Generation, Observer
from tailrace.backends.recovery.chat_chunks import ChunkRewriter
from tailrace.backends.recovery.placeholder import SYNTAX_ERROR, TRUNCATION_ERROR, add_placeholder_call
from tailrace.backends.recovery.policy import Failure, RetryAction
from tailrace.backends.recovery.reasoning import ReasoningMonitor
from tailrace.backends.recovery.reply_filter import ReplyFilter, TextMode
from tailrace.backends.recovery.retries import GenerateAttempt, RetryPlanner, get_max_retries
from tailrace.backends.recovery.turn import Turn
from tailrace.backends.request import Request
from tailrace.errors import InvalidOutputError, RecoveryError, RequestError
from tailrace.models.model import Defaults
from tailrace.parsing.dialect import Dialect
from tailrace.parsing.events import CallArguments, Event, Finish, Notice, Reasoning, Text

logger = logging.getLogger(__name__)

_CHARACTERS_PER_TOKEN = 3  # a low estimate, for an upstream that has not reported its usage yet


def generate_with_recovery(
    generate_attempt: GenerateAttempt, request: Request, observer: Observer | None, defaults: Defaults, dialect: Dialect
) -> AbstractAsyncContextManager[Generation]:
    """Start a generation that recovers from failures, or a plain one if the request allows no retries."""
    if not get_max_retries(request, defaults):
        return generate_attempt(request, observer)
    can_call = bool(request.conversation.tools) and (request.chat_body or {}).get("tool_choice") != "none"
    turn = Turn(request, dialect, checks_calls=can_call and (request.calls or defaults.calls) == "whole")
    return RecoveringGeneration(turn, RetryPlanner(generate_attempt, turn, observer, defaults), observer)


class RecoveringGeneration:
    """A `Generation` whose state spans its attempts. Only one attempt holds the engine at a time."""

    state: GenerationState

    def __init__(self, turn: Turn, planner: RetryPlanner, observer: Observer | None) -> None:
        self._turn = turn
        self._planner = planner
        self._observer = observer
        self._attempt_stack = AsyncExitStack()
        self._earlier_token_counts = (0, 0)  # completion and reasoning tokens of the finished attempts
        self._buffers_answer = False
        self._sends_answer_only = False  # of the current attempt

    @property
    def first_token_at(self) -> float | None:
        return self._first_attempt.first_token_at

    async def __aenter__(self) -> Self:
        attempt = await self._attempt_stack.enter_async_context(self._planner.create_first_attempt())
        self._first_attempt = self._attempt = attempt
        self.state = GenerationState(attempt.state.usage, attempt.state.token_log, attempt.state.metadata)
        self._rewriter = ChunkRewriter(self.state, self._turn) if self._turn.request.chat_body else None
        return self

    async def __aexit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool | None:
        return await self._attempt_stack.__aexit__(error_type, error, traceback)

    async def __aiter__(self) -> AsyncIterator[list[Event]]:
        # The loop over an attempt is inline, because each nested generator adds to the cost of every token.
        rewriter = self._rewriter
        while True:
            attempt, is_retry = self._attempt, bool(self._planner.actions)
            async with aclosing(cast("AsyncGenerator[list[Event], None]", aiter(attempt))) as batches:
                events = await anext(batches)  # the request's notices
                reply, monitor = self._create_filter(events), self._create_monitor()
                if not is_retry:
                    if rewriter:  # its first chunks belong to the next events
                        rewriter.write_events([], events, events)
                    yield events
                usage, append_event, start_tag = attempt.state.usage, reply.received.append, reply.start_tag or "\0"
                can_bypass, sent_token_count = reply.is_transparent, 0
                failure, output_error, output = None, None, list[Event]()
                try:
                    async for events in batches:
                        event = events[-1] if events else None
                        if (
                            can_bypass
                            and (type(event) is Text or type(event) is Reasoning)
                            and len(events) == 1
                            and start_tag not in event.text
                        ):
                            append_event(event)
                            sent_token_count = usage.completion_tokens
                            yield self._send_events(events, events) if rewriter else events
                        else:
                            output = await reply.filter_events(events)
                            if not all(type(each) is Notice for each in output):
                                sent_token_count = usage.completion_tokens
                            if reply.has_ended:
                                break
                            if self._send_events(events, output) or self.state.chat_chunks:
                                yield output
                            can_bypass, output = reply.is_transparent, []
                        if monitor and type(event) is Reasoning:
                            text = event.text if len(events) == 1 else _join_reasoning(events)
                            failure = monitor.find_failure(text, usage.completion_tokens)
                            if failure and not reply.has_calls:
                                break
                            failure = None
                except InvalidOutputError as error:
                    failure, output_error = Failure("invalid_output", detail=str(error)), error
            if failure is None:
                output = [*output, *reply.finish_attempt(may_be_empty=self._may_be_empty(reply))]
                failure = reply.failure or self._find_cut_reasoning(reply)
            if reply.finish is None and not usage.completion_tokens:  # a chat upstream reports usage only at the end
                usage.completion_tokens = _estimate_token_count(reply.received)
            if failure is None:
                self._report_attempt(reply, None, None)
                yield self._finish_turn(reply, events, output)
                return
            await self._attempt_stack.aclose()
            yield self._send_events(None, [] if failure.kind in ("empty_reply", "no_answer") else output)
            action = await self._start_retry(reply, failure, sent_token_count)
            yield self._send_events(None, [failure.build_notice(action or "not_recovered")])
            if output_error and not action:
                raise output_error
            if not action:
                yield self._finish_turn(reply, None, self._build_last_resort(reply, failure))
                return

    # One attempt

    def _create_filter(self, request_notices: list[Event]) -> ReplyFilter:
        actions = self._planner.actions
        if not actions and self._turn.request.answer_schema is not None:
            # The grammar cannot enforce all of the schema, so the answer may fail, and must not have been sent by then.
            self._buffers_answer = any(
                isinstance(event, Notice) and event.kind == "not_enforced" for event in request_notices
            )
        text_mode = TextMode.BUFFERED if self._buffers_answer else TextMode.STREAMED
        if self._sends_answer_only:
            text_mode = TextMode.ANSWER_ONLY
        return ReplyFilter(self._turn, text_mode, is_retry=bool(actions))

    def _create_monitor(self) -> ReasoningMonitor | None:
        """Return None if no retry could follow, since an interrupted attempt would then end the turn early."""
        resumer = self._attempt.resumer
        return ReasoningMonitor(resumer.max_tokens if resumer else None) if self._planner.has_retries else None

    def _may_be_empty(self, reply: ReplyFilter) -> bool:
        """Return whether the attempt has a reason to have neither text nor calls."""
        state, request = self._attempt.state, self._turn.request
        if reply.has_answer or state.metadata.stop_string is not None or request.conversation.continue_final_message:
            return True
        if self._rewriter and request.chat_body:
            is_continuation = bool(request.chat_body.get("continue_final_message"))
            return is_continuation or self._rewriter.has_other_answer(state.chat_chunks)
        return any(isinstance(event, Notice) and event.kind == "not_forwarded" for event in reply.received)

    def _find_cut_reasoning(self, reply: ReplyFilter) -> Failure | None:
        """Return a failure if a token limit ended the reasoning, and an answer may still fit in the client's limit."""
        if reply.finish is None or reply.finish.reason != "length" or reply.has_answer:
            return None
        if (resumer := self._attempt.resumer) is None:
            return ReasoningMonitor(None).find_failure(_join_reasoning(reply.received), 0)
        has_tokens = self._attempt.state.usage.completion_tokens < resumer.max_tokens
        is_in_reasoning = reply.received[-1:] == [Notice("unclosed_reasoning", "")]
        has_budget = self._turn.request.thinking_budget is not None  # which has already tried to close it
        return Failure("reasoning_limit") if is_in_reasoning and has_tokens and not has_budget else None

    def _send_events(self, received: list[Event] | None, output: list[Event]) -> list[Event]:
        """Update `state` for `output`, which replaces `received`, and return it. None stands for a failed attempt."""
        if self._attempt is not self._first_attempt:  # the prompt is counted once, as the first attempt's
            total, usage = self.state.usage, self._attempt.state.usage
            total.prompt_tokens = total.prompt_tokens or usage.prompt_tokens
            total.completion_tokens = self._earlier_token_counts[0] + usage.completion_tokens
            total.reasoning_tokens = self._earlier_token_counts[1] + usage.reasoning_tokens
        if self._rewriter:
            self._rewriter.write_events(self._attempt.state.chat_chunks, received, output)
        return output

    def _report_attempt(self, reply: ReplyFilter, failure: Failure | None, action: RetryAction | None) -> None:
        if self._observer:
            token_count, kind = self._attempt.state.usage.completion_tokens, failure.kind if failure else None
            self._observer.on_attempt(AttemptResult(reply.received, token_count, kind, action, reply.finish))

    # After a failure

    async def _start_retry(self, reply: ReplyFilter, failure: Failure, sent_token_count: int) -> RetryAction | None:
        """Start the next attempt with the first action that the backend accepts, and return that action."""
        kept_text = reply.kept_text
        if reply.text_mode is TextMode.STREAMED:
            self._turn.has_sent_text |= bool(kept_text.strip())
            sent_token_count = sent_token_count or _estimate_token_count(reply.kept_events)
        self._planner.add_valid_output(kept_text, reply.kept_calls, sent_token_count)
        async for action, pending_attempt in self._planner.iter_retries(failure, self._attempt.resumer):
            self._report_attempt(reply, failure, action)
            try:
                attempt = await self._attempt_stack.enter_async_context(pending_attempt)
            except RequestError as error:  # such as feedback that exceeds the context length
                logger.warning("a retry by %s was rejected, with the code %s", action, error.code)
            else:
                self._switch_attempt(attempt, action)
                self._sends_answer_only = action == "feedback" or failure.kind == "schema_violation"
                return action
        self._report_attempt(reply, failure, None)
        return None

    def _switch_attempt(self, attempt: Attempt, action: RetryAction) -> None:
        self._planner.actions.append(action)
        self._attempt = attempt
        self._earlier_token_counts = self.state.usage.completion_tokens, self.state.usage.reasoning_tokens
        attempt.state.token_log, self.state.metadata = self.state.token_log, attempt.state.metadata
        if self._rewriter:
            self._rewriter.start_attempt()

    def _build_last_resort(self, reply: ReplyFilter, failure: Failure) -> list[Event]:
        """Return the failed call in a form that lets the agent tell the model, or raise if there is no safe form."""
        turn, call = self._turn, failure.call
        if failure.kind == "schema_violation":  # some schemas are wrong, so the client decides
            return reply.release_withheld()
        if turn.sent_calls or reply.finish is None or reply.finish.reason == "length":
            return []
        is_unparsable = failure.kind in ("invalid_call", "ambiguous_call")
        if call and is_unparsable and (placeholder := add_placeholder_call(turn, call.name, SYNTAX_ERROR, "complete")):
            return placeholder
        raise RecoveryError(f"{failure.description} No attempt succeeded ({len(self._planner.actions) + 1} in all).")

    def _replace_truncated_call(self, reply: ReplyFilter) -> list[Event]:
        """Return the placeholder for a buffered call that the token limit truncated, if there is one."""
        turn, metadata = self._turn, self.state.metadata
        if not turn.checks_calls or metadata.is_filtered:
            return []
        notices = (event for event in reversed(reply.received) if isinstance(event, Notice))
        tool_name = next((notice.tool_name for notice in notices if notice.kind == "cut_call"), "")
        if not (placeholder := add_placeholder_call(turn, tool_name, TRUNCATION_ERROR, "cut")):
            return []
        metadata.placeholder_index = len(turn.sent_calls) - 1
        return [Failure("truncated_call").build_notice("placeholder"), *placeholder]

    def _finish_turn(self, reply: ReplyFilter, received: list[Event] | None, output: list[Event]) -> list[Event]:
        finish = reply.finish or Finish("length")
        if self._turn.sent_calls and (finish.reason == "stop" or reply.is_call_loop):
            finish = Finish("tool_calls")
        if finish.reason == "length" and not reply.is_call_loop:
            output = [*output, *self._replace_truncated_call(reply)]
        return self._send_events(received, [*output, finish])


def _join_reasoning(events: list[Event]) -> str:
    return "".join([event.text for event in events if type(event) is Reasoning])


def _estimate_token_count(events: list[Event]) -> int:
    length = sum(len(event.text) for event in events if isinstance(event, Text | Reasoning | CallArguments))
    return length // _CHARACTERS_PER_TOKEN
