"""Every public name has a docstring, and all doctests pass."""

import doctest
import importlib
import inspect
from functools import cached_property
from pathlib import Path

import pytest

import tailrace

PUBLIC_MODULES = [importlib.import_module(name) for name in ("tailrace", "tailrace.asgi", "tailrace.testing")]
PUBLIC = {name: getattr(module, name) for module in PUBLIC_MODULES for name in module.__all__}
SOURCE = Path(tailrace.__file__).parent
DOCTEST_MODULES = [
    ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(SOURCE.rglob("*.py"))
    if ">>> " in path.read_text(encoding="utf-8")
]


def find_undocumented(name, value):
    if not (inspect.isclass(value) or inspect.isroutine(value)):
        return  # a union or a constant cannot have one
    if not value.__doc__ or value.__doc__.startswith(f"{name}("):  # a dataclass generates one from its signature
        yield name
    for member, attribute in inspect.getmembers(value) if inspect.isclass(value) else ():
        is_code = inspect.isroutine(attribute) or isinstance(attribute, property | cached_property)
        if is_code and not member.startswith("_") and not inspect.getdoc(attribute):
            yield f"{name}.{member}"


def test_every_public_name_has_a_docstring():
    assert {
        qualified_name for name, value in PUBLIC.items() for qualified_name in find_undocumented(name, value)
    } == set()


@pytest.mark.parametrize("name", DOCTEST_MODULES)
def test_doctests_pass(name):
    """An example may use the public names without importing them."""
    module = importlib.import_module(name)
    result = doctest.testmod(module, globs=vars(module) | PUBLIC, optionflags=doctest.ELLIPSIS, verbose=False)
    assert result.attempted
    assert not result.failed
