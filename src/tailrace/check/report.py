"""Formats a report as JSON and for the terminal.

Text from the server is never interpreted as Rich markup, and its control characters are escaped.
"""

import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator

from rich.console import Console
from rich.table import Table
from rich.text import Text

from tailrace.check.client import CheckClient
from tailrace.check.diagnoses import Severity
from tailrace.check.faults import Fault
from tailrace.check.probe_types import JsonObject, ProbeRequest
from tailrace.check.run import CheckReport, ProbeResult, Problem
from tailrace.check.validators import Finding

_VERDICTS = {"pass": ("pass", "green"), "fail": ("fail", "bold red"), "inconclusive": ("not shown", "yellow")}
_SEVERITY_STYLES = {Severity.HIGH: "bold red", Severity.MEDIUM: "bold yellow", Severity.LOW: "bold"}
_NO_BREAK = "\N{NO-BREAK SPACE}"  # keeps a command on one line
_MAX_TEXT_WIDTH = 100  # columns
_MAX_CURL_LENGTH = 2000  # characters
_MAX_EXAMPLES = 3  # per fault


def serialize_report(report: CheckReport) -> JsonObject:
    client = report.client

    def serialize_finding(finding: Finding) -> JsonObject:
        return {
            "id": finding.fault.name.lower(),
            "title": finding.fault.title,
            "policy": finding.is_policy,
            "problem": None if finding.is_policy else finding.diagnosis.id,
            "breaks": finding.fault.affected_clients,
            "evidence": finding.evidence,
            "curl": client.format_curl(finding.request, stream=finding.stream),
        }

    def serialize_result(result: ProbeResult) -> JsonObject:
        reason = result.inconclusive_reason if result.verdict == "inconclusive" else ""
        findings = [serialize_finding(finding) for finding in result.findings]
        return {"name": result.name, "verdict": result.verdict, "reason": reason, "findings": findings}

    def serialize_problem(problem: Problem) -> JsonObject:
        return {
            "id": problem.diagnosis.id,
            "harm": problem.diagnosis.severity.name.lower(),
            "title": problem.diagnosis.title,
            "consequence": problem.diagnosis.consequence,
            "remedies": problem.diagnosis.get_remedies(client.url, client.owner),
            "probes": list(dict(problem.findings)),
        }

    return {
        "url": client.url,
        "api": client.api,
        "model": client.model,
        "quick": report.quick,
        "requests": client.request_count,
        "exit_status": report.exit_status,
        "obstacle": report.blocking_reason,
        "problems": [serialize_problem(problem) for problem in report.problems],
        "probes": [serialize_result(result) for result in report.results],
    }


def print_report(report: CheckReport, console: Console) -> None:
    def print_line(line: str = "", style: str = "") -> None:
        console.print(
            Text(escape_unprintable(line), style), soft_wrap=True
        )  # unwrapped, so that a command can be pasted

    print_line(f"{report.client.model} at {report.client.url}, on the {report.client.api} API", "bold")
    print_line()
    console.print(_build_table(report))
    for number, problem in enumerate(report.problems, 1):
        diagnosis = problem.diagnosis
        print_line()
        print_line(
            f"{number}. {diagnosis.title} ({diagnosis.severity.name.lower()} harm)",
            _SEVERITY_STYLES[diagnosis.severity],
        )
        for line, style in _iter_explanation_lines(problem, report.client, min(console.width, _MAX_TEXT_WIDTH)):
            print_line(line, style)
    print_line()
    if len(problems := report.problems) > 1:  # the first may have scrolled off the screen
        print_line(f"The worst problem: {problems[0].diagnosis.title}.")
    print_line(_format_conclusion(report), "bold")


def escape_unprintable(text: str) -> str:
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def _build_table(report: CheckReport) -> Table:
    numbers = {problem.diagnosis: number for number, problem in enumerate(report.problems, 1)}
    table = Table(box=None, pad_edge=False)
    table.add_column("Probe", no_wrap=True)
    table.add_column("Result", no_wrap=True)
    table.add_column("", overflow="fold")
    for result in report.results:
        notes = [result.inconclusive_reason] if result.verdict == "inconclusive" else []
        diagnoses = sorted({finding.diagnosis for finding in result.faults}, key=numbers.__getitem__)
        notes += [f"problem {numbers[diagnosis]}, {diagnosis.severity.name.lower()} harm" for diagnosis in diagnoses]
        if result.verdict == "pass":
            policies = dict.fromkeys(finding.fault for finding in result.findings)
            notes += [
                f"no fault: {each.title}" + f", though {each.affected_clients}" * bool(each.affected_clients)
                for each in policies
            ]
        table.add_row(result.name, Text(*_VERDICTS[result.verdict]), Text("\n".join(map(escape_unprintable, notes))))
    return table


def _iter_explanation_lines(problem: Problem, client: CheckClient, width: int) -> Iterator[tuple[str, str]]:
    """Yield each line of a problem's explanation, with its style."""

    def wrap_paragraph(text: str, indent: str, bullet: str = "") -> Iterator[tuple[str, str]]:
        first, later = indent + bullet, indent + " " * len(bullet)
        non_breaking_text = re.sub(
            "`[^`]*`", lambda command: command[0].replace(" ", _NO_BREAK), escape_unprintable(text)
        )
        lines = textwrap.wrap(
            non_breaking_text,
            width,
            initial_indent=first,
            subsequent_indent=later,
            break_on_hyphens=False,
            break_long_words=False,
        )
        return ((line.replace(_NO_BREAK, " "), "") for line in lines)

    yield from wrap_paragraph(problem.diagnosis.consequence, "  ")
    yield "  What was seen", "bold"
    for finding in _iter_examples(problem):
        if finding.fault.affected_clients:  # independent of the request
            description = (
                f"{_capitalize_first(finding.fault.title)}: {finding.evidence[0]}. "
                f"This breaks {finding.fault.affected_clients}."
            )
            yield from wrap_paragraph(description, "  ", "- ")
        else:
            yield from wrap_paragraph(_describe_request(finding.request), "  ", "- ")
            yield from ((f"      {line}", "") for line in finding.evidence)
    yield "  What to do", "bold"
    for remedy in problem.diagnosis.get_remedies(client.url, client.owner):
        yield from wrap_paragraph(remedy, "  ", "- ")
    yield "  To see it yourself", "bold"
    _, first = problem.findings[0]
    curl = client.format_curl(first.request, stream=first.stream)
    yield (
        f"  {curl if len(curl) <= _MAX_CURL_LENGTH else 'The curl line is long. It is in the report of --json.'}",
        "dim",
    )


def _iter_examples(problem: Problem) -> Iterator[Finding]:
    """Yield findings with distinct evidence. The table already lists the probes that observed each."""
    shown: dict[Fault, set[object]] = defaultdict(set)
    for _, finding in problem.findings:
        example, earlier = (finding.request.tool_choice, finding.evidence), shown[finding.fault]
        if example not in earlier and len(earlier) < _MAX_EXAMPLES:
            earlier.add(example)
            yield finding


def _describe_request(request: ProbeRequest) -> str:
    options = {
        f"tool_choice {request.tool_choice}": request.tool_choice != "auto",
        "parallel calls off": request.single_call,
        "a JSON schema": request.schema,
        "the result of its call": request.answered_call,
        f"a token limit of {request.max_tokens}": request.expects_truncation,
    }
    given = " and ".join(option for option, is_given in options.items() if is_given)
    return ("Your request" if request.custom_body else f"The request {request.prompt!r}") + (
        f", with {given}:" if given else ":"
    )


def _capitalize_first(words: str) -> str:
    return words[0].upper() + words[1:]


def _format_conclusion(report: CheckReport) -> str:
    verdicts = Counter(result.verdict for result in report.results)
    counts = f"{verdicts['pass']} passed, {verdicts['fail']} failed, {verdicts['inconclusive']} not shown"
    outcome = f"Could not judge: {report.blocking_reason}" if report.exit_status == 2 else "No faults found"
    if severities := Counter(problem.diagnosis.severity for problem in report.problems):
        outcome = "Faults found: " + ", ".join(
            f"{count} of {severity.name.lower()} harm" for severity, count in severities.items()
        )
        if report.blocking_reason:
            outcome += f". Could not judge the rest: {report.blocking_reason}"
    return f"{outcome}. {counts}, in {report.client.request_count} requests."
