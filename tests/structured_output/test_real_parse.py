"""OpenAI's `.parse()` on ordinary Pydantic models, with a real model behind `tailrace serve`."""

import datetime
from typing import Literal

import openai
import pytest
from pydantic import BaseModel, ConfigDict, Field

from tests.cli.serve_process import run_server_process
from tests.gguf_models import fetch_gguf_model
from tests.upstream.programs import UpstreamProcess


class Berth(BaseModel):
    code: str = Field(pattern=r"^[A-Z]{2}-\d{3}$")
    note: str = Field(max_length=1500)


class Visit(BaseModel):
    day: datetime.date
    ports: set[str]


class Manifest(BaseModel):
    model_config = ConfigDict(json_schema_extra={"oneOf": [{"required": ["port"]}, {"required": ["berth"]}]})

    crates: dict[Literal["fish", "salt"], int]
    flags: set[Literal["wet", "dry"]]
    port: str = ""
    berth: str = ""


class EdgeCases(BaseModel):
    token: Literal["<|end_of_text|>"]
    verse: str = Field(pattern=r"^(.{1,80}\n?){1,10}$")


def request_parsed(client, prompt, **fields):
    messages = [{"role": "user", "content": prompt}]
    return client.sdk.chat.completions.parse(model="any", messages=messages, temperature=0, max_tokens=120, **fields)


def get_reported_keywords(reply):
    return [notice["raw"].split()[-1] for notice in getattr(reply, "tailrace", {}).get("notices", ())]


class ParseTests:
    @pytest.mark.parametrize(
        ("model_class", "prompt", "keywords"),
        [
            (Berth, "Give berth ab12 as JSON with its code, and the note: deep.", []),
            (Visit, "On Tuesday we visit Oban and Wick. Give the day and the ports as JSON.", ["uniqueItems"]),
            pytest.param(
                EdgeCases, "Give JSON with a token, and the verse: Ebb.", ["pattern"], marks=pytest.mark.exhaustive
            ),
        ],
        ids=["pattern and length", "date and set", "control token"],
    )
    def test_response_format_is_parsed(self, client, model_class, prompt, keywords):
        reply = request_parsed(client, prompt, response_format=model_class)
        assert (type(reply.choices[0].message.parsed), get_reported_keywords(reply)) == (model_class, keywords)

    @pytest.mark.exhaustive
    def test_enum_keys_set_and_one_of_are_enforced(self, client):
        schema = Manifest.model_json_schema()  # the SDK's strict form would require both `port` and `berth`
        response_format = {"type": "json_schema", "json_schema": {"name": "manifest", "schema": schema}}
        prompt = "Give JSON: 3 crates of herring and 2 of salt, flags wet and wet, port Oban, berth 4."
        reply = request_parsed(client, prompt, response_format=response_format)
        manifest = Manifest.model_validate_json(reply.choices[0].message.content)
        assert (len(manifest.model_fields_set & {"port", "berth"}), get_reported_keywords(reply)) == (1, [])

    @pytest.mark.exhaustive
    def test_strict_tool_is_parsed(self, client):
        tools = [openai.pydantic_function_tool(Berth)]
        reply = request_parsed(
            client, "Book berth ab12. Note: deep.", tools=tools, tool_choice="required", parallel_tool_calls=False
        )
        assert (
            type(reply.choices[0].message.tool_calls[0].function.parsed_arguments),
            get_reported_keywords(reply),
        ) == (Berth, [])


@pytest.mark.model
class TestGguf(ParseTests):
    @pytest.fixture(scope="class")
    @classmethod
    def client(cls):
        with run_server_process(fetch_gguf_model(), "--context-length", "1024") as (client, _):
            yield client


@pytest.mark.heavy
class TestLlamaServer(ParseTests):
    @pytest.fixture(scope="class")
    @classmethod
    def client(cls):
        with UpstreamProcess("llamacpp") as upstream, run_server_process("--upstream", upstream.url) as (client, _):
            yield client
