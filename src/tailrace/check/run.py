"""Runs the probes, and computes a verdict for each and for the server."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from tailrace.check.client import CheckClient
from tailrace.check.diagnoses import DIAGNOSES, Diagnosis
from tailrace.check.faults import FaultBasis
from tailrace.check.probe_session import CheckSession, InconclusiveError
from tailrace.check.probe_types import ProbeRequest
from tailrace.check.probes import CUSTOM_REQUEST_PROBES, NONDETERMINISTIC_REASON, PROBES, Probe
from tailrace.check.transport import CheckAbortedError
from tailrace.check.validators import Finding


@dataclass(frozen=True, slots=True)
class ProbeResult:
    name: str
    findings: tuple[Finding, ...] = ()
    inconclusive_reason: str = ""
    is_required: bool = False

    @property
    def faults(self) -> list[Finding]:
        return [finding for finding in self.findings if not finding.is_policy]

    @property
    def verdict(self) -> Literal["pass", "fail", "inconclusive"]:
        if self.faults:
            return "fail"
        return "inconclusive" if self.inconclusive_reason else "pass"


@dataclass(frozen=True, slots=True)
class Problem:
    """The findings that share one diagnosis, each with the name of its probe."""

    diagnosis: Diagnosis
    findings: tuple[tuple[str, Finding], ...]


@dataclass(frozen=True, slots=True)
class CheckProgress:
    """The progress of the check."""

    probe: str
    completed_count: int
    total_count: int
    completed_cost: int
    remaining_cost: int


@dataclass(frozen=True, slots=True)
class CheckReport:
    client: CheckClient
    quick: bool
    results: tuple[ProbeResult, ...]

    @property
    def problems(self) -> list[Problem]:
        """The problems, in descending order of severity."""
        findings = [(result.name, finding) for result in self.results for finding in result.faults]
        ranked = sorted(DIAGNOSES, key=lambda diagnosis: -diagnosis.severity)
        problems = (
            Problem(diagnosis, tuple(each for each in findings if each[1].diagnosis is diagnosis))
            for diagnosis in ranked
        )
        return [problem for problem in problems if problem.findings]

    @property
    def blocking_reason(self) -> str:
        """The reason that a required probe was inconclusive, or ""."""
        return next(
            (
                result.inconclusive_reason
                for result in self.results
                if result.is_required and result.inconclusive_reason
            ),
            "",
        )

    @property
    def exit_status(self) -> int:
        if any(result.faults for result in self.results):
            return 1
        return 2 if self.blocking_reason else 0


def run_check(
    client: CheckClient,
    *,
    quick: bool,
    custom_request: ProbeRequest | None = None,
    probes: Sequence[Probe] = (),
    progress: Callable[[CheckProgress], None] = lambda stage: None,
) -> CheckReport:
    """Run the probes, on `custom_request` if it is given. `progress` is called before each request."""
    probes = probes or [
        probe for probe in (CUSTOM_REQUEST_PROBES if custom_request else PROBES) if probe.is_quick or not quick
    ]
    costs = [probe.cost if quick else max(probe.cost, probe.full_cost) for probe in probes]
    results: list[ProbeResult] = []

    def on_request() -> None:
        completed_count = len(results)
        progress(
            CheckProgress(
                probes[completed_count].name,
                completed_count,
                len(probes),
                sum(costs[:completed_count]),
                sum(costs[completed_count:]),
            )
        )

    session = CheckSession(client, quick=quick, on_request=on_request, custom_request=custom_request)
    for probe in probes:
        session.findings = {}
        try:
            results.append(_run_probe(probe, session))
        except (CheckAbortedError, KeyboardInterrupt) as error:
            reason = str(error) or "the check was interrupted"
            if not results:
                raise CheckAbortedError(reason) from None
            results.append(ProbeResult(probe.name, tuple(session.findings.values()), reason, is_required=True))
            results += [ProbeResult(later.name, inconclusive_reason="not run") for later in probes[len(results) :]]
            break
    if session.is_nondeterministic:
        results = [_discard_comparisons(probe, result) for probe, result in zip(probes, results, strict=True)]
    return CheckReport(client, quick, (*results, ProbeResult("wire format", tuple(session.wire_findings.values()))))


def _run_probe(probe: Probe, session: CheckSession) -> ProbeResult:
    inconclusive_reason = ""
    try:
        probe.run(session)
    except InconclusiveError as error:
        inconclusive_reason = str(error)
    return ProbeResult(probe.name, tuple(session.findings.values()), inconclusive_reason, probe.is_required)


def _discard_comparisons(probe: Probe, result: ProbeResult) -> ProbeResult:
    """Discard findings that need determinism, earlier ones included: their replies may have repeated by chance."""
    kept = tuple(finding for finding in result.findings if finding.fault.basis is not FaultBasis.COMPARISON)
    if probe.needs_determinism or kept != result.findings:
        return replace(result, findings=kept, inconclusive_reason=NONDETERMINISTIC_REASON)
    return result
