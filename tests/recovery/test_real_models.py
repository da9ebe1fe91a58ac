"""A real model rescues a turn whose first attempt is injected, so that the failure does not depend on chance."""

from contextlib import ExitStack
from dataclasses import replace

import pytest

from tailrace.backends.raw.backend import RawBackend
from tailrace.models.config import InProcessRuntime, ModelSource, UpstreamRuntime
from tailrace.server.app import create_app
from tailrace.server.http_server import serve_in_background
from tests.gguf_models import fetch_gguf_model
from tests.http_client import TIDE_TOOL, Client, summarize_completion
from tests.recovery.engines import InjectingEngine
from tests.upstream.programs import GRANITE, UpstreamProcess

QUESTION = [{"role": "user", "content": "When is high tide in Oban?"}]


@pytest.fixture(
    scope="module",
    params=[
        pytest.param("transformers", marks=pytest.mark.model),
        pytest.param("gguf", marks=pytest.mark.model),
        pytest.param("llama-server", marks=pytest.mark.heavy),
    ],
)
def real_client(request):
    with ExitStack() as stack:
        if request.param == "llama-server":
            source = ModelSource(
                None, UpstreamRuntime(stack.enter_context(UpstreamProcess("llamacpp")).url, None, None)
            )
        elif request.param == "gguf":
            source = ModelSource(str(fetch_gguf_model()), InProcessRuntime(), context_length=2048)
        else:
            source = ModelSource(GRANITE, InProcessRuntime("transformers"))
        model = source.load()
        engine = InjectingEngine(model)
        url = stack.enter_context(serve_in_background(create_app(RawBackend(replace(model, engine=engine)))))
        yield Client(f"{url}/v1", engine)


@pytest.mark.parametrize(
    ("failed_output", "action"),
    [
        ('<tool_call>\n{"name": "tide_table", "arguments": {"port": "Ob', "rewind"),
        ('<tool_call>\n{"name": "tide_table", "arguments": {}}\n</tool_call>', "feedback"),
    ],
    ids=["rewind", "feedback"],
)
def test_retry_rescues_the_turn(real_client, failed_output, action):
    real_client.engine.injected_output = failed_output
    reply = real_client.create_completion(QUESTION, stream=False, tools=[TIDE_TOOL], temperature=0, max_tokens=60)
    assert summarize_completion(reply).calls == [("tide_table", '{"port": "Oban"}')]
    assert [notice["kind"] for notice in reply.tailrace["notices"]] == [action]
