from pathlib import Path
from types import SimpleNamespace

import pytest
import tomli_w
import typer

from tailrace.cli import main
from tailrace.cli.app import app
from tailrace.cli.config import ConfigFile
from tailrace.models.config import InProcessRuntime

SAMPLE_CONFIG = Path(__file__).with_name("config_sample.toml")


@pytest.fixture
def capture_launch(monkeypatch):
    """Return a function that runs `serve` and returns the arguments passed to `launch_server`."""
    monkeypatch.delenv("TAILRACE_API_KEY", raising=False)

    def run_serve(*arguments):
        launch_arguments = []
        monkeypatch.setattr(
            "tailrace.server.launch.launch_server", lambda *values, **_: launch_arguments.extend(values)
        )
        assert main(["serve", *map(str, arguments)]) == 0
        return SimpleNamespace(**dict(zip(("settings", "host", "port", "workers"), launch_arguments, strict=True)))

    return run_serve


@pytest.fixture
def write_config(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "tailrace.toml").write_bytes(text.encode(encoding))
        return tmp_path / "tailrace.toml"

    return write


def parse_serve_arguments(*arguments):
    return typer.main.get_command(app).commands["serve"].make_context("serve", list(map(str, arguments))).params


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_stored_sample_config_is_parsed(capture_launch, write_config, encoding, newline):
    run = capture_launch("--config", write_config(SAMPLE_CONFIG.read_text("utf-8").replace("\n", newline), encoding))
    source = run.settings.sources[0]
    assert (run.host, run.port, run.workers) == ("127.0.0.1", 9000, 4)
    assert (source.name, source.served_name) == ("Qwen/Qwen3-Coder-30B-A3B-Instruct", "coder")
    assert (source.runtime.url, source.runtime.kind) == ("http://127.0.0.1:8001", "vllm")
    assert source.defaults.sampling == {"temperature": 0.6, "top_k": 20}
    assert (source.defaults.template_variables, source.defaults.strict_tools) == ({"enable_thinking": False}, True)
    assert (run.settings.limits.max_body_mib, run.settings.logs.format, run.settings.access.requires_api_key) == (
        8,
        "json",
        True,
    )
    assert list(parse_serve_arguments("--config", SAMPLE_CONFIG)["allow_origin"]) == [
        "https://chat.example.com",
        "http://localhost:3000",
    ]


def test_precedence_is_flag_then_environment_then_file(monkeypatch):
    monkeypatch.setenv("TAILRACE_API_KEY", "from-the-variable")
    assert parse_serve_arguments("--config", SAMPLE_CONFIG)["api_key"] == ["from-the-variable"]
    values = parse_serve_arguments(
        "other", "--api-key", "flag", "--port", 8000, "--config", SAMPLE_CONFIG, "--allow-origin", "*"
    )
    assert [values[name] for name in ("model", "api_key", "port", "workers")] == ["other", ["flag"], 8000, 4]
    assert list(values["allow_origin"]) == ["*"]


def test_every_flag_default_round_trips_through_file(write_config):
    defaults = parse_serve_arguments()
    table = {name.replace("_", "-"): value for name, value in defaults.items() if value not in (None, ())}
    assert parse_serve_arguments("--config", write_config(tomli_w.dumps(table))) | {"config": None} == defaults


def test_store_is_a_relative_path_or_a_url(capture_launch, write_config, tmp_path):
    url = "postgresql://127.0.0.1/tides"
    for value, expected in [("responses.sqlite", str(tmp_path / "responses.sqlite")), (url, url)]:
        assert capture_launch("--config", write_config(f'store = "{value}"')).settings.store.location == expected


def test_relative_path_resolves_against_config_directory(capture_launch, write_config, tmp_path):
    for name in ("small.gguf", "own.jinja"):
        (tmp_path / name).touch()
    source = capture_launch(
        "--config", write_config('model = "small.gguf"\nchat_template = "own.jinja"')
    ).settings.sources[0]
    assert (source.name, source.chat_template) == (str(tmp_path / "small.gguf"), tmp_path / "own.jinja")
    assert source.runtime == InProcessRuntime()


@pytest.mark.parametrize(
    ("invalid_toml", "key", "expected_message"),
    [
        ("prot = 1", "prot", "did you mean port?"),
        ("[server]\nport = 1", "server", "unknown key"),
        ('config = "other.toml"', "config", "unknown key"),
        ("host = localhost", "host", "not valid TOML"),
        ("port =\xa01", "port", "NO-BREAK SPACE"),
        ("host = \u201ca\u201d", "host", "LEFT DOUBLE QUOTATION MARK"),
        ("port: 1", "port", "not valid TOML"),
        ('allow-origin = [\n"a",\nport = 1', "allow-origin", "not valid TOML"),
        ('host = """a\n\n', "host", "not valid TOML"),
        ("allow-host = []", "allow-host", "not valid TOML"),
        ("allow_host = []", "allow_host", "set twice"),
        ('port = "80"', "port", "an integer"),
        ("port = true", "port", "an integer"),
        ("port = 99999", "port", "65535"),
        ("api-key = 12345", "api-key", "a quoted string"),
        ('strict-tools = "no"', "strict-tools", "true or false"),
        ("allow-origin = [\n1,\n]", "allow-origin", "a quoted string"),
        ('calls = "half"', "calls", "'live', 'whole'"),
        ('chat-template = "nowhere.jinja"', "chat-template", "nowhere.jinja"),
        ("sampling = 1", "sampling", "a table"),
        ("chat-template-kwargs.today = 2026-01-02", "chat-template-kwargs", "in quotes"),
        ("[sampling]\ntemp = 1", "sampling", "'temp' is not one of"),
        ('allow-origin = "localhost"', "allow-origin", "is not an origin"),
        ("max-tools = 0", "max-tools", "above 0"),
        ("workers = 2", "workers", "needs --upstream"),
        ('dialect = "klingon"', "dialect", "hermes"),
        ('served-model-name = ""', "served-model-name", "not empty"),
    ],
)
def test_config_error_reports_key_and_line(write_config, capsys, monkeypatch, invalid_toml, key, expected_message):
    monkeypatch.setattr("tailrace.server.launch.configure_logging", lambda _: None)
    path = write_config(f'# {key} = 1\nallow-host = [\n  "{key}",\n]\n\n{invalid_toml}\n')
    assert main(["serve", "--config", str(path), "--port", "0"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert f"{path}, line 6: {key}: " in line or line.endswith(f"({key} is set in {path}, line 6)")
    assert expected_message in line
    assert "12345" not in line


def test_invalid_flag_error_omits_config_line(write_config, capsys):
    assert main(["serve", "--config", str(write_config("max-tools = 1")), "--max-tools", "0"]) == 1
    assert "line" not in capsys.readouterr().err


def test_key_location_is_found_in_repeated_tables(write_config):
    file = ConfigFile(write_config('name = "a"\n[[models]]\nname = """\nname = 1\n"""\n[[models]]\n\nname = "c"'))
    assert file.format_location(("models", 1, "name")).endswith("line 8")
