"""`tailrace dialects` and `tailrace learn`: list the built-in dialects, and infer one from a chat template."""

# Python 3.15 imports these on first use (PEP 810), so that `tailrace --help` does not load the parser.
__lazy_modules__ = ["tailrace._dialect_api", "tailrace.dialects.registry"]

import sys
from typing import Annotated

from typer import Argument

from tailrace._dialect_api import detect
from tailrace.dialects.registry import all_dialects, get_aliases
from tailrace.errors import SetupError


def dialects() -> None:
    """List the dialects, with the aliases that --dialect accepts for each."""
    names = sorted(dialect.name for dialect in all_dialects())
    width = max(map(len, names)) + 2
    print("DIALECT".ljust(width) + "ALIASES")
    for name in names:
        print((name.ljust(width) + ", ".join(get_aliases(name))).rstrip())


def learn(
    model_or_template: Annotated[str, Argument(help="A Hub name, a model directory, a GGUF file or a template file.")],
) -> None:
    """Derive a model's dialect from its response template or chat template, and print it as Python."""
    from tailrace.dialect_detection.resolver import derive_dialect
    from tailrace.dialects.serialization import format_as_python
    from tailrace.models.resolvers.huggingface import load_template

    template = load_template(model_or_template)
    try:
        choice = derive_dialect(template)
    except ValueError as error:
        builtin_dialect = detect(template.source)
        advice = f". The built-in dialect {builtin_dialect.name} already parses this format" if builtin_dialect else ""
        raise SetupError(f"cannot learn a dialect from {model_or_template}: {error}{advice}") from error
    print(format_as_python(choice.dialect).rstrip("\n"))
    if template.response_template is not None:
        print("tailrace:", choice.warning or "The dialect was made from the response_template.", file=sys.stderr)
