"""Separates server faults from model nondeterminism: a difference counts only if it recurs and no reply has varied."""

from collections.abc import Callable

from tailrace.check.client import CheckClient
from tailrace.check.diagnoses import Diagnosis
from tailrace.check.faults import Fault, FaultBasis
from tailrace.check.probe_types import READ_PROMPT, ProbeReply, ProbeRequest, ReplyPair, format_excerpt
from tailrace.check.transport import CheckAbortedError
from tailrace.check.validators import Finding, ReplyValidator, validate_pair

DEFAULT_MAX_TOKENS = 2048
_INFRASTRUCTURE_STATUSES = (401, 403, 408, 502, 503, 504)


class InconclusiveError(Exception):
    """The probe yields no verdict on the server. The message gives the reason."""


class CheckSession:
    def __init__(
        self,
        client: CheckClient,
        *,
        quick: bool,
        on_request: Callable[[], None],
        custom_request: ProbeRequest | None = None,
    ) -> None:
        self.quick = quick
        self.is_nondeterministic = False
        self.findings: dict[tuple[Fault, Diagnosis], Finding] = {}  # of the probe that is running
        self.wire_findings: dict[Fault, Finding] = {}
        self._client, self._on_request = client, on_request
        self._replies: dict[tuple[ProbeRequest, bool], ProbeReply] = {}
        self._max_tokens = DEFAULT_MAX_TOKENS
        self._custom_request = custom_request

    @property
    def primary_request(self) -> ProbeRequest:
        """The request used by the determinism and truncation probes."""
        return self._custom_request or self.build_request(READ_PROMPT)

    def warm_up(self) -> None:
        """Send a first request, to load the model, fill its cache and calibrate the token limit of later requests."""
        first = self.send_uncached(self.primary_request, stream=False)
        if first.is_error:
            raise CheckAbortedError(f"the first request failed: {format_excerpt(first.error)}")
        if first.token_count and not first.reasoning:
            self._max_tokens = min(DEFAULT_MAX_TOKENS, max(128, 4 * first.token_count))

    def build_request(self, prompt: str) -> ProbeRequest:
        return ProbeRequest(prompt, self._max_tokens)

    def send_cached(self, request: ProbeRequest, *, stream: bool) -> ProbeReply:
        return self._replies.get((request, stream)) or self.send_uncached(request, stream=stream)

    def send_in_both_modes(self, request: ProbeRequest) -> ReplyPair:
        return ReplyPair(self.send_cached(request, stream=False), self.send_cached(request, stream=True))

    def send_uncached(self, request: ProbeRequest, *, stream: bool) -> ProbeReply:
        self._on_request()
        reply = self._client.send_request(request, stream=stream)
        if reply.status in _INFRASTRUCTURE_STATUSES:
            raise CheckAbortedError(f"the server rejected a request: {format_excerpt(reply.error)}")
        for fault, evidence in reply.wire_faults.items():
            self.wire_findings.setdefault(fault, Finding(fault, request, (format_excerpt(evidence),), stream))
        self._replies[request, stream] = reply
        return reply

    def check_repeatable(self, request: ProbeRequest, *, stream: bool) -> bool:
        if self.send_cached(request, stream=stream) != self.send_uncached(request, stream=stream):
            self.is_nondeterministic = True
        return not self.is_nondeterministic

    def send_and_validate(self, request: ProbeRequest, *validators: ReplyValidator) -> ReplyPair:
        """Send `request` in both modes and record the findings. Raises `InconclusiveError` if both fail."""
        pair = self.send_in_both_modes(request)
        findings = validate_pair(request, pair, validators)
        new_findings = (finding for finding in findings if (finding.fault, finding.diagnosis) not in self.findings)
        if not self.is_nondeterministic and any(
            finding.fault.basis is FaultBasis.COMPARISON for finding in new_findings
        ):
            pair = self._resend_pair(request)
            findings = validate_pair(request, pair, validators)
        for finding in findings:
            self.record_finding(finding)
        if pair.non_streamed.is_error and pair.streamed.is_error:
            raise InconclusiveError(format_excerpt(pair.non_streamed.error))
        return pair

    def stream_truncated(self, request: ProbeRequest, limit: int) -> ProbeReply:
        """Return the streamed reply to `request`, truncated at `limit` tokens."""
        return self.send_cached(request.truncate_at(limit), stream=True)

    def record_finding(self, finding: Finding) -> None:
        self.findings.setdefault((finding.fault, finding.diagnosis), finding)

    def _resend_pair(self, request: ProbeRequest) -> ReplyPair:
        """Resend `request` twice in each mode. The first replies are discarded: a cold cache can change a token."""
        pair = ReplyPair(self.send_uncached(request, stream=False), self.send_uncached(request, stream=True))
        for stream in (False, True):
            self.check_repeatable(request, stream=stream)
        return pair
