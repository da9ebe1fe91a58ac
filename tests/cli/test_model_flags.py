"""`[[models]]` in a config file."""

from pathlib import Path

import pytest
import tomli_w

from tailrace.cli import main
from tailrace.models.config import InProcessRuntime, UpstreamRuntime
from tests.cli.serve_process import run_server_process
from tests.http_client import HELLO
from tests.server.harness import fetch_metrics, send_request
from tests.upstream.router import HERMES_TEMPLATE, QWEN_TEMPLATE, MockRouter

SAMPLE_CONFIG = Path(__file__).with_name("config_sample_models.toml")


@pytest.fixture
def capture_sources(monkeypatch):
    """Return a function that runs `serve` and returns the model sources passed to `launch_server`."""
    monkeypatch.delenv("TAILRACE_UPSTREAM_KEY", raising=False)

    def run_serve(*arguments):
        captured = []
        monkeypatch.setattr(
            "tailrace.server.launch.launch_server", lambda settings, *_, **__: captured.extend(settings.sources)
        )
        assert main(["serve", *map(str, arguments)]) == 0
        return captured

    return run_serve


def test_stored_sample_config_is_parsed(capture_sources):
    coder, small, router = capture_sources("--config", SAMPLE_CONFIG)
    assert (coder.served_name, coder.name) == ("coder", "Qwen/Qwen3-Coder-30B-A3B-Instruct")
    assert coder.runtime == UpstreamRuntime("http://127.0.0.1:8001", None, "for-8001", 600)
    assert (small.served_name, small.runtime, small.context_length) == ("café", InProcessRuntime(device="cpu"), 4096)
    assert router.serves_all_models
    assert router.runtime == UpstreamRuntime("http://127.0.0.1:8080", None, None, 600)  # does not inherit a key
    assert [source.defaults.calls for source in (coder, small, router)] == ["whole", "live", "whole"]
    assert [source.defaults.sampling for source in (coder, small)] == [{"temperature": 0.6}, {}]


def test_flag_is_default_for_each_model(capture_sources):
    assert [source.context_length for source in capture_sources("--config", SAMPLE_CONFIG, "--context-length", 99)] == [
        99,
        4096,
        99,
    ]


def test_environment_key_is_sent_to_only_one_upstream(capture_sources, tmp_path, monkeypatch, capsys):
    def write_config(**last_overrides):
        tables = [{"upstream": f"http://127.0.0.1:{suffix}"} for suffix in ("1#a", "1#b", "2#c")]
        (path := tmp_path / "tailrace.toml").write_text(
            tomli_w.dumps({"models": [*tables[:2], tables[2] | last_overrides]})
        )
        return "--config", str(path)

    def get_upstream_keys(*arguments):
        return [source.runtime.key for source in capture_sources(*arguments)]

    monkeypatch.setenv("TAILRACE_UPSTREAM_KEY", "secret")
    assert get_upstream_keys(*write_config(**{"upstream-key": ""})) == ["secret", "secret", ""]
    assert get_upstream_keys(*write_config(), "--upstream-key", "shared") == ["shared"] * 3
    assert main(["serve", *write_config()]) == 1
    assert "TAILRACE_UPSTREAM_KEY would be sent to more than one upstream" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("second_model", "line", "expected_message"),
    [
        ('model = "b"\nnmae = "c"', 7, "nmae: unknown key; did you mean name?"),
        ('model = "b"\nport = 1', 7, "port: this key applies to the whole server"),
        ('model = "b"\ncontext-length = "long"', 7, "context-length: the value must be an integer"),
        ('name = "b"\nserved-model-name = "c"', 7, "this key is set twice"),
        ('model = "b"\nname = "first"', 5, "line 1 is also named first"),
        ('model = "first"', 5, "line 1 is also named first"),
        ('name = "b"', 5, "a model needs the key `model` or `upstream`"),
        ('model = "b"\nname = " "', 5, "must be printable"),
        ('model = "b"\ndialect = "none such"', 5, "--dialect"),
        ('upstream = "http://127.0.0.1:1"\ndevice = "cpu"', 5, "do not apply to an --upstream"),
        ('model = "b"', 1, "there is no file absent.gguf"),
    ],
)
def test_config_error_reports_line(tmp_path, capsys, monkeypatch, second_model, line, expected_message):
    monkeypatch.setattr("tailrace.server.launch.configure_logging", lambda _: None)
    path = tmp_path / "tailrace.toml"
    path.write_text(f'[[models]]\nname = "first"\nmodel = "absent.gguf"\n\n[[models]]\n{second_model}\n')
    assert main(["serve", "--config", str(path), "--port", "0"]) == 1
    (error,) = capsys.readouterr().err.splitlines()
    assert f"{path}, line {line}: " in error
    assert expected_message in error


@pytest.mark.parametrize("text", ['[models]\nname = "a"', 'models = ["a"]', "models = []"])
def test_models_key_must_be_list_of_tables(tmp_path, capsys, text):
    (path := tmp_path / "tailrace.toml").write_text(text)
    assert main(["serve", "--config", str(path)]) == 1
    assert "line 1: models: write each model as a table" in capsys.readouterr().err


@pytest.mark.heavy
def test_workers_serve_configured_models_and_aggregate_metrics(tmp_path):
    with MockRouter({"first": HERMES_TEMPLATE, "org/thinker": QWEN_TEMPLATE}) as router:
        tables = [{"name": "main", "upstream": f"{router.url}#first"}, {"upstream": router.url}]
        (path := tmp_path / "tailrace.toml").write_text(tomli_w.dumps({"workers": 2, "models": tables}))
        with run_server_process("--config", path) as (client, banner):
            for name in ("org/thinker", "") * 4:
                router.add("</think>Hi." if name else "Hi.")  # a reply that ends inside reasoning would be retried
                assert send_request(client, {"model": name, "messages": HELLO})[2]["model"] == (name or "main")
            assert (
                fetch_metrics(client, by_model=True)["requests_total", "org/thinker", "/v1/chat/completions", "200"]
                == 4
            )
    assert banner.startswith("Default   main (hermes, 2,000 tokens)\nModel     first (loaded on first use)\n")
