"""Measures the support matrix in families.md. To regenerate it, run `python -m tests.models.support_matrix`."""

import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import openai

from tailrace.backends.raw.backend import RawBackend
from tailrace.dialect_detection.resolver import resolve_dialect
from tailrace.errors import SetupError
from tailrace.models.config import InProcessRuntime, ModelSource, UpstreamRuntime
from tailrace.models.resolvers.huggingface import resolve_hf_files
from tailrace.models.resolvers.tokenizer import HF_TOKENIZER_FILE, TEKKEN_FILE, TIKTOKEN_FILE
from tailrace.prompts.conversation import Conversation, Message
from tailrace.prompts.renderer import PromptRenderer
from tailrace.server.app import create_app
from tailrace.server.http_server import serve_in_background
from tests.http_client import Client, summarize_completion
from tests.models.families import CONTEXT_LENGTH, FAMILIES, write_model
from tests.upstream.programs import UpstreamProcess

ROOT = Path(__file__).parents[2]
MATRIX_PATH = ROOT / "tests/models/families.md"
CONVERTER = ROOT / "scripts/engines/get-converter.sh"
GGUF_ENGINES = ("GGUF", "llama-server")
ENGINES = ("transformers", "MLX", *GGUF_ENGINES)
STARTS_COLUMN, SCHEMA_COLUMN = "Starts on", "Renders full tool schemas"
FORCED_CALL_COLUMN, PREFIX_REUSE_COLUMN = "Can be forced to call on", "Reuses its prefix on"
MOCK_COLUMN = "Mock model"
COLUMNS = ("Model", STARTS_COLUMN, SCHEMA_COLUMN, FORCED_CALL_COLUMN, PREFIX_REUSE_COLUMN, MOCK_COLUMN)


def make_tool(name, properties, **schema):
    parameters = {"type": "object", "properties": properties, "required": list(properties), **schema}
    return {"type": "function", "function": {"name": name, "description": "zz_tool_text", "parameters": parameters}}


# Each word that starts with `zz_` must reach the prompt.
_LEG = {"type": "object", "properties": {"zz_leg_port": {"type": "string", "description": "zz_leg_text"}}}
NESTED_TOOL = make_tool(
    "zz_plan",
    {
        "zz_first": {"$ref": "#/$defs/Leg"},
        "zz_tide": {"anyOf": [{"type": "string", "enum": ["zz_ebb", "zz_flood"]}, {"type": "null"}]},
        "zz_crew": {"type": "array", "items": {"type": "object", "properties": {"zz_rank": {"enum": ["zz_mate"]}}}},
        "description": {"type": "string", "description": "zz_description_text"},
    },
    **{"$defs": {"Leg": _LEG}},
)
PORTS = ["Oban", "Wick"]
PORT_TOOL = make_tool("tide_table", {"port": {"type": "string", "enum": PORTS}}, additionalProperties=False)
SYSTEM = {"role": "system", "content": "Mind the weir. " * 40}
QUESTION = {"role": "user", "content": "When is high tide?"}


def find_missing_words(files):
    """Return the names, enum values and descriptions of a nested tool that are missing from the prompt."""
    renderer = PromptRenderer(files.template, resolve_dialect(files.template, None).dialect, files.tokenizer)
    text = renderer.render(Conversation((Message("user", "Hello"),), tools=(NESTED_TOOL,))).text
    return [word for word in re.findall(r"zz_\w+", json.dumps(NESTED_TOOL)) if word not in text]


def convert_to_gguf(*model_directories):
    python = subprocess.check_output([CONVERTER], text=True).strip()
    subprocess.run(
        [python, Path(__file__).with_name("to_gguf.py"), *model_directories],
        env=os.environ | {"PYTHONPATH": str(ROOT / "src")},
        check=True,
    )


@contextmanager
def serve_model(model_directory, engine):
    with ExitStack() as stack:
        name, gguf = str(model_directory), str(model_directory / "model.gguf")
        if engine in GGUF_ENGINES and not Path(gguf).exists():
            raise SetupError("it was not converted to GGUF")
        if engine == "llama-server":
            program = UpstreamProcess(
                "llamacpp", "--model", gguf, "--ctx-size", CONTEXT_LENGTH, "--chat-template", "chatml"
            )
            try:
                source = ModelSource(name, UpstreamRuntime(stack.enter_context(program).url))
            except AssertionError as error:
                raise SetupError(str(error)[-600:]) from error
        else:
            source = ModelSource(gguf if engine == "GGUF" else name, InProcessRuntime(engine.lower(), "cpu"))
        if engine == "MLX":
            import mlx.core

            mlx.core.disable_compile()  # on a CPU it invokes a C++ compiler, which takes seconds
        url = stack.enter_context(serve_in_background(create_app(RawBackend(source.load()))))
        yield Client(f"{url}/v1")


class SupportProbe:
    """Checks of one model on one engine, through the openai SDK. Each method raises if its check fails."""

    def __init__(self, family, model_directory, client, engine):
        self._family, self._client, self._engine = family, client, engine
        self._tokenizer = resolve_hf_files(str(model_directory)).tokenizer

    def assert_generates(self):
        assert re.fullmatch("[a-j]{4}", self._generate_text(QUESTION)[0])

    def assert_forces_call(self):
        biases = self._build_logit_bias(self._family.biased_tokens.split(), 60) | self._build_logit_bias(
            self._family.end_tokens.split(), 90
        )
        whitespace_ids = self._tokenizer.encode(" \t\r\n", add_special_tokens=False).ids
        fields = {
            "tools": [PORT_TOOL],
            "logit_bias": biases | dict.fromkeys(whitespace_ids, -30),
            "parallel_tool_calls": False,
        }
        for choice in ("required", {"type": "function", "function": {"name": "tide_table"}}):
            reply = summarize_completion(self._request_chat([QUESTION], tool_choice=choice, max_tokens=200, **fields))
            calls = [
                (name, json.loads(arguments)) for name, arguments in reply.calls if reply.finish_reason != "length"
            ]
            assert calls in [[("tide_table", {"port": port})] for port in PORTS], reply

    def assert_reuses_prefix(self):
        """Assert that a tool result, a new user message and a new conversation each reuse most of the first prompt."""
        call = {
            "id": "abcDEF123",
            "type": "function",
            "function": {"name": "tide_table", "arguments": '{"port": "Oban"}'},
        }
        step = [
            {"role": "assistant", "reasoning_content": "Look it up.", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": "06:10"},
        ]
        turn = [{"role": "assistant", "content": "At six."}, {"role": "user", "content": "And tomorrow?"}]
        first = self._generate_text(SYSTEM, QUESTION)[1].prompt_tokens
        for rest in ([QUESTION, *step], [QUESTION, *step, *turn], [{"role": "user", "content": "Give this a title."}]):
            text, usage = self._generate_text(SYSTEM, *rest)
            assert usage.prompt_tokens_details.cached_tokens >= 0.8 * first, (first, usage)
        if self._engine in ("transformers", "MLX"):  # llama.cpp does not support `cache_salt`
            assert text == self._generate_text(SYSTEM, *rest, extra_body={"cache_salt": "cold"})[0]

    def _generate_text(self, *messages, **fields):
        reply = self._request_chat(
            messages, tools=[PORT_TOOL], max_tokens=4, logit_bias=self._build_logit_bias("abcdefghij", 100), **fields
        )
        return summarize_completion(reply).content or summarize_completion(reply).reasoning or "", reply.usage

    def _request_chat(self, messages, **fields):
        return self._client.create_completion(messages, stream=False, temperature=0, **fields)

    def _build_logit_bias(self, tokens, bias):
        return {self._tokenizer.token_to_id(token): bias for token in tokens}


def collect_failures(family, model_directory, engine):
    """Return the failure reason for each column whose check fails on `engine`."""
    try:
        with serve_model(model_directory, engine) as client:
            probe = SupportProbe(family, model_directory, client, engine)
            steps = {
                STARTS_COLUMN: probe.assert_generates,
                FORCED_CALL_COLUMN: probe.assert_forces_call,
                PREFIX_REUSE_COLUMN: probe.assert_reuses_prefix,
            }
            return {column: cause for column, step in steps.items() if (cause := _run_check(step))}
    except SetupError as error:
        return dict.fromkeys([STARTS_COLUMN, FORCED_CALL_COLUMN, PREFIX_REUSE_COLUMN], str(error))


def _run_check(step):
    try:
        return step()
    except (AssertionError, openai.APIError) as error:
        return repr(error)


def read_matrix_row(family):
    line = next(
        line for line in MATRIX_PATH.read_text(encoding="utf-8").splitlines() if line.startswith(f"| {family.name} |")
    )
    return dict(zip(COLUMNS, line.strip("| ").split(" | "), strict=True))


def _update_row(family, changes):
    line = f"| {' | '.join((read_matrix_row(family) | changes).values())} |"
    page = re.sub(rf"(?m)^\| {re.escape(family.name)} \|.*$", line, MATRIX_PATH.read_text(encoding="utf-8"), count=1)
    MATRIX_PATH.write_text(page, encoding="utf-8")


def _update_file_columns(family, model_directory):
    file = next(name for name in (HF_TOKENIZER_FILE, TEKKEN_FILE, TIKTOKEN_FILE) if (model_directory / name).exists())
    template = "its own" if family.template else "mistral-common's" if file == TEKKEN_FILE else "our"
    renders_schema = "No" if find_missing_words(resolve_hf_files(str(model_directory))) else "Yes"
    _update_row(
        family, {SCHEMA_COLUMN: renders_schema, MOCK_COLUMN: f"`{family.model_type}`, `{file}`, {template} template"}
    )


def _update_engine_columns(family, model_directory, engine):
    failed = collect_failures(family, model_directory, engine)
    print(family.name, engine, {cause: column for column, cause in failed.items()} or "passes", flush=True)
    for column in (STARTS_COLUMN, FORCED_CALL_COLUMN, PREFIX_REUSE_COLUMN):
        listed = {*read_matrix_row(family)[column].split(", "), engine} - ({engine} if column in failed else set())
        _update_row(family, {column: ", ".join(each for each in ENGINES if each in listed) or "None"})


def write_table(names):
    """Update the table for the families and engines in `names`. Each defaults to all if none is named."""
    families = [family for family in FAMILIES if str(family) in names] or FAMILIES
    engines = [engine for engine in ENGINES if engine in names] or ENGINES
    with TemporaryDirectory() as root:
        model_directories = [Path(root, str(family)) for family in families]
        for family, model_directory in zip(families, model_directories, strict=True):
            model_directory.mkdir()
            _update_file_columns(family, write_model(family, model_directory))
        if set(engines) & set(GGUF_ENGINES):
            convert_to_gguf(*model_directories)
        for engine, (family, model_directory) in product(engines, zip(families, model_directories, strict=True)):
            _update_engine_columns(family, model_directory, engine)


if __name__ == "__main__":
    write_table(sys.argv[1:])
