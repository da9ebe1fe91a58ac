"""A model on Ollama needs no MODEL argument if Ollama's GGUF blob is readable."""

import pytest

from tailrace.errors import SetupError
from tests.http_client import summarize_completion
from tests.tiny_gguf import write_tiny_gguf
from tests.upstream import mocks


def make_ollama_mock(blob):
    mock = mocks.Ollama()
    show = mock.routes["/api/show"]
    mock.routes["/api/show"] = lambda body: (
        show(body) | {"modelfile": f"# FROM toy:latest\n\nFROM {blob}\nTEMPLATE x\n"}
    )
    return mock


@pytest.fixture
def blob(tmp_path):
    (tmp_path / "blobs").mkdir()
    return tmp_path / "blobs" / f"sha256-{'0' * 64}"


def test_template_and_token_count_come_from_ollama_blob(serve_mock, blob):
    client = serve_mock(make_ollama_mock(write_tiny_gguf(blob)), name=None)
    reply = client.run_script("Hi.", [{"role": "user", "content": "abc é"}], stream=False)
    assert summarize_completion(reply).content == "Hi."
    assert client.engine.received[0].body["prompt"] == "abc é</s>"
    assert reply.usage.prompt_tokens == len(["<s>", "a", "b", "c", " ", *"é".encode(), "</s>"])


@pytest.mark.parametrize(
    ("exists", "expected_message"), [(False, "cannot be read here"), (True, "has no chat template")]
)
def test_unusable_blob_is_reported_without_its_path(load_model, blob, exists, expected_message):
    if exists:
        write_tiny_gguf(blob, None)
    with pytest.raises(SetupError, match=f"{expected_message}.*pass MODEL") as error_info:
        load_model(make_ollama_mock(blob), name=None)
    assert "sha256" not in str(error_info.value)
