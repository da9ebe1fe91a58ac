import json
import shlex
import socket
import subprocess
import sys

import pytest

from tailrace.cli import main
from tests.cli.serve_process import run_server_process
from tests.http_client import parametrize_stream, summarize_completion
from tests.tiny_models import END, MARKER, MARKER_ID, make_byte_tokenizer, make_tiny_model

TEMPLATE = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}{{ cue }}"


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tiny")
    make_tiny_model().save_pretrained(directory)
    make_byte_tokenizer().save(str(directory / "tokenizer.json"))
    (directory / "tokenizer_config.json").write_text(json.dumps({"eos_token": END, "chat_template": TEMPLATE}))
    return directory


@pytest.fixture(scope="module")
def running_server(model_directory):
    (model_directory / "other.jinja").write_text(f"[{TEMPLATE}]")
    sampling = json.dumps({"logit_bias": {MARKER_ID: 100}})
    flags = f"""--dialect hermes --chat-template {model_directory}/other.jinja --context-length 40
        --device cpu --dtype bfloat16
        --sampling '{sampling}' --chat-template-kwargs '{{"cue": "go"}}' --calls whole --unknown-tools call"""
    with run_server_process(model_directory, *shlex.split(flags)) as client_and_banner:
        yield client_and_banner


@parametrize_stream
def test_model_directory_is_served_with_flags(running_server, stream):
    client, _ = running_server
    reply = client.create_completion(stream=stream)
    assert reply.usage.prompt_tokens == len("[Hello$go]")
    assert summarize_completion(reply) == (
        MARKER * 30,
        None,
        [],
        "length",
    )  # a special token, repeated until the context is full


def test_banner_shows_model_and_valid_curl_request(running_server, model_directory):
    client, banner = running_server
    assert banner.split()[:7] == ["Model", str(model_directory), "Dialect", "hermes", "Context", "40", "tokens"]
    _curl, url, *_, body = shlex.split(banner[banner.index("curl") :])
    assert url == f"{client.base_url}/chat/completions"
    assert client.send_request(body.encode())[0] == 200


@pytest.fixture
def get_serve_error(capsys, monkeypatch):
    """Return a function that runs `serve` in-process, without configuring logging, and returns its error line."""
    monkeypatch.setattr("tailrace.server.launch.configure_logging", lambda _: None)

    def run_serve(*arguments):
        port_flag = () if "--port" in arguments else ("--port", "0")
        assert main(["serve", *port_flag, *map(str, arguments)]) != 0
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return run_serve


@pytest.mark.parametrize(
    ("flag", "value", "expected_message"),
    [
        ("--port", "99999", "--port"),
        ("--calls", "half", "'live', 'whole'"),
        ("--context-length", "0", "--context-length"),
        ("--workers", "2", "--workers needs --upstream"),
        ("--upstream-kind", "vllm", "--upstream-kind needs --upstream"),
        ("--api-key", "", "--api-key"),
        ("--allow-origin", "localhost", "is not an origin"),
        ("--max-body-mib", "nan", "--max-body-mib must be above 0"),
        ("--dialect", "klingon", "hermes"),
        ("--device", "abacus", "--device abacus"),
        ("--chat-template", "nowhere.jinja", "nowhere.jinja"),
        ("--sampling", "{hot", "--sampling: not valid JSON"),
        ("--sampling", '{"temp": 1}', "'temp' is not one of temperature"),
        ("--sampling", '{"top_p": 2}', "--sampling: top_p"),
        ("--chat-template-kwargs", "[]", "--chat-template-kwargs: Expected `object`"),
        ("--chat-template-kwargs", '{"messages": []}', "cannot set messages"),
    ],
)
def test_invalid_flag_prints_one_line_error(get_serve_error, model_directory, flag, value, expected_message):
    assert expected_message in get_serve_error(model_directory, flag, value)


def test_tools_are_strict_only_with_the_flag(monkeypatch):
    launched = []
    monkeypatch.setattr("tailrace.server.launch.launch_server", lambda settings, *_, **__: launched.append(settings))
    for flags in ([], ["--strict-tools"]):
        main(["serve", *flags])
    assert [settings.sources[0].defaults.strict_tools for settings in launched] == [False, True]


def test_missing_model_prints_one_line_error(get_serve_error, tmp_path):
    assert "nowhere" in get_serve_error(tmp_path / "nowhere")


def test_missing_weights_print_one_line_error(get_serve_error, model_directory, tmp_path):
    for file in model_directory.glob("*.json"):
        (tmp_path / file.name).write_bytes(file.read_bytes())
    assert "cannot load the weights" in get_serve_error(tmp_path)


def test_port_conflict_is_detected_before_model_loading(get_serve_error, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        assert f"port {port} on 127.0.0.1 is already in use" in get_serve_error(tmp_path / "nowhere", "--port", port)


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


@pytest.mark.parametrize(("module", "extra"), [("typer", "server"), ("torch", "transformers")])
def test_missing_extra_error_includes_install_command(module, extra):
    main = "tailrace.cli.main(['serve', '--port', '0', '--engine', 'transformers'])"
    result = run_python(f"import sys; sys.modules['{module}'] = None; import tailrace.cli; sys.exit({main})")
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert f"pip install '.[{extra}]'" in line


@pytest.mark.parametrize(
    "code",
    ["import tailrace; tailrace.ChatWriter('hermes', model='m')", "import tailrace.cli; tailrace.cli.main(['--help'])"],
    ids=["import", "help"],
)
def test_heavy_dependencies_are_imported_lazily(code):
    loaded = set(run_python(f"import sys; {code}; print(*sys.modules, file=sys.stderr)").stderr.split())
    engines = {"torch", "transformers", "xllamacpp", "mlx", "numpy", "llguidance", "tokenizers", "huggingface_hub"}
    heavy = {*engines, "starlette", "uvicorn", "uvloop", "aiohttp", "msgspec", "prometheus_client", "jinja2"}
    assert "tailrace" in loaded
    assert not loaded & {*heavy, "tailrace.engines", "tailrace.server"}
