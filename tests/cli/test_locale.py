"""`tailrace serve` under a locale whose encoding is ASCII."""

import pytest

from tests.cli.serve_process import run_server_process
from tests.tiny_gguf import write_tiny_gguf
from tests.upstream import mocks
from tests.upstream.fake_model import write_model_files

NAME = "mod\u00e8le-\u6f6e"


@pytest.mark.parametrize("source", ["flag", "gguf-path", "directory"])
def test_non_ascii_model_name_is_served(tmp_path, monkeypatch, source):
    for name, value in {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}.items():
        monkeypatch.setenv(name, value)
    (directory := tmp_path / NAME).mkdir()
    with mocks.Vllm() as upstream:
        if source == "gguf-path":
            arguments = [write_tiny_gguf(directory / "tiny.gguf"), "--context-length", "256"]
        elif source == "directory":
            arguments = [write_model_files(directory), "--upstream", upstream.url]
        else:
            arguments = [write_model_files(tmp_path), "--upstream", upstream.url, "--served-model-name", NAME]
        with run_server_process(*arguments) as (client, banner):
            assert NAME in client.sdk.models.list().data[0].id
    assert ascii(NAME)[1:-1] in banner
