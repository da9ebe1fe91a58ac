"""Rewrites the table in docs/dialect-list.md from the registry: python scripts/dialect_list.py"""

from pathlib import Path

import tailrace
from tailrace.dialects.registry import get_aliases
from tailrace.dialects.writer import write_calls
from tailrace.parsing.markers import get_canonical_marker

PAGE = Path(__file__).parents[1] / "docs" / "dialect-list.md"
HEADER = "| Dialect | A call | Reasoning | Also called |\n|---|---|---|---|\n"

FROM_DESCRIPTION = {"ernie", "k2-horizon", "longcat", "olmo3"}
FROM_PARSER = {
    "beam",
    "dots",
    "ergo",
    "ernie55",
    "gcml",
    "iquest",
    "mimo",
    "plamo3",
    "sarashina",
    "solar-open2",
    "step3",
    "xing4",
    "zaya",
}
SOURCE_SYMBOLS = {"template": "", "description": "†", "parser": "‡"}


def get_dialect_source(name: str) -> str:
    return "description" if name in FROM_DESCRIPTION else "parser" if name in FROM_PARSER else "template"


def format_code_span(text: str) -> str:
    text = text.strip().replace("\n", "⏎").replace("|", "\\|")
    return f"`` {text} ``" if "`" in text else f"`{text}`"


def format_row(dialect: tailrace.Dialect) -> str:
    call = format_code_span(write_calls(dialect, [tailrace.Call("f", '{"k": "v"}')]))
    reasoning = ", ".join(format_code_span(get_canonical_marker(span.opener)) for span in dialect.reasoning)
    cells = (
        f"`{dialect.name}`{SOURCE_SYMBOLS[get_dialect_source(dialect.name)]}",
        call,
        reasoning,
        ", ".join(get_aliases(dialect.name)),
    )
    return f"| {' | '.join(cells)} |\n"


def render_page() -> str:
    introduction = PAGE.read_text(encoding="utf-8").partition(HEADER)[0]
    return introduction + HEADER + "".join(map(format_row, tailrace.all_dialects()))


if __name__ == "__main__":
    PAGE.write_text(render_page(), encoding="utf-8")
