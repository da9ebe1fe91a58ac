"""Templates for detection and inference: small synthetic ones, and the corpus with its markers renamed."""

import codecs
import csv
import json
import re

from tests.corpus import CORPUS

# A response template's transform for a call whose name is in its start tag.
NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}

_CHAT = """
{%- for message in messages -%}
<|turn|>{{ message.role }}
{% if message.reasoning_content %}THINKING{% endif %}{{ message.content }}
{%- if message.tool_calls %}OPENER{% for call in message.tool_calls %}
{%- set name, arguments = call.function.name, call.function.arguments %}CALL{% endfor %}CLOSER{% endif %}<|done|>
{% endfor -%}
{% if add_generation_prompt %}<|turn|>assistant
{% endif %}"""


def build_template(call, opener="", closer="", thinking="<muse>{{ message.reasoning_content }}</muse>"):
    parts = {"THINKING": thinking, "OPENER": opener, "CALL": call, "CLOSER": closer}
    return re.sub("|".join(parts), lambda match: parts[match[0]], _CHAT)


def load_dialect_index():
    with (CORPUS / "templates" / "INDEX.tsv").open(encoding="utf-8") as lines:
        return {row["file"]: row["dialect"] for row in csv.DictReader(lines, delimiter="\t", quoting=csv.QUOTE_NONE)}


def build_marker_renames(dialect, brackets):
    """Pair each marker with a new one that no model uses. `brackets` replaces `<`, `>`, `[` and `]`."""
    serialized = repr((dialect.calls, dialect.reasoning))
    markers = set(re.findall(r"<[^<>{}']*>|\[/?[A-Z_]+\]|<[^<>{}']*(?=\{)", serialized))
    swap = str.maketrans(dict(zip("<>[]", brackets, strict=True)))
    return [(old, codecs.encode(old, "rot13").translate(swap)) for old in sorted(markers, key=len, reverse=True)]


def rename_in_text(text, pairs):
    for old, new in pairs:
        text = text.replace(old, new)
    return text


def rename_in_template(source, pairs):
    """Rename markers in the template's output, since its source may concatenate a marker from parts."""
    filters = "|".join(f"replace({json.dumps(old)}, {json.dumps(new)})" for old, new in pairs)
    return f"{{% filter {filters} %}}{source}{{% endfilter %}}"
