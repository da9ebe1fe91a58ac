"""String constraints from `pattern` and `format`. A format is defined as a regex, so all engines enforce it alike."""

from contextlib import suppress
from dataclasses import dataclass

from tailrace.structured_output.automata import Automaton, build_automaton
from tailrace.structured_output.regex_ast import PatternError, RegexNode, parse_pattern

_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
_MINUTE = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_MINUTE}:[0-5]\d(\.\d{{1,9}})?(Z|[+-]{_MINUTE})"
_HOURS = "T(#H(#M(#S)?)?|#M(#S)?|#S)"
_DURATION = f"P((#Y(#M(#D)?)?|#M(#D)?|#D)({_HOURS})?|{_HOURS}|#W)".replace("#", r"\d{1,6}")
_LABEL = "[A-Za-z0-9]+(-+[A-Za-z0-9]+)*"
_ATOM = "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_HEX = "[0-9a-fA-F]"
_URI_CHARACTER = rf"([\w.~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})"
_URI_END = f"{_URI_CHARACTER}*(#{_URI_CHARACTER}*)?"
_AUTHORITY = rf"([\w.~:-]+@)?({_LABEL}(\.{_LABEL})*|\[[0-9a-fA-F:.]+\])(:\d{{1,5}})?"
_URI = rf"[A-Za-z][A-Za-z0-9+.-]*:(//{_AUTHORITY}([/?]{_URI_END}|#{_URI_CHARACTER}*)?|(///|/?[\w+.~-]){_URI_END})"


def _build_ipv6_groups(minimum: int, maximum: int) -> str:
    groups = f"{_HEX}{{1,4}}(:{_HEX}{{1,4}}){{{max(minimum - 1, 0)},{maximum - 1}}}" if maximum else ""
    return groups if minimum else f"({groups})?"


def _build_uuid_pattern(version: str = _HEX, variant: str = _HEX) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


_IPV6 = "|".join(
    [
        _build_ipv6_groups(8, 8),
        *(f"{_build_ipv6_groups(n, n)}::{_build_ipv6_groups(0, 7 - n)}" for n in range(8)),
        f"::ffff:{_IPV4}",
    ]
)
_UNANCHORED_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": _DURATION,
    "email": rf"{_ATOM}(\.{_ATOM})*@({_LABEL}\.)+[A-Za-z]{{2,}}",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",  # this and the numbered UUIDs are Pydantic's
    "uri": _URI,
    "uri-reference": _URI_END,
    "json-pointer": "(/([^/~]|~[01])*)*",
    "uuid": _build_uuid_pattern(),
    **{f"uuid{version}": _build_uuid_pattern(version, "[89abAB]") for version in "1345678"},
}
FORMAT_PATTERNS = {name: f"^({pattern})$" for name, pattern in _UNANCHORED_FORMATS.items()}


@dataclass(frozen=True, slots=True)
class StringConstraint:
    """The strings that match all of `trees`, which are those that `automaton` accepts."""

    trees: tuple[RegexNode, ...]
    automaton: Automaton
    keywords: frozenset[str]  # those enforced exactly


def build_string_constraint(pattern: object, format_name: object) -> StringConstraint | None:
    """Build the enforceable part of `pattern` and `format_name`. Either may be None."""
    constraint = None
    for keyword, source in (("format", FORMAT_PATTERNS.get(str(format_name))), ("pattern", pattern)):
        with suppress(PatternError, RecursionError):
            tree, is_exact = parse_pattern(source)
            automaton, enforced = build_automaton(tree), frozenset([keyword] if is_exact else [])
            if constraint is None:
                constraint = StringConstraint((tree,), automaton, enforced)
            else:
                constraint = StringConstraint(
                    (*constraint.trees, tree), constraint.automaton & automaton, constraint.keywords | enforced
                )
    return constraint
