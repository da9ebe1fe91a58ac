import pytest

from tests.http_client import serve_scripted

# Renders every field that the reader produces, one message per line.
TEMPLATE = """\
{% for tool in tools or [] %}tool {{ tool.function | tojson }}
{% endfor %}{% for m in messages %}{{ m.role }}:\
{% if m.reasoning_content %} ({{ m.reasoning_content }}){% endif %}{% if m.content %} {{ m.content }}{% endif %}\
{% for call in m.tool_calls or [] %} {{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %};
{% endfor %}{% if add_generation_prompt %}thinking={{ enable_thinking }} effort={{ reasoning_effort }}{% endif %}"""


@pytest.fixture(scope="module")
def client():
    with serve_scripted(chat_template=TEMPLATE, context_length=10_000) as client:
        yield client
