"""With every corpus template, request text never becomes part of a control token, and template tokens are preserved.

The oracle is independent of taint tracking: a request must produce the same control tokens as one with inert text.
"""

import json
import random
import re
from collections import Counter
from contextlib import suppress
from functools import partial
from itertools import cycle

import jinja2.meta
import pytest
from tokenizers import AddedToken

from tailrace.dialects.registry import get_dialect
from tailrace.errors import TemplateError
from tailrace.models.resolvers.huggingface import load_bundled_template
from tailrace.prompts.conversation import Conversation, HistoryToolCall, ReasoningSettings
from tailrace.prompts.renderer import PromptRenderer
from tailrace.prompts.token_escape import EngineTokenizer
from tests.corpus import parametrize_corpus_files
from tests.corpus_templates import load_corpus_template, load_index_row
from tests.prompts.samples import (
    make_assistant_message,
    make_system_message,
    make_tool,
    make_tool_result,
    make_user_message,
)
from tests.prompts.test_every_template import AGENT_HISTORY, TOOL_SETS, generate_history
from tests.tiny_models import make_byte_tokenizer

CONTROL_TOKEN_PATTERN = re.compile(r"<[|｜][^<>\s{}'\"+~]+>|</?[a-z][\w:.]*[|]?>|\[/?[A-Z_]{4,}\]|\]~!?b[\[\]]|\[e~\[")
INERT_PAIRS = ("zq", "qz"), ("é", "è")
BUNDLED_TEMPLATES = ["deepseek_v32", "deepseek_v4"]


class TemplateFixture:
    """A template, with a tokenizer in which every string that resembles a control token is one."""

    def __init__(self, path, *, quick=False):
        self.template = load_bundled_template(path) if isinstance(path, str) else load_corpus_template(path.stem)
        name = "deepseek-dsml" if isinstance(path, str) else load_index_row(path.stem)["dialect"]
        dialect = get_dialect("hermes" if name == "none" else name)
        sample = PromptRenderer(self.template, dialect, None).render(Conversation(AGENT_HISTORY)).text
        built = [
            token for token in CONTROL_TOKEN_PATTERN.findall(sample) if "city" not in token
        ]  # "city" is request text
        matches = CONTROL_TOKEN_PATTERN.findall(self.template.source) + built
        declared_tokens = self.template.bos_token, self.template.eos_token, *dialect.special_tokens, *dialect.end_tokens
        self.tokens = sorted(token for token in {*matches, *declared_tokens} if len(token) > 1)
        self.tokenizer = make_byte_tokenizer()
        self.tokenizer.add_special_tokens([AddedToken(token, normalized=False) for token in self.tokens])
        ids = {token.content: id for id, token in self.tokenizer.get_added_tokens_decoder().items()}
        any_token = re.compile("|".join(map(re.escape, sorted(ids, key=len, reverse=True))))
        only_controls = EngineTokenizer(  # omitting other tokens makes the exhaustive run several times faster
            dict.fromkeys(ids, True),
            lambda pieces: [ids[matches] for each in pieces for matches in any_token.findall(each)],
        )
        self.renderer = PromptRenderer(self.template, dialect, only_controls if quick else self.tokenizer)

    def count_control_tokens(self, conversation):
        return Counter(
            self.tokenizer.id_to_token(id) for id in self.renderer.render(conversation).token_ids if id > 255
        )

    def find_text_variables(self):
        """Return the variables that the template reads and that accept arbitrary text."""
        source = re.sub(r"{%-?\s*(end)?generation\s*-?%}", "", self.template.source)
        environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
        names = []
        for name in sorted(jinja2.meta.find_undeclared_variables(environment.parse(source))):
            with suppress(TemplateError):
                self.count_control_tokens(build_variables_conversation(*INERT_PAIRS[0], [*names, name]))
                names.append(name)
        return names


def build_injected_conversation(first, second):
    """Build a conversation whose fields alternate between `first` and `second`, so adjacent ones may concatenate."""
    next_text = cycle([first, second]).__next__
    property_schema = {
        "type": "string",
        "description": next_text(),
        "enum": [next_text(), next_text()],
        "default": next_text(),
        next_text(): next_text(),
    }
    properties = {next_text(): property_schema, next_text(): {"type": next_text(), "description": next_text()}}
    parameters = {
        "type": "object",
        "properties": properties,
        "required": [next_text(), next_text()],
        next_text(): next_text(),
    }
    tools = make_tool(next_text(), description=next_text(), parameters=parameters), make_tool(second, description=first)

    def make_tool_step():
        arguments = json.dumps(
            {next_text(): next_text(), second: {next_text(): [next_text(), next_text()]}}, ensure_ascii=False
        )
        calls = [HistoryToolCall(name, name, arguments) for name in (next_text(), next_text())]
        return make_assistant_message(next_text(), *calls, reasoning=next_text()), *(
            make_tool_result(call.id, next_text()) for call in calls
        )

    answer = make_assistant_message(next_text(), reasoning=next_text())
    messages = (
        make_system_message(next_text()),
        make_user_message(next_text()),
        *make_tool_step(),
        answer,
        make_user_message(next_text()),
        make_user_message(next_text()),
        *make_tool_step(),
    )
    return Conversation(messages, tools)


def get_token_fragments(token):
    """Return every two-way split of `token`, and its substrings with up to three characters removed at each end."""
    splits = [(token[:offset], token[offset:]) for offset in range(1, len(token))]
    middles = [(token[start:-end], "zq") for start in (1, 2, 3) for end in (1, 2, 3)]
    pairs = [pair for pair in (*splits, *middles, (token, "zq")) if all(map(str.strip, pair)) and len(set(pair)) == 2]
    return pairs + [pair[::-1] for pair in pairs]


def assert_no_token_injection(fixture, pairs):
    if re.search("['\"]/think['\"]", fixture.template.source):  # a toggle that changes the template's tokens
        pairs = [pair for pair in pairs if "/think" not in "".join(pair)]
    for request in (
        build_injected_conversation,
        partial(build_variables_conversation, names=fixture.find_text_variables()),
    ):
        allowed = [fixture.count_control_tokens(request(*inert)) for inert in INERT_PAIRS]
        for pair in pairs:
            controls = fixture.count_control_tokens(request(*pair))
            if controls not in allowed:  # a template may iterate over a string, so its length can matter
                same_length = (re.sub(r"\S", "é", fixture.renderer.escaper.escape_value(text)) for text in pair)
                assert controls == fixture.count_control_tokens(request(*same_length)), pair


def build_variables_conversation(first, second, names):
    return Conversation(
        (make_user_message("Q"),), (make_tool(),), template_variables=dict(zip(names, cycle([first, second])))
    )


@pytest.mark.sweep
@pytest.mark.parametrize("path", [*BUNDLED_TEMPLATES, *parametrize_corpus_files("templates/*.jinja", sample_step=4)])
def test_benign_requests_keep_ids_and_sampled_fragments_inject_no_tokens(path):
    fixture, rng = TemplateFixture(path), random.Random(0)
    histories = (
        AGENT_HISTORY,
        generate_history(rng),
        (make_user_message("Q"), make_assistant_message("A"), make_user_message("Q")),
    )
    for messages, tools, thinking in zip(histories, TOOL_SETS[::-1], (True, None, False), strict=True):
        prompt = fixture.renderer.render(Conversation(messages, tools, ReasoningSettings(thinking)))
        assert prompt.token_ids == fixture.tokenizer.encode(prompt.text).ids
    pairs = [(token[1:-1], token[:-1]) for token in fixture.tokens if len(token) > 2]
    pairs += rng.sample([pair for token in fixture.tokens for pair in get_token_fragments(token)], len(pairs))
    assert_no_token_injection(fixture, rng.sample(pairs, min(6, len(pairs))))


@pytest.mark.exhaustive
@pytest.mark.parametrize("path", [*BUNDLED_TEMPLATES, *parametrize_corpus_files("templates/*.jinja")])
def test_no_control_token_fragment_injects_token(path):
    fixture = TemplateFixture(path, quick=True)
    assert_no_token_injection(
        fixture, sorted({pair for token in fixture.tokens for pair in get_token_fragments(token)})
    )
