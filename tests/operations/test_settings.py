"""How flags, config files and `create_app` arguments become settings."""

import unicodedata
from dataclasses import replace
from pathlib import Path

import pytest
import typer

from tailrace.asgi import create_app
from tailrace.cli import main
from tailrace.cli.app import app
from tailrace.cli.keyword_settings import read_keyword_settings
from tailrace.server.http_server import serve_in_background
from tests.http_client import HELLO, Client
from tests.server.harness import send_request

SAMPLE_CONFIG = Path(__file__).with_name("config_sample_team.toml")
COMMANDS = typer.main.get_command(app).commands
TWO_MODELS = '[[models]]\nmodel = "a"\n{}\n[[models]]\nmodel = "b"\n{}\n'


@pytest.fixture
def read_settings(monkeypatch):
    """Return a function that runs `serve` and returns the settings passed to `launch_server`."""
    monkeypatch.delenv("TAILRACE_API_KEY", raising=False)
    launched = []
    monkeypatch.setattr("tailrace.server.launch.launch_server", lambda settings, *_, **__: launched.append(settings))
    return lambda *arguments: launched.pop() if main(["serve", *map(str, arguments)]) == 0 else None


def test_stored_sample_config_is_parsed(read_settings):
    settings = read_settings("--config", SAMPLE_CONFIG)
    assert settings.access.key_names == ["ci", "équipe.web"]
    assert settings.access.keys == ("key-for-ci-0001", "key-for-web-0002")
    assert [(each.aliases, each.defaults.max_tokens, each.defaults.thinking_budget) for each in settings.sources] == [
        (("claude-*", "gpt-5"), 8192, 2048),
        (("claude-haiku-*",), 1024, None),
    ]


def test_decomposed_names_are_normalized(read_settings, tmp_path):
    text = 'served-model-name = "café"\nalias = "thé"\napi-key = { "équipe" = "key" }'
    (path := tmp_path / "tailrace.toml").write_text(unicodedata.normalize("NFD", text), encoding="utf-8")
    settings = read_settings("--config", path)
    (source,) = settings.sources
    assert (source.served_name, source.aliases, settings.access.key_names) == ("café", ("thé",), ["équipe"])


def test_every_single_valued_flag_rejects_a_repeat(capsys):
    for name, command in COMMANDS.items():
        for parameter in command.params:
            if parameter.param_type_name == "option" and not (parameter.multiple or parameter.is_flag):
                flag = max(parameter.opts, key=len)
                assert main([name, flag, "secret", f"{flag}=secret"]) == 2
                error = capsys.readouterr().err
                assert f"{flag} cannot be repeated" in error
                assert "secret" not in error


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("api-key = []", "line 1: api-key: there is no key"),
        ("[api-key]\n# ci = 'secret'", "line 1: api-key: there is no key"),
        ("[api-key]\nci = 'secret'\nhost = '0.0.0.0'", "line 3: host: this is a setting"),
        ("[api-key]\nci = 'secret'\nlog_fromat = 'json'", "line 3: log_fromat: this is a setting"),
        ("[api-key]\nci = 12345", "line 2: ci: the API key must be a quoted string"),
        ("[api-key]\nci.nightly = 'secret'", "a name with a dot"),
        ("[[api-key]]\nname = 'ci'\nkey = 'secret'", "must be a quoted string"),
        ("[api-key]\nci = ''", "check ci"),
        ("[api-key]\nci = 'secret '", "check ci"),
        ("[api-key]\nci = 'secret'\nweb = 'secret'", "ci and web have the same value"),
        ("[api-key]\n'two words' = 'secret'", "a key's name must be"),
        ("alias = 'a, b'", "must be one printable name"),
        ("alias = ['']", "must be one printable name"),
        ("max-tokens = 0", "line 1: max-tokens"),
        ("thinking-budget = -1", "line 1: thinking-budget"),
        (TWO_MODELS.format("alias = ['*']", "alias = ['*']"), "line 4: --alias '*' is already"),
        (TWO_MODELS.format("alias = ['b']", ""), "line 1: --alias 'b' is already"),
    ],
)
def test_invalid_config_is_rejected_without_quoting_a_key(tmp_path, capsys, monkeypatch, text, expected_message):
    monkeypatch.setattr("tailrace.server.launch.configure_logging", lambda _: None)
    (path := tmp_path / "tailrace.toml").write_text(text)
    assert main(["serve", "nowhere/nothing", "--config", str(path), "--port", "0"]) == 1
    error = capsys.readouterr().err.replace(str(path), "")
    assert expected_message in error
    assert "secret" not in error
    assert "12345" not in error


@pytest.mark.parametrize(
    ("value", "flags", "expected_message"),
    [(" ", (), "no spaces"), ("two words", (), "no spaces"), ("one", ("--config", SAMPLE_CONFIG), "named keys")],
)
def test_environment_variable_is_one_key(read_settings, monkeypatch, capsys, value, flags, expected_message):
    monkeypatch.setenv("TAILRACE_API_KEY", value)
    assert read_settings(*flags) is None
    assert expected_message in capsys.readouterr().err


def test_create_app_builds_the_same_settings_as_serve(read_settings, monkeypatch):
    from_flags = read_settings("--config", SAMPLE_CONFIG, "--max-tools", 3, "--upstream-wait", 5, "--strict-tools")
    monkeypatch.setenv("TAILRACE_API_KEY", "ignored")
    keywords = {"config": SAMPLE_CONFIG, "max_tools": 3, "upstream_wait": 5, "strict_tools": True}
    from_keywords, _ = read_keyword_settings(None, keywords)
    assert vars(from_keywords.access) == vars(from_flags.access)
    assert replace(from_keywords, access=from_flags.access) == from_flags


def test_create_app_accepts_every_setting():
    defaults = COMMANDS["serve"].make_context("serve", []).params
    keywords = {
        name: defaults[name] for name in defaults.keys() - {"model", "host", "port", "workers", "grace_seconds"}
    }
    settings, _ = read_keyword_settings(None, keywords | {"api_key": None})
    assert settings.limits.max_tools == defaults["max_tools"]


def test_create_app_serves_several_models_with_named_keys(chat_upstream, tmp_path):
    models = [{"name": name, "upstream": f"{chat_upstream.url}#{name}"} for name in ("first", "second")]
    models[1] |= {"alias": ("claude-*",), "max_tokens": 9}
    asgi_app = create_app(models=models, upstream_kind="chat", api_key={"ci": "key-for-ci"}, record=tmp_path)
    with serve_in_background(asgi_app) as url:
        statuses = [
            send_request(Client(url), {"model": "claude-x", "messages": HELLO}, headers={"x-api-key": key})[0]
            for key in ("key-for-ci", "wrong")
        ]
    assert statuses == [200, 401]
    assert (chat_upstream.last_request_body["model"], chat_upstream.last_request_body["max_tokens"]) == ("second", 9)
    assert len(list(tmp_path.glob("*.json"))) == 1
