"""Grammars for the separated members of an object or an array, in any syntax.

A context-free grammar cannot remember which keys were generated, except by having a rule per subset of them. So a small
object accepts its keys in any order, and a large one only in the schema's order.

A fixed order is unsafe if additional keys are allowed. A model that starts the listed key `name` out of order could not
close it, and would continue to a valid additional key such as `name_`. A large object with additional keys therefore
tracks only its required keys. Its optional keys may occur anywhere, and nothing prevents a duplicate.
"""

from collections.abc import Mapping, Sequence

from tailrace.structured_output.grammar_builder import (
    GrammarBuilder,
    build_alternation,
    build_optional,
    build_repetition,
    build_sequence,
)
from tailrace.structured_output.object_layout import ObjectLayout

MAX_UNORDERED_KEYS = 6
type _Members = tuple[tuple[str, bool], ...]  # the expression of each member, and whether it is required


def build_property_list(
    builder: GrammarBuilder,
    layout: ObjectLayout,
    listed: Mapping[str, str],
    additional: Sequence[str],
    separator: str,
    *,
    in_order: bool = False,
) -> str:
    """Build an object's properties from the expression of each `listed` key and of each `additional` partition.

    With `in_order`, even a small object follows the order of `listed`, unless it is a map or has additional keys.
    """
    optional_keys = [key for key in listed if key not in layout.required]
    builder.check_alternative_count(5 * len(optional_keys) // 2, "optional keys")  # each takes several rules
    rules = {key: builder.intern_rule(expression) for key, expression in listed.items()}
    repeatable = list(additional)
    if additional or layout.is_map:
        in_order = False
        if len(rules) > MAX_UNORDERED_KEYS:
            repeatable += [rules.pop(key) for key in optional_keys]
    minimum, maximum = builder.limit_count_bounds("Properties", layout.min_count, layout.max_count)
    repeated = builder.intern_rule(build_alternation(repeatable)) if repeatable else ""
    if repeated and not rules:
        if minimum > 1:  # a duplicate key counts once
            builder.unenforced_keywords.add("minProperties")
        return build_item_list(builder, repeated, separator, minimum, maximum)

    is_counted = not repeated and minimum <= len(rules) <= MAX_UNORDERED_KEYS
    if not is_counted and minimum > len(layout.required):
        builder.unenforced_keywords.add("minProperties")
    if not is_counted and maximum is not None and (repeated or maximum < len(rules)):
        builder.unenforced_keywords.add("maxProperties")
    suffix = build_repetition(build_sequence(separator, repeated)) if repeated else ""
    members = tuple(
        (builder.intern_rule(build_sequence(rule, suffix)) if suffix else rule, key in layout.required)
        for key, rule in rules.items()
    )
    if is_counted:
        return build_subset_list(builder, members, separator, minimum, maximum, in_order=in_order)
    if len(members) > MAX_UNORDERED_KEYS:
        first, following = _build_ordered_lists(builder, members, separator)
    else:
        first = build_subset_list(builder, members, separator)
        following = build_subset_list(builder, members, separator, is_first=False) if repeated else ""
    return build_alternation([first, build_sequence(repeated, suffix, following)]) if repeated else first


def build_item_list(
    builder: GrammarBuilder,
    item: str,
    separator: str,
    minimum: int,
    maximum: int | None,
    prefix_items: Sequence[str] = (),
) -> str:
    """Build a list of `minimum` to `maximum` items. `prefix_items` has one expression per tuple index."""
    positions = (prefix_items or [item])[:maximum]
    next_item = builder.intern_rule(build_sequence(separator, item))
    rest = builder.build_counted_repetition(
        next_item, max(minimum - len(positions), 0), None if maximum is None else maximum - len(positions)
    )
    for index, position in reversed(list(enumerate(positions))):
        remainder = builder.intern_rule(build_sequence(separator if index else "", position, rest))
        rest = remainder if index < minimum else build_optional(remainder)
    return rest


def build_subset_list(
    builder: GrammarBuilder,
    members: _Members,
    separator: str,
    minimum: int = 0,
    maximum: int | None = None,
    *,
    in_order: bool = False,
    is_first: bool = True,
) -> str:
    """Build a list of `minimum` to `maximum` distinct `members`, with all required ones. One must exist."""
    required_count = sum(is_required for _, is_required in members)
    minimum, maximum = max(minimum, required_count), len(members) if maximum is None else min(maximum, len(members))

    def define_rule() -> str:
        alternatives = [] if minimum else [""]
        for index, (rule, is_required) in enumerate(members):
            others = members[index + 1 :] if in_order else members[:index] + members[index + 1 :]
            if len(others) >= minimum - 1 and (is_required or required_count < maximum):
                rest = build_subset_list(
                    builder, others, separator, minimum - 1, maximum - 1, in_order=in_order, is_first=False
                )
                alternatives.append(build_sequence("" if is_first else separator, rule, rest))
            if in_order and is_required:
                break
        return build_alternation(alternatives)

    key = ("members", members, separator, minimum, maximum, in_order, is_first)
    return builder.get_or_define_rule(key, define_rule) if maximum else ""


def _build_ordered_lists(builder: GrammarBuilder, members: _Members, separator: str) -> tuple[str, str]:
    """Build the list of `members` in order, with linear size: once to start an object, and once to continue one."""
    first = following = ""
    for rule, is_required in reversed(members):
        starting, separated = build_sequence(rule, following), build_sequence(separator, rule)
        first = builder.intern_rule(starting if is_required else build_alternation([starting, first]))
        following = builder.intern_rule(
            build_sequence(separated if is_required else build_optional(separated), following)
        )
    return first, following
