from pathlib import Path

import pytest

import tailrace
from tailrace.errors import DialectInferenceError
from tests.corpus import CORPUS, load_corpus_cases, needs_corpus, parametrize_corpus_files
from tests.dialect_detection.templates import (
    build_marker_renames,
    build_template,
    load_dialect_index,
    rename_in_template,
    rename_in_text,
)
from tests.parser_helpers import assert_expected, get_calls, parse_and_verify

LEARNED = Path(__file__).with_name("learned.txt").read_text(encoding="utf-8").split()
NO_CALL = "the template renders no tool call"
NO_MARKER = "a header routes its calls, and no marker distinguishes them from text"
MISPARSED = "the inferred dialect parses the {} of .* as {}$".format
UNQUOTED_STRINGS = MISPARSED("calls", r"\[\('probe_first', None\)\]")
# The `DialectInferenceError` message of each template for which no dialect is inferred.
INFERENCE_ERRORS = {
    "CohereLabs-c4ai-command-r7b-12-2024": MISPARSED("calls", r"\[\]"),
    "HuggingFaceTB-SmolLM2-135M-Instruct": NO_CALL,
    "HuggingFaceTB-SmolLM3-3B": NO_CALL,
    "LiquidAI-LFM2-1.2B-first-release": NO_CALL,
    "MiniMaxAI-MiniMax-M3": MISPARSED("calls", r"\[\('find-parts.v2', None\)\]"),
    "ServiceNow-AI-Apriel-1.6-15b-Thinker": MISPARSED("reasoning", "''"),
    "Team-ACE-ToolACE-8B": UNQUOTED_STRINGS,
    "allenai-Olmo-3-7B-Think": NO_CALL,
    "google-gemma-3-4b-it": NO_CALL,
    "ibm-granite-granite-3.3-2b-instruct": NO_CALL,
    "meetkai-functionary-medium-v3.2": NO_MARKER,
    "meta-llama-Llama-3.2-pythonic": UNQUOTED_STRINGS,
    "meta-llama-Llama-4-pythonic": MISPARSED("calls", ".*'exact': 'True'.*"),  # it renders every value as a string
    "meta-models-Muse-Glimmer-30B": MISPARSED("calls", r"\[\]"),
    "microsoft-phi-4": NO_CALL,
    "nvidia-NVIDIA-Nemotron-Nano-9B-v2": MISPARSED("content", ".*<SPECIAL_11>Assistant'"),
    "openai-gpt-oss-120b": NO_MARKER,
    "swiss-ai-Apertus-8B-Instruct-2509": MISPARSED("reasoning", "''"),
    "thinkingmachines-Inkling": MISPARSED("content", "'write_file'"),
}
# Templates whose inferred dialect rejects a valid call: the corpus case, and the message of its `invalid_call` notice.
REJECTED_CALLS = {"moonshotai-Kimi-K3": ("kimi-k3/k3-plain", "has a value that contains markup")}
FAMILIES = "hermes qwen3-coder glm mistral minimax-m2 kimi-k2 deepseek-v3.1 deepseek-dsml gemma4 seed-oss"
EACH = "{%% for key, value in arguments.items() %%}%s{%% endfor %%}"
RAW = "{{ value if value is string else value | tojson }}"
ARGUMENTS = '{"port": "007", "days": 3}'
GEMMA = """{% macro lit(v) %}{% if v is string %}<q>{{ v }}<q>{% elif v is mapping %}{{ '{' }}
{%- for k, x in v.items() %}{{ k }}:{{ lit(x) }}{{ ',' * (not loop.last) }}{% endfor %}{{ '}' }}
{%- elif v is sequence %}[{% for x in v %}{{ lit(x) }}{{ ',' * (not loop.last) }}{% endfor %}]
{%- else %}{{ v | tojson }}{% endif %}{% endmacro %}"""
NESTED = """{% macro el(k, v) %}<@{{ k }}>{% if v is mapping %}{% for a, b in v.items() %}{{ el(a, b) }}{% endfor %}
{%- elif v is string %}{{ v }}{% elif v is sequence %}{% for b in v %}{{ el('li', b) }}{% endfor %}
{%- else %}{{ v | tojson }}{% endif %}</@{{ k }}>{% endmacro %}"""

SHAPES = {
    "envelope": (
        build_template('<act>{"tool": "{{ name }}", "with": {{ arguments | tojson }}}</act>'),
        f'<act>{{"tool": "tide", "with": {ARGUMENTS}}}</act>',
    ),
    "list": (
        build_template("{{ {name: arguments} | tojson }}{{ ', ' * (not loop.last) }}", "<acts>[", "]</acts>"),
        f'<acts>[{{"tide": {ARGUMENTS}}}]</acts>',
    ),
    "name, id and JSON": (
        build_template("<id>{{ call.id }}<fn>{{ name }}<in>{{ arguments | tojson }}<out>", "<go>", "</go>"),
        f"<go><id>x9<fn>tide<in>{ARGUMENTS}<out></go>",
    ),
    "counter": (
        build_template("<call {{ loop.index }}>{{ name }}<in>{{ arguments | tojson }}</call>"),
        f"<call 41>tide<in>{ARGUMENTS}</call>",
    ),
    "tags": (
        build_template("«do {{ name }}»" + EACH % f"«set {{{{ key }}}}»{RAW}«/set»" + "«/do»"),
        "«do tide»«set port»007«/set»«set days»3«/set»«/do»",
    ),
    "typed tags": (
        build_template(
            "<do {{ name }}>"
            + EACH % f"""<set k="{{{{ key }}}}" as="{{{{ 'string' if value is string else 'json' }}}}">{RAW}</set>"""
            + "</do>"
        ),
        '<do tide><set k="port" as="string">007</set><set k="days" as="json">3</set></do>',
    ),
    "nested tags": (
        NESTED + build_template("<do {{ name }}>" + EACH % "{{ el(key, value) }}" + "</do>"),
        "<do tide><@port>007</@port><@days>3</@days></do>",
    ),
    "gemma": (
        GEMMA + build_template("<do>run:{{ name }}{{ lit(arguments) }}</do>"),
        "<do>run:tide{port:<q>007<q>,days:3}</do>",
    ),
    "python": (
        build_template(
            "<py>{{ name }}(" + EACH % "{{ key }}={{ value | tojson }}{{ ', ' * (not loop.last) }}" + ")</py>"
        ),
        '<py>tide(port="007", days=3)</py>',
    ),
}


@pytest.mark.parametrize(("source", "call"), SHAPES.values(), ids=SHAPES)
def test_a_new_format_is_learned(source, call):
    dialect = tailrace.learn(source)
    reply = parse_and_verify(f"<muse>Why.</muse>So.{call}", dialect)
    assert (reply.reasoning, reply.content, get_calls(reply)) == ("Why.", "So.", [("tide", {"port": "007", "days": 3})])
    assert dialect.end_tokens == ("<|done|>",)


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (build_template(""), "renders no tool call"),
        (build_template("<do>{{ name }}</do>"), "name and then its arguments"),
        (
            build_template("<do>{{ name }}<in>{{ arguments | tojson | replace('<', '&lt;') }}</do>"),
            "dialect parses the",
        ),
        (build_template("please {{ name }} {{ arguments | tojson }}"), "no marker distinguishes them"),
        ("{{ broken", "template"),
    ],
)
def test_inference_error_gives_reason(source, reason):
    with pytest.raises(ValueError, match=reason):
        tailrace.learn(source)


@needs_corpus
@pytest.mark.parametrize("brackets", [pytest.param("<>[]", marks=pytest.mark.exhaustive), "⟦⟧«»"])
@pytest.mark.parametrize("family", FAMILIES.split())
@pytest.mark.sweep
def test_family_templates_are_learned_with_renamed_markers(family, brackets):
    pairs = build_marker_renames(tailrace.get_dialect(family), brackets)
    paths = [CORPUS / "templates" / file for file, name in load_dialect_index().items() if name == family]
    sources = {path: source for path in paths if "tool_calls" in (source := path.read_text(encoding="utf-8"))}
    assert sources
    for path, source in sources.items():
        renamed = rename_in_template(source, pairs)
        assert tailrace.detect(renamed) is None, path.name
        assert_template_cases_pass(tailrace.learn(renamed), path, pairs)


def assert_template_cases_pass(dialect, path, pairs):
    for case in load_corpus_cases("rendered"):
        if path.stem == case["template"].rpartition("/")[2].removesuffix(".jinja"):
            assert_expected(case, parse_case(case, dialect, pairs))


def parse_case(case, dialect, pairs):
    text = rename_in_text(case["output"], pairs)
    return tailrace.parse(text, dialect, case["tools"], end=case["end"], **case["options"])


@pytest.mark.parametrize("path", parametrize_corpus_files("templates/*.jinja"))
def test_exactly_the_pinned_templates_are_learned(path):
    """docs/benchmarks.md states how many they are. When one more is learned, move its name to learned.txt."""
    name = load_dialect_index()[path.name]
    pairs = build_marker_renames(tailrace.get_dialect(name), "<>[]") if name != "none" else []
    source = path.read_text(encoding="utf-8")
    source = rename_in_template(source, pairs) if pairs else source
    if path.stem in INFERENCE_ERRORS:
        with pytest.raises(DialectInferenceError, match=INFERENCE_ERRORS[path.stem]):
            tailrace.learn(source)
    elif path.stem in REJECTED_CALLS:
        case_id, expected_message = REJECTED_CALLS[path.stem]
        [case] = [case for case in load_corpus_cases("rendered") if case["id"] == case_id]
        reply = parse_case(case, tailrace.learn(source), pairs)
        [notice] = [notice for notice in reply.notices if notice.kind == "invalid_call"]
        assert expected_message in notice.message
    else:
        assert path.stem in LEARNED
        assert_template_cases_pass(tailrace.learn(source), path, pairs)


@needs_corpus
def test_every_pinned_template_is_in_the_corpus():
    assert sorted(f"{name}.jinja" for name in (*LEARNED, *INFERENCE_ERRORS, *REJECTED_CALLS)) == sorted(
        load_dialect_index()
    )
