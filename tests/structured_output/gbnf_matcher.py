"""A GBNF matcher that needs no engine. The fuzzer and the heavy tests use real engines."""

import json
import re
from functools import cache

_TOKEN = re.compile(r'"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]|[\w-]+|\{\d+,?\d*\}|[()|?*+]')
_QUANTIFIERS = {"?": "{0,1}", "*": "{0,}", "+": "{1,}"}


def matches_grammar(grammar, text):
    rules = dict(line.split(" ::= ") for line in grammar.split("\n") if line)

    @cache
    def parse_rule(name):
        return _parse_alternatives(_TOKEN.findall(rules[name])[::-1])

    @cache
    def match_rule(name, start):
        return match_node(parse_rule(name), {start})

    def match_node(node, starts):
        """Return the offsets at which `node` can end, if it starts at one of `starts`."""
        if isinstance(node, re.Pattern):
            return {found.end() for start in starts if (found := node.match(text, start))}
        if isinstance(node, str):
            return {end for start in starts for end in match_rule(node, start)}
        if isinstance(node, list):
            return {end for sequence in node for end in match_sequence(sequence, starts)}
        part, minimum, maximum = node
        found, count = set(), 0
        while starts and count <= maximum:
            if count >= minimum:
                starts, found = starts - found, found | starts
            starts, count = match_node(part, starts) if count < maximum else set(), count + 1
        return found

    def match_sequence(sequence, starts):
        for part in sequence:
            starts = starts and match_node(part, starts)
        return starts

    return len(text) in match_rule("root", 0)


def _parse_alternatives(tokens):
    alternatives = [[]]
    while tokens and (token := tokens.pop()) != ")":
        if token == "|":
            alternatives.append([])
        elif token[0] in "?*+{":
            counts = _QUANTIFIERS.get(token, token)[1:-1].split(",")
            alternatives[-1].append((alternatives[-1].pop(), int(counts[0]), float(counts[-1] or "inf")))
        elif token[0] in '"[':
            alternatives[-1].append(re.compile(token if token[0] == "[" else re.escape(json.loads(token))))
        else:
            alternatives[-1].append(_parse_alternatives(tokens) if token == "(" else token)
    return alternatives
