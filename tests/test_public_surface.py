"""The stable public API. A signature in public_surface.txt may only gain optional arguments."""

import ast
import importlib
import inspect
import json
import re
from dataclasses import replace
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import urlopen

import pytest
import typer

from tailrace.cli.app import app
from tailrace.cli.keyword_settings import read_keyword_settings
from tailrace.testing import ScriptedEngine, serve

PINNED = Path(__file__).with_name("public_surface.txt")
RELEASED = PINNED.with_name("public_surface_0.1.0.txt")  # never edited
MODULES = ("tailrace", "tailrace.asgi", "tailrace.testing")


def format_signature(function):
    parameters = inspect.signature(function).parameters.values()
    unannotated = [
        parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"
    ]
    return re.sub(r"='[^']{40,}'", "=...", str(inspect.Signature(unannotated)))  # a long default is not pinned


def iter_public_names():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if not callable(value) or (inspect.isclass(value) and issubclass(value, Exception)):
                yield path
                continue
            yield path + format_signature(value)
            for member in dir(value) if inspect.isclass(value) else ():
                if not member.startswith("_") and member not in inspect.signature(value).parameters:
                    attribute = getattr(value, member)
                    yield f"{path}.{member}" + (format_signature(attribute) if callable(attribute) else "")


def iter_cli_flags():
    for name, command in typer.main.get_command(app).commands.items():
        yield f"tailrace {name}"
        yield from (f"tailrace {name} {option}" for parameter in command.params for option in parameter.opts)


def list_routes():
    """Return the routes that the server lists in its error for an unknown path."""
    with serve(ScriptedEngine()) as url, pytest.raises(HTTPError) as not_found:
        urlopen(f"{url}/nothing")
    with not_found.value as reply:
        return json.load(reply)["error"]["message"].partition("; try ")[2].split(", ")


def collect_public_surface():
    return [*iter_public_names(), *iter_cli_flags(), *list_routes()]


def test_public_surface_matches_snapshot():
    assert sorted(collect_public_surface()) == sorted(PINNED.read_text(encoding="utf-8").splitlines())


def parse_parameters(line):
    """Return the positional and keyword-only (name, default) pairs, and the accepted names with `*` and `**`."""
    spec = ast.parse(f"def f({line.partition('(')[2]}: ...").body[0].args

    def pair_with_defaults(parameters, defaults):
        defaults = [None] * (len(parameters) - len(defaults)) + defaults
        return [
            (parameter.arg, value and ast.unparse(value)) for parameter, value in zip(parameters, defaults, strict=True)
        ]

    by_position = pair_with_defaults(spec.posonlyargs + spec.args, spec.defaults)
    by_name = {parameter.arg for parameter in spec.args + spec.kwonlyargs} | {
        "*" * bool(spec.vararg),
        "**" * bool(spec.kwarg),
    }
    return by_position, pair_with_defaults(spec.kwonlyargs, spec.kw_defaults), by_name - {""}


def is_backward_compatible(old, new):
    """Return whether every call that signature `old` allowed has the same meaning under `new`."""
    if old.partition("(")[:2] != new.partition("(")[:2]:
        return False
    if old == new:
        return True
    old_positional, old_keywords, old_names = parse_parameters(old)
    positional, keywords, accepted_names = parse_parameters(new)
    before, after = {*old_positional, *old_keywords}, {*positional, *keywords}
    is_in_order = positional[: len(old_positional)] == old_positional
    are_additions_optional = all(default is not None for _, default in after - before)
    return is_in_order and before <= after and old_names <= accepted_names and are_additions_optional


def test_public_surface_is_compatible_with_first_release():
    current = collect_public_surface()
    released = RELEASED.read_text(encoding="utf-8").splitlines()
    released = [old for old in released if ".create_app(" not in old]  # it takes `**settings`: see the next test
    assert [old for old in released if not any(is_backward_compatible(old, new) for new in current)] == []


def test_create_app_accepts_released_arguments_with_same_defaults():
    (signature,) = (line for line in RELEASED.read_text(encoding="utf-8").splitlines() if ".create_app(" in line)
    keywords = {name: ast.literal_eval(default) for name, default in parse_parameters(signature)[1]}
    keywords["calls"] = "whole"  # the changelog has the upgrade step for this changed default
    explicit, implicit = (read_keyword_settings(None, arguments)[0] for arguments in (keywords, {}))
    assert vars(explicit.access) == vars(implicit.access)
    assert replace(explicit, access=implicit.access) == implicit


@pytest.mark.parametrize(
    ("new", "is_compatible"),
    [
        ("f(a, b=1, d=None, *, c=2, e=3, **rest)", True),
        ("f(a, d=None, b=1, *, c=2, **rest)", False),
        ("f(a, b=1, *, c=2, e, **rest)", False),
        ("f(a, b=1, *, c=3, **rest)", False),
        ("f(a, /, b=1, *, c=2, **rest)", False),
        ("f(a, *, b=1, c=2, **rest)", False),
        ("f(a, b=1, **rest)", False),
        ("f(a, b=1, *, c=2)", False),
        ("g(a, b=1, *, c=2, **rest)", False),
    ],
)
def test_only_added_optional_arguments_are_compatible(new, is_compatible):
    assert is_backward_compatible("f(a, b=1, *, c=2, **rest)", new) == is_compatible


def test_manual_lists_every_public_name():
    words = set(re.findall(r"\w+", (PINNED.parents[1] / "docs" / "library.md").read_text(encoding="utf-8")))
    assert {name for module in MODULES for name in importlib.import_module(module).__all__} <= words
