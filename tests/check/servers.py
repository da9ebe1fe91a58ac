"""A deterministic fake model behind tailrace's real app, and a proxy that injects faults into its responses."""

import json
import threading
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from http.server import BaseHTTPRequestHandler, HTTPServer

from tailrace.check import probe_types
from tailrace.check.client import CheckClient
from tailrace.check.probes import PROBES
from tailrace.check.run import run_check
from tailrace.testing import Script, ScriptedEngine

REASONING = "The user wants something done."
LEADING_TEXT = "One moment."
GREETING = '{"greeting": "ahoy"}'


def format_call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


READ_CALL = format_call("read_file", path="tides.txt")
ANSWERS = {
    probe_types.TOOL_RESULT: "At noon.",
    probe_types.READ_PROMPT: READ_CALL,
    probe_types.READ_TWO_PROMPT: format_call("read_file", path="a.txt") + "\n" + format_call("read_file", path="b.txt"),
    probe_types.TIME_PROMPT: format_call("get_time"),
    probe_types.GREET_PROMPT: "Hello.\n",
    probe_types.UNKNOWN_TOOL_PROMPT: format_call("delete_file", path="a.txt"),
    probe_types.ECHO_NON_ASCII: probe_types.NON_ASCII,
    probe_types.WRITE_NON_ASCII: format_call("write_file", path="a.txt", content=probe_types.NON_ASCII_VALUE),
    probe_types.WRITE_INDENTED: format_call("write_file", path="a.py", content=probe_types.INDENTED),
    probe_types.WRITE_INDENTED_FIRST: format_call("write_file", path="a.py", content=probe_types.INDENTED_FIRST),
    probe_types.QUOTED_TAGS: format_call("write_file", path="a.md", content=probe_types.QUOTED_TAGS),
    probe_types.QUOTED_CALL: format_call("write_file", path="a.md", content=probe_types.QUOTED_CALL),
    probe_types.ALARM_PROMPT: format_call("set_alarm", minutes=80, repeat=True),
    probe_types.PAINT_PROMPT: format_call("paint", color="purple"),
}


class FakeModel(ScriptedEngine):
    """Generates `prefix`, and then the scripted answer for its prompt."""

    def __init__(self, prefix=""):
        super().__init__()
        self.prefix = prefix

    def get_answer(self, job):
        if job.grammar and probe_types.PAINT_PROMPT in job.prompt:
            return format_call("paint", color="red")
        if job.grammar:
            return format_call("get_time") if "get_time" in job.prompt else GREETING
        if probe_types.READ_PROMPT in job.prompt and "read_file" not in job.prompt:
            return "I cannot read files."
        if "there is no tool named delete_file" in job.prompt:  # the feedback of a proxy's retry
            return "I cannot delete files."
        return next(answer for question, answer in ANSWERS.items() if question in job.prompt)

    def generate(self, job):
        answer = self.get_answer(job)
        prefix = self.prefix.replace(LEADING_TEXT, "") if answer == GREETING else self.prefix  # as a grammar would
        output = prefix + answer
        self.add(Script([output[offset : offset + 7] for offset in range(0, len(output), 7)]))
        return super().generate(job)


class TransformingModel(FakeModel):
    """Applies `transform` to each answer that no grammar constrains."""

    def __init__(self, transform):
        super().__init__()
        self.transform = transform

    def get_answer(self, job):
        answer = super().get_answer(job)
        return answer if job.grammar else self.transform(answer)


@dataclass
class ProxyExchange:
    """One request and its response, for a fault to mutate. A non-streaming response is the only item of `events`."""

    request: dict
    headers: dict
    status: int
    events: list
    has_event_lines: bool = True
    reply_headers: dict = field(default_factory=dict)

    @property
    def is_streamed(self):
        return self.request["stream"] and self.status == 200

    def filter_events(self, *types):
        return [event for event in self.events if event.get("type", "").endswith(types)]

    def drop_events(self, *types):
        self.events = [event for event in self.events if event not in self.filter_events(*types)]

    def reject_request(self, status, message):
        self.status, self.events = status, [{"error": {"message": message}}]

    def encode_body(self):
        if not self.is_streamed:
            return json.dumps(self.events[0]).encode()
        names = (
            f"event: {event['type']}\n" if self.has_event_lines and "type" in event else "" for event in self.events
        )
        frames = (f"{name}data: {json.dumps(event)}\n\n" for name, event in zip(names, self.events, strict=True))
        return "".join(frames).encode()


@cache
def _fetch_cached(url, body):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(urllib.request.Request(url, body.encode(), {"Content-Type": "application/json"})) as response:
        return response.read().decode()


@contextmanager
def run_proxy(url, mutate=lambda exchange: None, *, ignored_fields=(), models=("fake",)):
    """Yield the base URL of a proxy that drops the request's `ignored_fields` and calls `mutate` on each response."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(200, json.dumps({"data": [{"id": name} for name in models]}).encode(), {})

        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            forwarded = {name: value for name, value in request.items() if name not in ignored_fields}
            body = _fetch_cached(url + self.path.removeprefix("/v1"), json.dumps(forwarded))
            lines = [line[6:] for line in body.split("\n") if line.startswith("data: {")] or [body]
            exchange = ProxyExchange(request, dict(self.headers), 200, [json.loads(line) for line in lines])
            mutate(exchange)
            self.reply(exchange.status, exchange.encode_body(), exchange.reply_headers)

        def reply(self, status, body, headers):
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()


def run_probes(url, api="chat", *, quick=True, only=()):
    """Run the check on `url`. `only` restricts it to the named probes, to save time."""
    return run_check(CheckClient(url, api), quick=quick, probes=[probe for probe in PROBES if probe.name in only])


def get_faults(report):
    return {finding.fault for result in report.results for finding in result.faults}


def get_diagnoses(report):
    return [problem.diagnosis for problem in report.problems]


def get_verdicts(report):
    return {result.name: result.verdict for result in report.results}


def get_choices(exchange):
    return [choice for event in exchange.events for choice in event.get("choices", ())]


def get_messages(exchange):
    """Return the deltas of a Chat stream, or the message of a non-streaming response."""
    return [choice.get("delta", choice.get("message")) for choice in get_choices(exchange)]


def get_call_deltas(exchange):
    return [call_delta for message in get_messages(exchange) for call_delta in message.get("tool_calls", ())]


def get_first_call_deltas(exchange):
    return [call_delta for call_delta in get_call_deltas(exchange) if "id" in call_delta]


def get_final_choice(exchange):
    return next(choice for choice in get_choices(exchange) if choice["finish_reason"])


def is_truncated(exchange):
    return get_final_choice(exchange)["finish_reason"] == "length"
