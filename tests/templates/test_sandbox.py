import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tailrace.errors import TemplateError, TemplateLimitError
from tailrace.templates import resource_limits
from tailrace.templates.template import ChatTemplate

MESSAGES = [{"role": "user", "content": "Grüße <b>"}]
LARGE_STRING_PREFIX = "{% set big = 'a' * 500000 %}"


def render_source(source, **variables):
    return ChatTemplate(source, bos_token="<s>").render(MESSAGES, **variables)


def build_doubling_template(start, step, end="{{ ns.x }}"):
    return (
        f"{{% set ns = namespace(x={start}) %}}{{% for _ in range(99) %}}{{% set ns.x = {step} %}}{{% endfor %}}{end}"
    )


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ bos_token }}{{ messages[0] | tojson }}", '<s>{"role": "user", "content": "Grüße <b>"}'),
        ("{{ {'b': 1, 'a': [2]} | tojson(separators=(',', ':')) }}", '{"b":1,"a":[2]}'),
        ("  {% if true %}\nx\n  {% endif %}\n", "x\n"),
        ("{% for n in range(9) %}{% if n == 2 %}{% break %}{% endif %}{{ n }}{% endfor %}", "01"),
        ("{% generation %}x{% endgeneration %}", "x"),
        ("{% set a, b = 1, 2 %}{{ a + b }} {{ 7 % 4 }} {{ '%s!' % 'a' }} {{ '{}?'.format(2 ** 3) }}", "3 3 a! 8?"),
        ("{{ messages | map(attribute='role') | join(', ') }} {{ none }} {{ missing }}", "user None "),
        ("{{ strftime_now('%Y') | length }} {{ tools }} {{ add_generation_prompt }}", "4 None True"),
    ],
)
def test_renders_as_transformers_does(source, expected):
    assert render_source(source) == expected


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{% if %}", "does not compile: line 1"),
        ("{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}", "does not compile"),
        ("{{ raise_exception('roles must alternate') }}", "refused the conversation: roles must alternate"),
        ("{{ 1 / 0 }}", "ZeroDivisionError"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{{ ([messages] | first).append(1) }}", "unsafe"),
        ("{% set xs = [] %}{{ xs.append(xs) }}", "unsafe"),
        ("{% set xs = [] %}{% set add = xs.append %}{% set many = [xs] * 999 %}{{ add(1) }}", "unsafe"),
        ("{% set xs = [] %}{% set ys = [] %}{{ xs.append(ys) }}{{ ys.append(xs) }}", "unsafe"),
        ("{{ [].append.__globals__.keys() }}", "unsafe"),
        ("{{ dict.clear(messages[0]) }}", "no attribute"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{% set ns = namespace() %}{% set ns._x = 1 %}", "starts with an underscore"),
        ("{% include 'other' %}", "no loader"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursed"),
    ],
    ids=lambda value: value[:40],
)
def test_template_error_names_cause(source, cause):
    with pytest.raises(TemplateError, match=cause):
        render_source(source)


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% for a in range(99999) %}{% for b in range(99999) if false %}{% endfor %}{% endfor %}",
        "{% for a in range(99999) %}{% for b in range(99999) %}words{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(50) }}",
        "{% set xs = range(5000) | list %}{{ ([-1] * 50000) | select('in', xs) | list }}",
        "{{ 'a' * 10 ** 12 }}",
        "{{ 10 ** 12 * [1] }}",
        "{{ 9 ** (9 ** 12) }}",
        "{{ 'a'.ljust(10 ** 12) }}",
        "{{ 'a' | center(999999999999) }}",
        "{{ ['a'] | map('center', 10 ** 12) | list }}",
        "{{ '%999999999999d' % 1 }}",
        "{{ '%*d' % (10 ** 12, 1) }}",
        "{{ '%999999999999d' | format(1) }}",
        "{{ '{:>999999999999}'.format(1) }}",
        "{{ '{:>{}}'.format(1, '999999999999') }}",
        "{{ [[1]] | tojson(indent=10 ** 12) }}",
        "{{ [1] | batch(10 ** 12, 0) | list }}",
        "{{ ('\t' * 99999).expandtabs(99999) }}",
        "{{ ('a\n' * 99999) | indent(99999) }}",
        LARGE_STRING_PREFIX + "{{ big.join(big) }}",
        LARGE_STRING_PREFIX + "{{ range(99999) | map('string') | join(big) }}",
        LARGE_STRING_PREFIX + "{{ big.replace('a', big) }}",
        LARGE_STRING_PREFIX + "{{ big | replace('', big) }}",
        LARGE_STRING_PREFIX + "{{ big.translate({97: big}) }}",
        LARGE_STRING_PREFIX + "{{ ('{0}' * 99999).format(big) }}",
        LARGE_STRING_PREFIX + "{{ {}.fromkeys(range(99999), big) }}",
        LARGE_STRING_PREFIX + "{{ range(999) | list | tojson(separators=(big, '')) }}",
        LARGE_STRING_PREFIX + "{% set all %}{% for _ in range(99999) %}{{ big }}{% endfor %}{% endset %}",
        LARGE_STRING_PREFIX + "{{ range(99999) | list | reverse | join(attribute='real', d=big) }}",
        LARGE_STRING_PREFIX + "{{ big | replace(new=big, old='a') }}",
        LARGE_STRING_PREFIX + "{{ big.encode('punycode') }}",
        "{{ '%(%)999999999999s' % {'%': 1} }}",
        "{{ strftime_now('%999999999999Y') }}",
        "{% macro f(n) %}{{ f(n - 1, varargs, varargs) if n else varargs | string }}{% endmacro %}{{ f(60) }}",
        LARGE_STRING_PREFIX + "{% set xs = [] %}{% for _ in range(99) %}{{ xs.append(big) }}{% endfor %}",
        "{% set xs = [1] %}{% for x in xs %}{% set _ = xs.append(x) %}{% endfor %}",
        build_doubling_template("'a'", "ns.x ~ ns.x"),
        build_doubling_template("'a'", "ns.x + ns.x"),
        build_doubling_template("3", "ns.x * ns.x"),
        build_doubling_template("[]", "[ns.x, ns.x]"),
        build_doubling_template("{}", "dict(a=ns.x, b=ns.x)"),
    ],
)
def test_resource_limits_apply_on_any_thread(source, monkeypatch):
    monkeypatch.setattr(resource_limits, "BASE_TIMEOUT_SECONDS", 0.1)
    with ThreadPoolExecutor(1) as pool, pytest.raises(TemplateLimitError):
        pool.submit(render_source, source).result()


def test_template_list_mutation_is_local_to_one_rendering():
    template = ChatTemplate(
        "{% set ns = namespace(queue=[]) %}{% for word in 'abc' %}{% set _ = ns.queue.append(word) %}{% endfor %}"
        "{{ ns.queue.pop(0) }} {{ ns.queue | join }}"
    )
    assert [template.render(MESSAGES), template.render(MESSAGES)] == ["a bc", "a bc"]


def test_output_limit_scales_with_input_size():
    source = (
        "{% set ns = namespace(x='') %}{% for m in messages %}{% set ns.x = ns.x + m.content %}{% endfor %}{{ ns.x }}"
    )
    assert len(ChatTemplate(source).render([{"role": "user", "content": "a" * 10_000}] * 300)) == 3_000_000


def test_the_time_of_day_does_not_change_the_prompt():
    assert render_source("{{ strftime_now('%H:%M:%S.%f') }}") == render_source("{{ strftime_now('%H:%M:%S.%f') }}")


def test_jinja_is_loaded_on_first_use():
    code = "import sys, tailrace.templates.template as t; t.ChatTemplate('x'); print('jinja2' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
