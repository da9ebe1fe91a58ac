"""Long captures, like those of a coding agent: extensive reasoning, then a call that writes a file."""

import json

from tailrace import Call, get_dialect
from tailrace.dialects.writer import write_reply

WRITE_TOOL = {
    "type": "function",
    "function": {
        "name": "write_file",
        "parameters": {
            "type": "object",
            "properties": {"path": {"type": "string"}, "content": {"type": "string"}},
            "required": ["path", "content"],
        },
    },
}
LONG_REASONING = "\n".join(f"Step {index}: if rows[{index}] < limit, emit a <td> for it." for index in range(80))
FILE_CONTENT = "\n".join(f'    cells[{index}] = "<td>" + rows[{index}] + "</td>"' for index in range(90))
WRITE_ARGUMENTS = {"path": "src/table.py", "content": FILE_CONTENT}
WRITE_COMPLETE, WRITE_TRUNCATED = "The call to write_file is complete.", "The call to write_file was truncated."


def build_long_capture(dialect_name):
    dialect = get_dialect(dialect_name)
    reasoning = LONG_REASONING if dialect.reasoning else ""
    return write_reply(dialect, reasoning=reasoning, calls=[Call("write_file", json.dumps(WRITE_ARGUMENTS))])


def strip_special_tokens(text, dialect_name):
    for token in get_dialect(dialect_name).special_tokens:
        text = text if "think" in token else text.replace(token, "")
    return text
