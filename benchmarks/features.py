"""Times every feature through its public interface: python benchmarks/features.py [--rounds N] [FILTER]

Each case runs on a small input and on one 100 times as large: about 1,000 and 100,000 characters, or 1 and 100 turns,
tools or schema properties. A result is the median CPU time of the process that does the work: this one for the
library, a child for the CLI, and `tailrace serve` in front of a mock upstream for a route. Every result is checked.
"""

import argparse
import json
import re
import resource
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import median
from tempfile import NamedTemporaryFile
from urllib.request import Request, urlopen

from harness import sample_inputs as inputs
from harness.apis import APIS, CHAT, COMPLETIONS, OLLAMA_CHAT, OLLAMA_GENERATE, RESPONSES, Api, Json
from harness.processes import (
    CHAT_MODEL_NAME,
    Server,
    start_mock_upstream,
    start_tailrace,
    start_tailrace_with_chat_model,
    start_tailrace_with_vision_model,
)
from harness.workloads import Workload
from huggingface_hub import hf_hub_download

import tailrace
from tailrace.models.config import DEMO_MODEL

SCALES = (1, 100)
WARM_UP_HISTORY_COUNT = 10  # enough new tokens to start the load of fastokens
CHUNK_FIELDS = {"id": "chatcmpl-0", "object": "chat.completion.chunk", "created": 1, "model": "mock"}
SAVE_TOOLS = [{"type": "function", "function": {"name": "save"}}]
type Case = Callable[[int], float]  # builds an input of a scale, and returns the CPU seconds that it took


def time_call(function: Callable[[], object], get_cpu_seconds: Callable[[], float] = time.process_time) -> float:
    """Return the CPU seconds of `function`, whose result must be truthy."""
    before = get_cpu_seconds()
    result = function()
    elapsed = get_cpu_seconds() - before
    assert result, f"{function} returned {result!r}"
    return elapsed


class LibraryCases:
    def __init__(self) -> None:
        self._renderer = tailrace.Renderer.load(DEMO_MODEL)
        self._template = Path(hf_hub_download(DEMO_MODEL, "chat_template.jinja")).read_text()

    def iter_cases(self) -> Iterator[tuple[str, Case]]:
        yield "parse", partial(self._time_output, lambda text: tailrace.parse(text, "hermes", SAVE_TOOLS).calls)
        yield "Parser, streamed", partial(self._time_output, self._parse_stream)
        yield "guess", partial(self._time_output, tailrace.guess)
        yield "mend", partial(self._time_output, self._mend_response)
        yield "mend, streamed", partial(self._time_output, self._mend_stream)
        yield "detect", partial(self._time_template, tailrace.detect)
        yield "learn", partial(self._time_template, tailrace.learn)
        yield "Renderer.render", partial(self._time_history, self._renderer.render)
        yield "Renderer.sample", partial(self._time_history, self._renderer.sample)
        yield "Renderer.extend", self._time_extension
        yield "Renderer.parse", self._time_token_parsing

    def _time_output(self, function: Callable[[str], object], scale: int) -> float:
        return time_call(partial(function, inputs.make_output(scale)))

    def _time_history(self, function: Callable[[list[Json]], object], scale: int) -> float:
        return time_call(partial(function, inputs.make_history(scale)))

    def _time_template(self, function: Callable[[str], object], scale: int) -> float:
        comment = inputs.make_text(1000 * scale).replace("#}", "")
        return time_call(partial(function, f"{{# {comment} #}}{self._template}"))

    def _time_extension(self, scale: int) -> float:
        token_ids = self._renderer.sample(inputs.make_history(scale)).token_ids
        return time_call(partial(self._renderer.extend, token_ids, inputs.make_history(1)[:1]))

    def _time_token_parsing(self, scale: int) -> float:
        question, answer = inputs.make_history(1)[0], {"role": "assistant", "content": inputs.make_text(1000 * scale)}
        sample = self._renderer.sample([question, answer])
        reply_ids = [token_id for token_id, is_output in zip(sample.token_ids, sample.mask, strict=True) if is_output]
        return time_call(lambda: self._renderer.parse(reply_ids).content)

    def _parse_stream(self, text: str) -> object:
        parser = tailrace.Parser("hermes", SAVE_TOOLS)
        events = [event for token in inputs.split_into_tokens(text) for event in parser.feed(token)]
        return tailrace.Reply.from_events(events + parser.finish()).calls

    def _mend_response(self, text: str) -> object:
        choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
        return tailrace.mend({"choices": [choice]}, SAVE_TOOLS)["choices"][0]["message"]["tool_calls"]

    def _mend_stream(self, text: str) -> bool:
        choices = chain(
            ({"index": 0, "delta": {"content": token}} for token in inputs.split_into_tokens(text)),
            [{"index": 0, "delta": {}, "finish_reason": "stop"}],
        )
        chunks = ({**CHUNK_FIELDS, "choices": [choice]} for choice in choices)
        [last_chunk] = deque(tailrace.mend(chunks, SAVE_TOOLS), maxlen=1)
        return last_chunk["choices"][0]["finish_reason"] == "tool_calls"


def build_user_message(token_count: int = 1, literal: str | None = None) -> Json:
    return {"role": "user", "content": Workload(0, token_count, literal=literal).format_as_text()}


class RouteCases:
    def __init__(self, server: Server) -> None:
        self._server = server

    def iter_cases(self) -> Iterator[tuple[str, Case]]:
        for api in (*APIS, OLLAMA_CHAT):
            yield f"{api.name}, history", partial(self._time_history, api.path, api, b" 0.0@")
        for model, suffix in ((DEMO_MODEL, ""), (CHAT_MODEL_NAME, ", chat upstream")):
            for api in (*APIS, OLLAMA_CHAT) if suffix else (*APIS, OLLAMA_CHAT, OLLAMA_GENERATE, COMPLETIONS):
                yield f"{api.name}, output{suffix}", partial(self._time_output, api, model, False)
                yield f"{api.name}, streamed{suffix}", partial(self._time_output, api, model, True)
        yield "Chat, render", partial(self._time_history, f"{CHAT.path}/render", CHAT, b"token_ids")
        yield "Chat, tools", partial(self._time_tools, False)
        yield "Grammar, strict tools", partial(self._time_tools, True)
        yield "Grammar, JSON Schema", self._time_schema
        yield "Recovery, empty replies", self._time_recovery
        yield "Image, chat upstream", self._time_image
        yield "Store, next turn", self._time_next_turn
        yield "Store, input items", self._time_input_items
        yield "Inspector, parse", self._time_inspector

    def iter_vision_cases(self) -> Iterator[tuple[str, Case]]:
        for image_format in ("png", "jpeg"):
            yield f"Image, decoded {image_format.upper()}", partial(self._time_image_decoding, image_format)

    def _send_request(self, path: str, body: Json | None) -> bytes:
        url = self._server.url.removesuffix("/v1" if path.startswith(("/inspector/", "/api/")) else "") + path
        with urlopen(
            Request(url, body and json.dumps(body).encode(), {"Content-Type": "application/json"})
        ) as response:
            return response.read()

    def _time_request(self, path: str, body: Json | None, expected: bytes) -> float:
        before = self._server.get_precise_cpu_seconds()
        content = self._send_request(path, body)
        assert expected in content, f"{path} returned {content[-1000:]!r}"
        return self._server.get_precise_cpu_seconds() - before

    def _time_history(self, path: str, api: Api, expected: bytes, scale: int) -> float:
        body = api.build_body([*inputs.make_history(scale), build_user_message()], [])
        return self._time_request(path, body, expected)

    def _time_output(self, api: Api, model: str, is_streaming: bool, scale: int) -> float:
        """The mock sends 20 tokens for each unit of `scale`, with no pause, so that many share a socket read."""
        body = api.build_body([build_user_message(20 * scale)], []) | {"model": model, "stream": is_streaming}
        return self._time_request(api.path, body, b" 0.%d@" % (20 * scale - 1))

    def _time_tools(self, is_strict: bool, scale: int) -> float:
        body = {"messages": [build_user_message()], "tools": inputs.make_chat_tools(scale, is_strict=is_strict)}
        return self._time_request(CHAT.path, body, b" 0.0@")

    def _time_schema(self, scale: int) -> float:
        json_schema = {"name": "rows", "schema": {"type": "array", "items": inputs.make_schema(scale)}}
        response_format = {"type": "json_schema", "json_schema": json_schema}
        body = {"messages": [build_user_message(literal="[]")], "response_format": response_format}
        return self._time_request(CHAT.path, body, b'"content":"[]"')

    def _time_recovery(self, scale: int) -> float:
        body = {"messages": [*inputs.make_history(scale), build_user_message(literal=" ")], "stream": True}
        return self._time_request(CHAT.path, body, b"(3 in all)")

    def _time_image(self, scale: int) -> float:
        image = {"role": "user", "content": [{"type": "input_image", "image_url": inputs.make_image_url(scale)}]}
        items = [image, {"role": "assistant", "content": "Noise."}, build_user_message()]
        return self._time_request(RESPONSES.path, {"model": CHAT_MODEL_NAME, "input": items}, b" 0.0@")

    def _time_image_decoding(self, image_format: str, scale: int) -> float:
        image = {"type": "image_url", "image_url": {"url": inputs.make_image_url(scale, image_format)}}
        return self._time_request(CHAT.path, {"messages": [{"role": "user", "content": [image]}]}, b"Images: 1")

    def _store_response(self, scale: int) -> str:
        body = {"input": [*inputs.make_history(scale), build_user_message()]}
        return json.loads(self._send_request(RESPONSES.path, body))["id"]

    def _time_next_turn(self, scale: int) -> float:
        body = {"input": [build_user_message()], "previous_response_id": self._store_response(scale)}
        return self._time_request(RESPONSES.path, body, b" 0.0@")

    def _time_input_items(self, scale: int) -> float:
        return self._time_request(f"/responses/{self._store_response(scale)}/input_items?limit=100", None, b"ORDER")

    def _time_inspector(self, scale: int) -> float:
        body = {"dialect": "hermes", "text": inputs.make_output(scale), "tools": SAVE_TOOLS}
        return self._time_request("/inspector/parse", body, b"complete")


def time_command(arguments: list[str], scale: int) -> float:
    command, text = [sys.executable, "-m", "harness.instrumented_server", *arguments], inputs.make_output(scale)
    run_command = partial(subprocess.check_output, command, input=text.encode(), cwd=Path(__file__).parent)
    return time_call(run_command, lambda: sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]))


def time_server_startup(upstream: Server, _scale: int) -> float:
    with start_tailrace(upstream) as server:
        return server.get_precise_cpu_seconds()


def load_fast_tokenizer(history_case: Case, get_cpu_seconds: Callable[[], float]) -> None:
    """Trigger the background load of fastokens and wait for its end, so that no case is charged for it."""
    for _ in range(WARM_UP_HISTORY_COUNT):
        history_case(SCALES[-1])
    while time_call(lambda: time.sleep(0.5) or True, get_cpu_seconds) > 0.02:
        pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a regular expression that selects cases by name")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with ExitStack() as stack:
        upstream = stack.enter_context(start_mock_upstream())
        server = stack.enter_context(start_tailrace_with_chat_model(upstream))
        vision_server = stack.enter_context(start_tailrace_with_vision_model())
        tools_file = stack.enter_context(NamedTemporaryFile("w", suffix=".json"))
        print(json.dumps(SAVE_TOOLS), file=tools_file, flush=True)
        cases = {
            **dict(LibraryCases().iter_cases()),
            **dict(RouteCases(server).iter_cases()),
            **dict(RouteCases(vision_server).iter_vision_cases()),
            "CLI, parse": partial(time_command, ["parse", "--dialect", "hermes", "--tools", tools_file.name]),
        }
        fixed_cases = {
            "CLI, --help": partial(time_command, ["--help"]),
            "Server startup": partial(time_server_startup, upstream),
        }
        load_fast_tokenizer(cases["Renderer.render"], time.process_time)
        load_fast_tokenizer(cases["Chat, history"], server.get_precise_cpu_seconds)
        print(f"{'CPU milliseconds':<36} {'Small':>8} {'Large':>8}")
        for name, case in (cases | fixed_cases).items():
            if re.search(arguments.filter, name):
                scales = SCALES if name in cases else SCALES[:1]
                case(1)  # to warm up
                samples = [[case(scale) for scale in scales] for _ in range(arguments.rounds)]
                cells = (f"{median(column) * 1e3:8.1f}" for column in zip(*samples, strict=True))
                print(f"{name:<36}", *cells, flush=True)


if __name__ == "__main__":
    main()
