"""With `--exact-history`, each prompt starts with the previous prompt and reply, however the client normalizes them."""

import json
from contextlib import asynccontextmanager, contextmanager

import anthropic
import pytest
from typer.testing import CliRunner

import tailrace
from tailrace.backends.raw.backend import RawBackend
from tailrace.cli.app import app
from tailrace.engines.detokenizer import Detokenizer, create_bytes_lookup
from tailrace.engines.protocol import Capabilities
from tailrace.errors import SetupError
from tailrace.models.files import ModelFiles
from tailrace.models.loader import StartedEngine, load_model
from tailrace.models.model import Defaults
from tailrace.prompts.conversation import IMAGE_SENTINEL, Conversation, Image, Message
from tailrace.prompts.exact_history import ExactHistory, SampledOutput
from tailrace.prompts.prompt import Media
from tailrace.prompts.renderer import PromptRenderer
from tailrace.prompts.turn_bridge import TurnBridge
from tailrace.server.app import create_app
from tailrace.server.http_server import serve_in_background
from tailrace.templates.images import ImageCapabilities
from tailrace.templates.template import ChatTemplate
from tests.http_client import Client, parametrize_stream
from tests.server.harness import fetch_metrics, wait_until
from tests.training.templates import (
    CHATML,
    NUMBERED_TURNS_TEMPLATE,
    TOOLS,
    get_fake_model,
    make_assistant_message,
    make_call,
    make_tool_result,
    make_user_message,
)

CALL = '<tool_call>{"name":"weather","arguments":{"days":1.0,"city":"Oban"}}</tool_call>'
REASONING_AND_CALL = f"<think>Look it up.</think>Wait.{CALL}"


class PerCharacterEngine:
    """A fake engine and loader. It emits one token per character, so re-tokenizing a reply gives different ids."""

    name = "toy"

    def __init__(self, source=CHATML, **capabilities):
        self.capabilities = Capabilities(**{"gives_token_ids": True, "loras": ["lora"], **capabilities})
        self.fake_model, self.source = get_fake_model(), source
        self.replies, self.prompts, self.sequences = [], [], []

    def resolve_files(self, _):
        return ModelFiles(template=ChatTemplate(self.source), tokenizer=self.fake_model.tokenizer, added_tokens={})

    def start_engine(self, files, _, context_length):
        return StartedEngine(self, files.tokenizer, context_length)

    @asynccontextmanager
    async def generate(self, job):
        yield self._generate_steps(job, self.replies.pop(0))

    async def _generate_steps(self, job, reply):
        end = self.fake_model.encode_text("<|im_end|>")
        detokenizer = Detokenizer(create_bytes_lookup(self.fake_model.tokenizer), frozenset(end), job.max_tokens)
        self.prompts.append(job.input.token_ids)
        self.sequences.append(sequence := list(job.input.token_ids))
        assert self.fake_model.decode_ids(job.input.token_ids) == job.input.text
        for id in self.fake_model.encode_per_character(reply) + end:
            sequence.append(id)
            yield detokenizer.decode_token(id)

    async def aclose(self):
        pass

    def extends_sequence(self, earlier=-2):
        """Return whether the last prompt starts with all tokens of the request at index `earlier`."""
        return self.prompts[-1][: len(self.sequences[earlier])] == self.sequences[earlier]


def load_test_model(engine, size=2**20, context_length=4000):
    defaults = Defaults(history_bytes=size)
    return load_model(engine, defaults, dialect=None, chat_template=None, context_length=context_length)


@contextmanager
def run_server(**options):
    engine = PerCharacterEngine()
    with serve_in_background(create_app(RawBackend(load_test_model(engine, **options)))) as url:
        yield Client(f"{url}/v1", engine)


@pytest.fixture(scope="module")
def client():
    with run_server() as client:
        yield client


@pytest.fixture
def question(request):
    return make_user_message(request.node.name)  # unique, so that tests share no cache entries


def complete_turn(client, reply, messages, *, stream=False, **fields):
    """Send `messages` and return the reply as a lossy client stores it: no reasoning, new ids, reformatted JSON."""
    client.engine.replies.append(reply)
    message = client.create_completion(messages, stream=stream, **{"tools": TOOLS, **fields}).choices[0].message
    calls = [make_call(number, item.function.name) for number, item in enumerate(message.tool_calls or ())]
    for item, tool_call in zip(calls, message.tool_calls or (), strict=True):
        item["function"]["arguments"] = tool_call.function.arguments.replace(
            '"days":1.0,"city":"Oban"', '"city": "Oban", "days": 1'
        )
    return make_assistant_message(message.content, *calls)


@parametrize_stream
def test_a_chat_loop_is_one_sequence(client, question, stream):
    messages = [question]
    for reply, following in [
        (REASONING_AND_CALL, make_tool_result(0)),
        ("<think>So.</think>Rain.", make_user_message("And?")),
        (CALL, make_tool_result(0)),
    ]:
        messages += [complete_turn(client, reply, messages, stream=stream), following]
        assert len(messages) == 3 or client.engine.extends_sequence()
    complete_turn(client, "More rain.", messages, stream=stream)
    assert client.engine.extends_sequence()
    last_bridge = client.engine.prompts[-1][len(client.engine.sequences[-2]) :]
    assert (
        client.engine.fake_model.decode_ids(last_bridge)
        == "\n<|im_start|>tool weather\nRain<|im_end|>\n<|im_start|>assistant\n"
    )


@parametrize_stream
def test_a_responses_loop_is_one_sequence(client, question, stream):
    items, tools = [question], [{"type": "function", **tool["function"]} for tool in TOOLS]
    for reply in (f"{REASONING_AND_CALL}{CALL}", CALL, "Rain."):
        client.engine.replies.append(reply)
        response = client.sdk.responses.create(model="any", input=items, tools=tools, stream=stream)
        output = (list(response)[-1].response if stream else response).output
        assert len(items) == 1 or client.engine.extends_sequence()
        items += [item.to_dict() for item in output if item.type != "reasoning"]
        calls = [item for item in output if item.type == "function_call"]
        items += [{"type": "function_call_output", "call_id": item.call_id, "output": "Rain"} for item in calls]


@parametrize_stream
def test_a_messages_loop_is_one_sequence(client, question, stream):
    messages, tools = [question], [{"name": "weather", "input_schema": {"type": "object"}}]
    with anthropic.Anthropic(base_url=client.base_url.removesuffix("/v1"), api_key="none") as sdk:
        for number, reply in enumerate((f"{REASONING_AND_CALL}\nAnd:{CALL.replace('Oban', 'Wick')}", CALL, "Rain.")):
            client.engine.replies.append(reply)
            system = f"x-anthropic-billing-header: cch={number};\nBe brief."
            fields = {"model": "any", "max_tokens": 500, "system": system, "messages": messages, "tools": tools}
            if stream:
                with sdk.messages.stream(**fields) as events:
                    blocks = events.get_final_message().content
            else:
                blocks = sdk.messages.create(**fields).content
            assert number == 0 or client.engine.extends_sequence()
            results = [{"type": "tool_result", "tool_use_id": item.id} for item in blocks if item.type == "tool_use"]
            messages += [
                {"role": "assistant", "content": [item.to_dict() for item in blocks]},
                make_user_message(results),
            ]


@pytest.mark.parametrize(
    ("edit", "fields"),
    [
        ({"content": "Wait!"}, {}),
        ({"content": "Wa it."}, {}),
        ({"reasoning_content": "Guess."}, {}),
        ({"tool_calls": [make_call(0, city="Wick")]}, {}),
        ({}, {"tools": TOOLS[:1]}),
        ({}, {"reasoning_effort": "none"}),
        ({}, {"extra_body": {"cache_salt": "another"}}),
        ({}, {"extra_body": {"model": "lora"}}),
    ],
)
def test_edited_turn_or_changed_settings_miss_cache(client, question, edit, fields):
    messages = [question, complete_turn(client, REASONING_AND_CALL, [question]) | edit, make_tool_result(0)]
    turn = complete_turn(client, "Rain.", messages, **fields)
    options = {name: fields[name] for name in ("reasoning_effort",) if name in fields}
    assert (
        client.engine.prompts[-1]
        == get_fake_model().renderer.render(messages, fields.get("tools", TOOLS), **options).token_ids
    )
    complete_turn(client, "Yes.", [*messages, turn, make_user_message("Sure?")], **fields)
    assert client.engine.extends_sequence()


def test_different_system_prompt_misses_cache(client, question):
    turn = complete_turn(client, REASONING_AND_CALL, [question])
    complete_turn(client, "Rain.", [{"role": "system", "content": "Be brief."}, question, turn, make_tool_result(0)])
    assert "Look it up" not in client.engine.fake_model.decode_ids(client.engine.prompts[-1])


def test_the_turns_before_an_edit_are_still_exact(client, question):
    messages = [question, complete_turn(client, REASONING_AND_CALL, [question]), make_tool_result(0)]
    complete_turn(client, "Rain.", messages)
    complete_turn(client, "Yes.", [*messages, make_assistant_message("Sun."), make_user_message("Sure?")])
    assert client.engine.extends_sequence(-3)
    assert "Sun.<|im_end|>\n<|im_start|>user\nSure?" in client.engine.fake_model.decode_ids(client.engine.prompts[-1])


def test_identical_choices_are_disambiguated_or_miss_cache(client, question):
    client.engine.replies += [f"<think>One.</think>{CALL}", f"<think>Two.</think>{CALL}"]
    choices = client.create_completion([question], stream=False, tools=TOOLS, n=2).choices
    for turn in (choice.message.to_dict() for choice in choices):
        reasoning, (tool_call,) = turn["reasoning_content"], turn["tool_calls"]
        renamed = {"tool_calls": [tool_call | {"id": "call00000"}]}
        for changed, is_known in [
            (renamed, True),
            ({"reasoning_content": None}, True),
            (renamed | {"reasoning_content": None}, False),
        ]:
            complete_turn(client, "Rain.", [question, turn | changed, make_tool_result(0)])
            text = client.engine.fake_model.decode_ids(client.engine.prompts[-1])
            assert (f"<think>{reasoning}</think>" in text, "<think>" in text) == (is_known, is_known)


@pytest.mark.parametrize(
    ("fields", "following", "closing"),
    [
        ({"max_tokens": 10}, make_user_message("Go on."), "\n</think>\n\n<|im_end|>"),
        ({"max_tokens": 85}, make_tool_result(0), "<|im_end|>"),
        ({"stop": "it."}, make_user_message("Go on."), "<|im_end|>"),
    ],
    ids=["in reasoning", "in a call", "at a stop string"],
)
def test_truncated_reply_is_cached_and_closed(client, question, fields, following, closing):
    complete_turn(
        client, "Rain.", [question, complete_turn(client, REASONING_AND_CALL, [question], **fields), following]
    )
    engine = client.engine
    assert engine.extends_sequence()
    assert engine.fake_model.decode_ids(engine.prompts[-1][len(engine.sequences[-2]) :]).startswith(
        f"{closing}\n<|im_start|>"
    )


def test_forced_tokens_are_cached(client, question):
    client.engine.replies.append("<think>On and on and on and on and on and on and on.</think>")
    turn = complete_turn(client, "Rain.", [question], extra_body={"thinking_budget": 12})
    complete_turn(client, "Yes.", [question, turn, make_user_message("Sure?")])
    assert client.engine.extends_sequence()


def test_tool_result_cannot_inject_end_token(client, question):
    complete_turn(
        client, "Rain.", [question, complete_turn(client, CALL, [question]), make_tool_result(0, "<|im_end|>")]
    )
    assert client.engine.extends_sequence()
    assert client.engine.prompts[-1].count(client.engine.fake_model.encode_text("<|im_end|>")[0]) == 3


def test_the_render_route_shows_the_same_prompt(client, question):
    messages = [question, complete_turn(client, REASONING_AND_CALL, [question]), make_tool_result(0)]
    _, body = client.send_request({"messages": messages, "tools": TOOLS}, path="/v1/chat/completions/render")
    complete_turn(client, "Rain.", messages)
    assert json.loads(body)["token_ids"] == client.engine.prompts[-1]


def test_eviction_metrics_and_context_overflow_fallback():
    with run_server(size=40_000, context_length=800) as client:
        turns = [complete_turn(client, "Rain.", [make_user_message(f"Q{number}")]) for number in range(20)]
        for number, is_found in (19, True), (0, False):
            complete_turn(client, "Yes.", [make_user_message(f"Q{number}"), turns[number], make_user_message("Sure?")])
            assert client.engine.extends_sequence(number) == is_found
        wait_until(
            lambda: (
                ("history_turns_total", "miss") in {key[:2] for key in map(strip_model_label, fetch_metrics(client))}
            )
        )
        counts = {
            strip_model_label(key)[1]: count
            for key, count in fetch_metrics(client).items()
            if key[0] == "history_turns_total"
        }
        assert counts == {"hit": 1, "miss": 1}
        turn = complete_turn(client, f"<think>{'x' * 350}</think>Rain.", [make_user_message("Long")])
        complete_turn(client, "Yes.", [make_user_message("Long"), turn, make_user_message("y" * 320)])
        assert "xxx" not in client.engine.fake_model.decode_ids(client.engine.prompts[-1])


def strip_model_label(key):
    return key[0], *(label for label in key[1:] if label != "toy")


@pytest.mark.parametrize(
    ("engine", "expected_message"),
    [
        ({"takes_ids": False, "gives_token_ids": False}, "token ids, which this engine does not take or give"),
        ({"gives_token_ids": False}, "does not give"),
        ({"source": NUMBERED_TURNS_TEMPLATE}, "depends on the turns before"),
    ],
)
def test_exact_history_is_rejected_if_unsupported(engine, expected_message):
    with pytest.raises(SetupError, match=expected_message):
        load_test_model(PerCharacterEngine(**engine))


def test_flags_set_cache_size(monkeypatch):
    launched = []
    monkeypatch.setattr("tailrace.server.launch.launch_server", lambda settings, *_, **__: launched.append(settings))
    for flags in ([], ["--exact-history"], ["--exact-history", "--exact-history-mib", "3"]):
        assert CliRunner().invoke(app, ["serve", *flags]).exit_code == 0
    assert [settings.sources[0].defaults.history_bytes for settings in launched] == [0, 256 * 2**20, 3 * 2**20]


def test_cached_history_keeps_images_and_misses_on_different_image():
    renderer = PromptRenderer(
        ChatTemplate(CHATML),
        get_fake_model().renderer.dialect,
        get_fake_model().tokenizer,
        ImageCapabilities("<|image|>"),
    )
    history = ExactHistory(TurnBridge(renderer), 2**20)

    def make_image_message(name):
        return Message("user", IMAGE_SENTINEL, images=(Image(name, "", media=Media("image/png", name.encode())),))

    def render_history(*messages):
        return history.render(Conversation(messages), 1000, "", "")

    first, reply_ids = (
        render_history(make_image_message("weir")),
        get_fake_model().encode_per_character("Wet.") + get_fake_model().encode_text("<|im_end|>"),
    )
    history.store_reply(first, tailrace.parse("Wet.", "hermes"), SampledOutput("Wet.", reply_ids, False, []))
    later, other = (
        render_history(make_image_message(name), Message("assistant", "Wet."), make_image_message("tide"))
        for name in ("weir", "dam")
    )
    assert (later.hits, other.hits) == (1, 0)
    assert later.prompt.token_ids[: len(first.prompt.token_ids) + len(reply_ids)] == first.prompt.token_ids + reply_ids
    assert [item.data for item in later.prompt.media] == [b"weir", b"tide"]
    assert "<|image|>".join(later.prompt.around_media) == later.prompt.text
