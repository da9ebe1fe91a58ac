"""Converts numeric bounds to a regular expression of character classes, digit by digit.

Engines implement bounds too, but llama.cpp ignores some, and llguidance accepts 0 for `0 < x <= 0.5`.

A range is split at zero, then by the number of digits, and then by the first digit, until each part is a concatenation
of classes. So 8 to 31 becomes 8 to 9 and 10 to 31, and the second becomes 10 to 19, 20 to 29 and 30 to 31:

>>> build_range_regex({"type": "integer", "minimum": 8, "maximum": 31})
'([8-9]|([1-1][0-9]{1}|[2-2][0-9]{1}|[3][0-1]))'

Negative numbers are handled by symmetry. A number with an exponent has a mantissa from 1 to 10, which is restricted
only at the exponents of the two bounds. All arithmetic uses `Fraction`, since floating-point rounding would shift a
bound such as 0.1. A client reads a decimal as the nearest float, so 0.99999999999999999 is not less than 1. Decimals
are therefore bounded by the first and last valid floats.
"""

import math
import sys
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import NamedTuple

from tailrace.structured_output.schema_keywords import BOUND_KEYWORDS, SchemaNode

_MAX_MAGNITUDE = 10**20 - 1  # without an exponent
_MAX_DECIMALS = 20  # enough for any float that Python writes without an exponent
_MAX_MANTISSA = 10 - Fraction(1, 10**_MAX_DECIMALS)


class _LowerBound(NamedTuple):
    """The smallest valid integer, and the smallest valid number with decimals or an exponent."""

    integer: int
    decimal: Fraction


def build_range_regex(node: SchemaNode) -> str:
    """Build the regex for the bounds of `node`, and for its `multipleOf` if `get_step_decimals` supports it.

    Returns "" if the range is empty or a bound is not representable.
    """
    if not all(type(node[key]) in (int, float) and abs(node[key]) < math.inf for key in node.keys() & BOUND_KEYWORDS):
        return ""
    # An upper bound on a number is a lower bound on its negative.
    low = _get_lower_bound(node, 1, "minimum", "exclusiveMinimum")
    negated_high = _get_lower_bound(node, -1, "maximum", "exclusiveMaximum")
    decimals = 0 if node["type"] == "integer" else get_step_decimals(node)
    positive = _join_alternatives(_iter_unsigned_regexes(low, negated_high, decimals, has_zero=True))
    negative = _join_alternatives(_iter_unsigned_regexes(negated_high, low, decimals, has_zero=False))
    return _join_alternatives([positive, negative and f"[-]{negative}"])


def get_step_decimals(node: SchemaNode) -> int | None:
    """Return the number of decimals of `multipleOf` if it is 1, 0.1, 0.01 and so on, or else None."""
    return next((count for count in range(_MAX_DECIMALS) if node.get("multipleOf") == float(f"1e-{count}")), None)


def _get_lower_bound(node: SchemaNode, sign: int, inclusive_key: str, exclusive_key: str) -> _LowerBound:
    integer, decimal = -_MAX_MAGNITUDE, -sys.float_info.max
    for key in node.keys() & {inclusive_key, exclusive_key}:
        bound, is_exclusive = sign * node[key], key == exclusive_key
        integer = max(integer, math.floor(bound) + 1 if is_exclusive else math.ceil(bound))
        nearest = float(min(max(bound, -sys.float_info.max), sys.float_info.max))
        is_valid = nearest > bound if is_exclusive else nearest >= bound
        decimal = max(decimal, nearest if is_valid else math.nextafter(nearest, math.inf))
    return _LowerBound(integer, Fraction(10**309 if decimal == math.inf else str(decimal)))


def _iter_unsigned_regexes(
    low: _LowerBound, negated_high: _LowerBound, decimals: int | None, *, has_zero: bool
) -> Iterator[str]:
    yield _build_integer_regex(max(low.integer, 0 if has_zero else 1), -negated_high.integer)
    smallest, high = Fraction(str(math.ulp(0))), -negated_high.decimal
    if decimals != 0:
        minimum = max(low.decimal, Fraction(0) if has_zero else smallest)
        yield from _iter_decimal_regexes(minimum, high, decimals or _MAX_DECIMALS)
    if decimals is None:
        yield from _iter_exponent_regexes(max(low.decimal, smallest), high)


def _iter_decimal_regexes(low: Fraction, high: Fraction, length: int = _MAX_DECIMALS) -> Iterator[str]:
    """Yield regexes for the numbers with a decimal point. Only the first and last integer parts restrict decimals."""
    scale = 10**length
    first, last = math.ceil(low * scale), math.floor(min(high, _MAX_MAGNITUDE) * scale)
    unrestricted = range(-(-first // scale), (last + 1) // scale)
    if integer_parts := _build_integer_regex(unrestricted.start, unrestricted.stop - 1):
        yield f"{integer_parts}[.][0-9]{{1,{length}}}"
    for part in dict.fromkeys((first // scale, last // scale)) if first <= last else ():
        if part not in unrestricted:
            decimals = _build_decimals_regex(max(first - part * scale, 0), min(last - part * scale, scale - 1), length)
            yield f"{_build_integer_regex(part, part)}[.]{decimals}"


def _build_decimals_regex(low: int, high: int, length: int) -> str:
    """Build the regex for 1 to `length` digits that are from `low` to `high` when padded with zeros to `length`."""
    if high == 0 or (low, high) == (0, 10**length - 1):
        return f"[{'0-9' if high else '0'}]{{1,{length}}}"
    unit = 10 ** (length - 1)
    unrestricted = range(-(-low // unit), (high + 1) // unit)
    alternatives = []
    if unrestricted:
        alternatives.append(f"[{unrestricted[0]}-{unrestricted[-1]}]" + f"[0-9]{{0,{length - 1}}}" * (length > 1))
    for digit in dict.fromkeys((low // unit, high // unit)):
        if digit not in unrestricted:
            rest_low = max(low - digit * unit, 0)
            rest = _build_decimals_regex(rest_low, min(high - digit * unit, unit - 1), length - 1)
            alternatives.append(f"[{digit}]{rest}" if rest_low else f"[{digit}]({rest})?")
    return _join_alternatives(alternatives)


def _iter_exponent_regexes(low: Fraction, high: Fraction) -> Iterator[str]:
    """Yield regexes for scientific notation, for a positive `low`. The extreme exponents of a float are left out."""
    low, high = max(low, Fraction(1, 10**323)), min(high, _MAX_MANTISSA * 10**307)
    if low > high:
        return
    first, last = _get_exponent(low), _get_exponent(high)
    for start, stop in dict.fromkeys([(first, first), (first + 1, last - 1), (last, last)]):
        if start <= stop:
            minimum = max(low / Fraction(10) ** start, Fraction(1))
            maximum = min(high / Fraction(10) ** stop, _MAX_MANTISSA)
            mantissa = _join_alternatives(
                [
                    _build_integer_regex(math.ceil(minimum), math.floor(maximum)),
                    *_iter_decimal_regexes(minimum, maximum),
                ]
            )
            positive, negative = _build_integer_regex(max(start, 0), stop), _build_integer_regex(max(-stop, 1), -start)
            exponent = _join_alternatives([positive and f"[+]?[0]?{positive}", negative and f"[-][0]?{negative}"])
            yield mantissa and f"{mantissa}[eE]{exponent}"


def _get_exponent(number: Fraction) -> int:
    estimate = len(str(number.numerator)) - len(str(number.denominator))
    return estimate - 1 if number < Fraction(10) ** estimate else estimate


def _build_integer_regex(low: int, high: int) -> str:
    if low > high:
        return ""
    lengths = range(len(str(low)), len(str(high)) + 1)
    return _join_alternatives(
        _build_digits_regex(str(low) if n == lengths[0] else str(10 ** (n - 1)), str(min(high, 10**n - 1)))
        for n in lengths
    )


def _build_digits_regex(low: str, high: str) -> str:
    """Build the regex for the digit strings from `low` to `high`, which have equal length."""
    zeros, nines = "0" * (len(low) - 1), "9" * (len(low) - 1)
    if (low[1:], high[1:]) == (zeros, nines):
        return f"[{low[0]}-{high[0]}]" + (f"[0-9]{{{len(zeros)}}}" if zeros else "")
    if low[0] == high[0]:
        return f"[{low[0]}]{_build_digits_regex(low[1:], high[1:])}"
    after, before = int(low[0]) + 1, int(high[0]) - 1
    between = [_build_digits_regex(f"{after}{zeros}", f"{before}{nines}")] if after <= before else []
    return _join_alternatives(
        [_build_digits_regex(low, low[0] + nines), *between, _build_digits_regex(high[0] + zeros, high)]
    )


def _join_alternatives(alternatives: Iterable[str]) -> str:
    non_empty = [alternative for alternative in alternatives if alternative]
    return f"({'|'.join(non_empty)})" if len(non_empty) > 1 else "".join(non_empty)
