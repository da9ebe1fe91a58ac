"""Runs real coding agents with the settings that `connect` prints, in an empty home, with telemetry and updates off."""

import json
import os
import shlex
import signal
import subprocess
import tomllib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import tomli_w

from tests.agent_config.connect_output import run_connect

INSTALL_SCRIPT = Path(__file__).parents[2] / "scripts/agents/install.sh"
FRAMEWORK_LOOPS = Path(__file__).with_name("framework_loops.py")


@dataclass(frozen=True)
class Agent:
    name: str
    arguments: str  # make it run one task and exit
    tool: str
    build_write_arguments: Callable[[Path, str], dict]  # builds the tool arguments that write a text to a path
    trigger: str  # a substring that occurs only in a prompt that defines the tool
    offline_settings: dict = field(default_factory=dict)
    offline_environment: dict = field(default_factory=dict)


CODEX_SETTINGS = ".codex/config.toml"
OPENCODE_SETTINGS = ".config/opencode/opencode.json"
PI_MODELS, PI_SETTINGS = ".pi/agent/models.json", ".pi/agent/settings.json"
QWEN_SETTINGS = ".qwen/settings.json"

_CODEX_FEATURES = (
    "plugins remote_plugin apps api_key_model_discovery model_catalog_lookup daemon_auto_start daemon_updates"
)
_OPENCODE_FEATURES = "AUTOUPDATE MODELS_FETCH DEFAULT_PLUGINS LSP_DOWNLOAD CLAUDE_CODE EXTERNAL_SKILLS"

CLAUDE = Agent(
    "claude",
    "--permission-mode acceptEdits --no-session-persistence --print",
    "Write",
    lambda path, text: {"file_path": str(path), "content": text},
    trigger="old_string",
    offline_environment={
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "DISABLE_AUTOUPDATER": "1",
        "DISABLE_ERROR_REPORTING": "1",
        "DISABLE_TELEMETRY": "1",
    },
)
CODEX = Agent(
    "codex",
    "exec --skip-git-repo-check --ephemeral --sandbox workspace-write",
    "exec_command",
    lambda path, text: {"cmd": f"cat > {shlex.quote(str(path))} <<'END'\n{text}END"},
    trigger="exec_command",
    offline_settings={
        CODEX_SETTINGS: {
            "check_for_update_on_startup": False,
            "analytics": {"enabled": False},
            "feedback": {"enabled": False},
            "otel": {"exporter": "none", "metrics_exporter": "none"},
            "features": dict.fromkeys(_CODEX_FEATURES.split(), False),
        }
    },
)
OPENCODE = Agent(
    "opencode",
    "run",
    "write",
    lambda path, text: {"filePath": str(path), "content": text},
    trigger="filePath",
    offline_settings={OPENCODE_SETTINGS: {"autoupdate": False, "share": "disabled", "enabled_providers": ["tailrace"]}},
    offline_environment={
        "npm_config_offline": "true",
        "OPENCODE_PURE": "1",
        **{f"OPENCODE_DISABLE_{feature}": "1" for feature in _OPENCODE_FEATURES.split()},
    },
)
PI = Agent(
    "pi",
    "--no-session --print",
    "write",
    lambda path, text: {"path": str(path), "content": text},
    trigger="oldText",
    offline_environment={"PI_OFFLINE": "1", "PI_TELEMETRY": "0", "PI_SKIP_VERSION_CHECK": "1"},
)
QWEN = Agent(
    "qwen",
    "--approval-mode auto-edit",
    "write_file",
    lambda path, text: {"file_path": str(path), "content": text},
    trigger="write_file",
    offline_settings={
        QWEN_SETTINGS: {
            "general": {"enableAutoUpdate": False},
            "privacy": {"usageStatisticsEnabled": False},
            "telemetry": {"enabled": False},
            "memory": {"enableManagedAutoMemory": False},
        }
    },
)


@cache
def install_programs(group):
    return Path(subprocess.run([INSTALL_SCRIPT, group], stdout=subprocess.PIPE, text=True, check=True).stdout.strip())


def run_agent(agent, url, working_directory, task, *, key=None, overrides=None):
    """Run the agent with the output of `connect`, merge `overrides` into its settings, and return the process."""
    connect_output = run_connect(agent.name, url, *(["--api-key", key] if key else []))
    home = working_directory.with_name("home")
    (home / "tmp").mkdir(parents=True, exist_ok=True)
    for path, text in connect_output.files.items():
        read, write = (tomllib.loads, tomli_w.dumps) if path.endswith(".toml") else (json.loads, _dump_json)
        settings = _merge_settings(
            _merge_settings(read(text), agent.offline_settings.get(path, {})), (overrides or {}).get(path, {})
        )
        (home / path).parent.mkdir(parents=True, exist_ok=True)
        (home / path).write_text(write(settings), encoding="utf-8")
    environment = {
        "HOME": str(home),
        "PATH": f"{install_programs('cli')}{os.pathsep}{os.environ['PATH']}",
        "CLAUDE_CONFIG_DIR": str(home / ".claude"),
        "CLAUDE_CODE_TMPDIR": str(home / "tmp"),
        "LANG": "C.UTF-8",
        **agent.offline_environment,
        **({"TAILRACE_API_KEY": key} if key else {}),
    }
    return _run_command(
        f"{connect_output.command} {agent.arguments} {shlex.quote(task)}", working_directory, environment
    )


def run_framework(name, url, working_directory, task):
    """Run the tool loop `name` of `framework_loops.py`, and return the process."""
    command = shlex.join([str(install_programs("frameworks") / "python"), str(FRAMEWORK_LOOPS), name, url, task])
    environment = {"HOME": str(working_directory.with_name("home")), "PYTHONUTF8": "1"}
    return _run_command(command, working_directory, environment)


def _run_command(command, working_directory, environment):
    """Run `command` in a new process group, so that no child process outlives the test."""
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(
        command, shell=True, cwd=working_directory, env=environment, start_new_session=True, **pipes
    ) as process:
        try:
            output, _ = process.communicate(timeout=300)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return subprocess.CompletedProcess(command, process.returncode, output.decode(errors="replace"))


def _merge_settings(settings, overrides):
    if not isinstance(settings, dict) or not isinstance(overrides, dict):
        return overrides
    return {**settings, **{name: _merge_settings(settings.get(name), override) for name, override in overrides.items()}}


def _dump_json(settings):
    return json.dumps(settings, ensure_ascii=False)
