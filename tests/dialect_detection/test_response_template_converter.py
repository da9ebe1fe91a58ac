"""Synthetic response templates, modelled on real ones. transformers' parser is the oracle."""

import json

import pytest

import tailrace
from tailrace.dialect_detection.regex_expansion import expand_regex
from tailrace.dialect_detection.resolver import resolve_dialect
from tailrace.models.resolvers.huggingface import resolve_hf_files
from tailrace.structured_output.spec import get_call_prefill
from tailrace.templates.template import ChatTemplate
from tests.dialect_detection.templates import NAMED, build_template
from tests.parser_helpers import TOOLS, get_calls, parse_and_verify
from tests.upstream.fake_model import write_model_files

ARGUMENTS = '{"port": "007", "days": 3}'
CALLS = [("tide", {"port": "007", "days": 3}), ("jobs", {})]
MUSE = {"open": "<muse>", "close": "</muse>"}
USE = {"open_pattern": r'<use tool="(?P<name>[^"]+)">\s*', "close": "</use>", "content": "json", "transform": NAMED}
USE_CALL = '<use tool="{{ name }}">\n{{ arguments | tojson }}</use>'


def build_response_template(calls, **fields):
    fields = {"reasoning_content": MUSE, "content": {"close": "<|done|>"}, **fields}
    if calls:
        fields["tool_calls"] = {"repeats": not calls.get("transform_each"), **calls}
    return {"start_anchor": "<|turn|>assistant", "fields": fields}


def build_tags_field(pattern, start_tag=r"<do (?P<name>\w+)>", end_tag="</do>", **options):
    options = {"tag_pattern": pattern, **options}
    return {
        "open_pattern": start_tag,
        "close": end_tag,
        "content": "xml-inline",
        "content_args": options,
        "transform": NAMED,
    }


def build_call_transform(name, arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


ACT = {"open": "<act>", "close": "</act>", "content": "json"}
SHAPES = {
    "envelope": (
        {**ACT, "transform": {"type": "function", "function": "{content}"}},
        f'<act>{{"name": "tide", "arguments": {ARGUMENTS}}}</act><act>{{"name": "jobs", "arguments": {{}}}}</act>',
    ),
    "envelope with other members": (
        {**ACT, "transform": build_call_transform("{content.tool}", "{content.with}")},
        f'<act>{{"tool": "tide", "with": {ARGUMENTS}}}</act><act>{{"tool": "jobs", "with": {{}}}}</act>',
    ),
    "envelope that starts in the opener": (
        {**USE, "open_pattern": r'<act>\{"tool":\s*"(?P<name>\w+)",\s*"with":', "close": "}</act>"},
        f'<act>{{"tool": "tide", "with": {ARGUMENTS}}}</act><act>{{"tool": "jobs", "with": {{}}}}</act>',
    ),
    "list": (
        {**ACT, "transform_each": True, "transform": {"id": "{ref}", **build_call_transform("{tool}", "{with}")}},
        f'<act>[{{"ref": "0", "tool": "tide", "with": {ARGUMENTS}}}, '
        '{"ref": "1", "tool": "jobs", "with": {}}]</act>',
    ),
    "name and JSON": (USE, f'<use tool="tide">\n{ARGUMENTS}</use><use tool="jobs">{{}}</use>'),
    "no closer": (
        {"open_pattern": r"\[GO\](?P<name>.+?)\[IN\]", "close_pattern": r"(?=\[GO\])|<\|done\|>"}
        | {"content": "json", "transform": NAMED},
        f"[GO]tide[IN]{ARGUMENTS}[GO]jobs[IN]{{}}",
    ),
    "section, and an id": (
        {"open_pattern": r"(?:<all>)?<id>(?P<id>\w+)<fn>(?P<name>\w+)<in>", "close_pattern": "<out>(?:</all>)?"}
        | {"content": "json", "transform": NAMED},
        f"<all><id>a1<fn>tide<in>{ARGUMENTS}<out><id>a2<fn>jobs<in>{{}}<out></all>",
    ),
    "delimited strings": (
        {**USE, "content_args": {"unquoted_keys": True, "string_delims": [["<q>", "<q>"]]}},
        '<use tool="tide">{port:<q>007<q>,days:3}</use><use tool="jobs">{}</use>',
    ),
    "python": (
        {
            **ACT,
            "content": "python-call-list",
            "transform_each": True,
            "transform": build_call_transform("{name}", "{arguments}"),
        },
        '<act>[tide(port="007", days=3), jobs()]</act>',
    ),
    "tags": (
        build_tags_field(r'<set\b[^>]*?\bkey="(?P<key>[^"]+)"[^>]*?>(?P<value>.*?)</set>'),
        '<do tide><set key="port">007</set><set key="days">3</set></do><do jobs></do>',
    ),
    "padded tags, and a closer that is passed over": (
        build_tags_field(r"<set=(?P<key>\w+)>\s*(?P<value>.*?)\s*</set>", r"<act>\s*<do=(?P<name>\w+)>", "</act>"),
        "<act>\n<do=tide>\n<set=port>\n007\n</set>\n<set=days>\n3\n</set>\n</do>\n</act><act><do=jobs></do></act>",
    ),
    "typed tags": (
        build_tags_field(
            r'<set key="(?P<key>\w+)" text="(?P<flag>true|false)">(?P<value>.*?)</set>',
            value_parser_by={"group": "flag", "parsers": {"false": {"name": "json"}}},
        ),
        '<do tide><set key="port" text="true">007</set><set key="days" text="false">3</set></do><do jobs></do>',
    ),
    "tags named after their keys": (
        build_tags_field(r"<@(?P<key>\w+)>(?P<value>.*?)</@(?P=key)>"),
        "<do tide><@port>007</@port><@days>3</@days></do><do jobs></do>",
    ),
}
REPLIES = {
    name: (build_response_template(calls), f"<muse>Why.</muse>So.{text}") for name, (calls, text) in SHAPES.items()
}
REPLIES["messages"] = (
    build_response_template(
        build_tags_field(r"<set (?P<key>\w+)>\n(?P<value>.*?)\n</set>", r" for=(?P<name>\w+)<\|body\|>")
        | {"close": ["<|over|><|turn|>assistant", "<|over|>", "<|done|>"]},
        reasoning_content={"open": "<|aside|><|body|>", "close": "<|over|><|turn|>assistant"},
        content={"open": "<|aloud|><|body|>", "close": ["<|done|>", "<|over|>"]},
    ),
    "<|over|><|turn|>assistant".join(
        [
            "<|aside|><|body|>Why.",
            "<|aloud|><|body|>So.",
            " for=tide<|body|><set port>\n007\n</set><set days>\n3\n</set>",
            " for=jobs<|body|><|over|>",
        ]
    ),
)


@pytest.mark.parametrize(("response_template", "text"), REPLIES.values(), ids=REPLIES)
def test_declared_format_is_parsed(response_template, text):
    dialect = tailrace.learn("", response_template=response_template)
    reply = parse_and_verify(text, dialect)
    assert (reply.reasoning, reply.content, get_calls(reply), reply.notices) == ("Why.", "So.", CALLS, [])
    assert (dialect.name, dialect.end_tokens) == ("declared", ("<|done|>",))


@pytest.mark.parametrize(("response_template", "text"), REPLIES.values(), ids=REPLIES)
def test_parse_matches_transformers(response_template, text):
    oracle = pytest.importorskip("transformers.utils.chat_parsing")
    message = oracle.parse_response(text + "<|done|>", response_template, prefix="", tools=TOOLS)
    reply = tailrace.parse(text, tailrace.learn("", response_template=response_template), TOOLS)
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"]]
    assert (reply.reasoning, reply.content, get_calls(reply)) == (
        message["reasoning_content"],
        message["content"],
        calls,
    )


@pytest.mark.parametrize(
    ("expression", "variants"),
    [
        (r"\s*<a>\s+b\n?", ["<a> b\n", "<a> b"]),
        (r"(?:<\|a\|>|<b>)\s*|$", ["<|a|>", "<b>", ""]),
        (r"<a (?P<name>(?:[^)>]|\))+)>", ["<a {name}>"]),
        (r"<a \d+ [a-z]{9}>", ["<a {n} {id}>"]),
        (r"<a\b[^>]*>", ["<a>", "<a{any}>"]),
        (r"(?s)[Ta]\x41={2}(?=[\s\S]*?</b>)", ["TA==", "aA=="]),
    ],
)
def test_regex_expands_to_variants(expression, variants):
    assert expand_regex(expression) == variants


@pytest.mark.parametrize(
    ("response_template", "reason"),
    [
        ({}, '"fields" must be a JSON object'),
        ({**build_response_template(USE), "version": 2}, "version is 2"),
        (build_response_template({**USE, "opens": "<a>"}), "unknown key 'opens'"),
        (build_response_template(USE, sources={"open": "<from>"}), "unsupported field 'sources'"),
        (build_response_template(USE, content={"content": "json"}), "not plain text"),
        (build_response_template({**USE, "close": 7}), "neither a string nor a list"),
        (build_response_template({**USE, "close": "{any}"}), "no fixed text"),
        (build_response_template({**USE, "content": "kv-lines"}), "read by 'kv-lines'"),
        (build_response_template({**USE, "open_pattern": "<use>"}), "no group named 'name'"),
        (build_response_template({**USE, "open_pattern": "<use (?P<name>.+"}), "not closed"),
        (build_response_template({**USE, "open_pattern": r"<use (?P<name>.+)\p{L}"}), r"uses \\p"),
        (build_response_template({**USE, "open_pattern": "(a|b)" * 40}), "more than 64 variants"),
        (build_response_template({**USE, "open_pattern": "(" * 500}), "nested too deeply"),
        (
            build_response_template({**USE, "transform": {"function": {"name": "fixed"}}}),
            "does not give a name and arguments",
        ),
        (build_response_template({**USE, "content_args": {"string_delims": [["«", "»"]]}}), "the same delimiter"),
        (build_response_template(build_tags_field("<set>(?P<value>.*?)</set>")), "group named key"),
        (
            build_response_template(USE, reasoning_content={"open": "<muse>"}),
            "reasoning has no start tag or no end tag",
        ),
    ],
)
def test_invalid_response_template_error_gives_reason(response_template, reason):
    with pytest.raises(ValueError, match=f"the response_template cannot be a dialect: .*{reason}"):
        tailrace.learn("", response_template=response_template)


def test_a_response_template_must_be_a_mapping():
    with pytest.raises(TypeError, match="not str"):
        tailrace.detect(build_template(""), response_template=json.dumps(build_response_template(USE)))


def test_prompt_opened_reasoning_gets_start_tag():
    thinking = {"open_pattern": r"(?=[\s\S]*?</muse>)", "close_pattern": r"</muse>\s*"}
    dialect = tailrace.learn("", response_template=build_response_template(USE, reasoning_content=thinking))
    assert dialect.opens_reasoning("<|turn|>assistant\n<muse>\n")


def resolve_for_template(source, response_template, name=None):
    return resolve_dialect(ChatTemplate(source, response_template=response_template), name)


@pytest.mark.parametrize("call", [USE_CALL, ""], ids=["renders calls", "renders none"])
def test_declared_dialect_takes_precedence_over_inference(call):
    resolution = resolve_for_template(build_template(call), build_response_template(USE))
    assert (resolution.origin, resolution.warning) == ("declared", None)
    assert tailrace.detect(build_template(call), response_template=build_response_template(USE)) == resolution.dialect
    assert tailrace.learn(build_template(call), response_template=build_response_template(USE)) == resolution.dialect


def test_forced_call_uses_chat_template_whitespace():
    assert get_call_prefill(
        resolve_for_template(build_template(USE_CALL), build_response_template(USE)).dialect, "f"
    ).startswith('<use tool="f">\n')


def test_chat_template_supplies_markup_that_response_template_skips():
    dialect = resolve_for_template(build_template(USE_CALL, "<uses>", "</uses>"), build_response_template(USE)).dialect
    reply = parse_and_verify(f"So.<uses>{SHAPES['name and JSON'][1]}</uses>", dialect)
    assert (dialect.name, reply.content, get_calls(reply)) == ("declared", "So.", CALLS)


def test_detected_built_in_takes_precedence_and_gains_declared_reasoning():
    source = build_template("[TOOL_CALLS]{{ name }}[ARGS]{{ arguments | tojson }}", thinking="")
    dialect = resolve_for_template(
        source,
        build_response_template(SHAPES["no closer"][0] | {"open_pattern": r"\[TOOL_CALLS\](?P<name>.+?)\[ARGS\]"}),
    )
    assert (dialect.origin, parse_and_verify("<muse>Why.</muse>So.", dialect.dialect).reasoning) == ("detected", "Why.")


def test_declared_dialect_takes_precedence_over_other_signature():
    source = "Call with <tool_call>JSON</tool_call>." + build_template("")
    hermes = {**SHAPES["envelope"][0], "open": "<tool_call>", "close": "</tool_call>"}
    assert [resolve_for_template(source, build_response_template(calls)).dialect.name for calls in (USE, hermes)] == [
        "declared",
        "hermes",
    ]


@pytest.mark.parametrize(
    ("calls", "reason"),
    [(SHAPES["envelope"][0], "disagrees with the chat template"), (None, "describes no calls")],
)
def test_unusable_response_template_falls_back_to_inference_with_warning(calls, reason):
    resolution = resolve_for_template(build_template(USE_CALL), build_response_template(calls))
    assert (resolution.origin, reason in resolution.warning) == ("learned", True)


def test_malformed_response_template_does_not_stop_server():
    resolution = resolve_for_template(build_template(""), ["not", "an", "object"])
    assert (resolution.origin, "must be a JSON object" in resolution.warning) == ("none", True)


@pytest.mark.parametrize("is_replaced", [False, True])
def test_response_template_is_loaded_from_model_files(tmp_path, is_replaced):
    write_model_files(tmp_path)
    path = tmp_path / "tokenizer_config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "response_template": build_response_template(USE)}))
    (tmp_path / "other.jinja").write_text(build_template(""))
    files = resolve_hf_files(str(tmp_path), chat_template=tmp_path / "other.jinja" if is_replaced else None)
    assert files.template.response_template == build_response_template(USE)
