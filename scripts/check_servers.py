"""Runs `tailrace check --quick` on real servers' chat routes, direct and repaired, and on tailrace over their engines.

    .venv/bin/python -m scripts.check_servers [RUN ...]

Each report is written to .tools/check/RUN.json, and all existing reports are printed as a table. By default, all run.
"""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

from tests.upstream.programs import GRANITE, SCRIPTS, UpstreamProcess

REPORTS = SCRIPTS.parent / ".tools" / "check"
TAILRACE = Path(sys.executable).with_name("tailrace")
VLLM_PARSER = ("--enable-auto-tool-choice", "--tool-call-parser", "hermes")


@contextmanager
def run_server(name, *arguments, ready="/health", model=None):
    with UpstreamProcess(name, *arguments, ready_path=ready) as program:
        yield [program.url, "--model", model] if model else [program.url]


@contextmanager
def run_vllm_plugin():
    with patch.dict(os.environ, VLLM_PLUGINS="tailrace"), run_server("vllm") as target:
        yield target


@contextmanager
def run_ollama():
    """Run Ollama with a Go template. It does not read Jinja, and rejects tools for a model without such a template."""
    prefix = SCRIPTS.parent / ".tools" / "ollama"
    with UpstreamProcess("ollama", ready_path="/api/version") as program:
        environment = os.environ | {"HOME": str(prefix), "OLLAMA_HOST": program.url}
        command = [prefix / "bin" / "ollama"]
        while subprocess.run([*command, "show", "granite"], env=environment, capture_output=True).returncode:
            time.sleep(1)
        modelfile = SCRIPTS / "upstreams" / "granite-tools.Modelfile"
        subprocess.run([*command, "create", "granite-tools", "--file", modelfile], env=environment, check=True)
        try:
            yield [program.url, "--model", "granite-tools"]
        finally:  # the tests share this Ollama, and expect one model
            subprocess.run([*command, "rm", "granite-tools"], env=environment, check=True)


@contextmanager
def run_tailrace(*arguments, upstream=None, suffix=""):
    with ExitStack() as stack:
        if upstream:
            arguments += ("--upstream", stack.enter_context(upstream)[0] + suffix)
        yield stack.enter_context(run_server("tailrace", *arguments))


@contextmanager
def run_repair_proxy(server):
    """Run tailrace as a repair proxy in front of the chat route of `server`."""
    with server as (url, *model), run_server("tailrace", "--upstream", url, "--upstream-kind", "chat") as proxy_target:
        yield [*proxy_target, *model]


RUNS = {
    "tailrace-gguf": lambda: run_tailrace(SCRIPTS.parent / ".tools" / "granite.gguf"),
    "llama-server": lambda: run_server("llamacpp", "--jinja"),
    "mended-llama-server": lambda: run_repair_proxy(RUNS["llama-server"]()),
    "tailrace-llama-server": lambda: run_tailrace(upstream=run_server("llamacpp")),
    "ollama": run_ollama,
    "mended-ollama": lambda: run_repair_proxy(run_ollama()),
    "tailrace-ollama": lambda: run_tailrace(GRANITE, upstream=run_ollama(), suffix="#granite"),
    "vllm": lambda: run_server("vllm", *VLLM_PARSER),
    "mended-vllm": lambda: run_repair_proxy(RUNS["vllm"]()),
    "tailrace-vllm": lambda: run_tailrace(GRANITE, upstream=run_server("vllm")),
    "tailrace-inside-vllm": run_vllm_plugin,
    "mlx-lm": lambda: run_server("mlx-lm", model="default_model"),
    "mended-mlx-lm": lambda: run_repair_proxy(RUNS["mlx-lm"]()),
    "tailrace-mlx": lambda: run_tailrace(GRANITE, "--engine", "mlx"),
}


def check_server(name):
    with RUNS[name]() as target:
        started = time.monotonic()
        command = [TAILRACE, "check", *target, "--quick", "--json", REPORTS / f"{name}.json"]
        process = subprocess.Popen(command, start_new_session=True)
        try:
            process.wait()
        finally:
            process.send_signal(signal.SIGINT)  # if it is still running, it writes a partial report
            process.wait()
            print(f"{name}: {time.monotonic() - started:.0f} seconds\n", flush=True)


def format_cell(probe):
    finding_ids = [f"*{finding['id']}*" if finding["policy"] else finding["id"] for finding in probe["findings"]]
    verdict = {"pass": "pass", "fail": "**fail**", "inconclusive": "?"}[probe["verdict"]]
    return f"{verdict}: {', '.join(finding_ids)}" if finding_ids else verdict


def print_table():
    files = {name: REPORTS / f"{name}.json" for name in RUNS}
    reports = {name: json.loads(file.read_text())["probes"] for name, file in files.items() if file.exists()}
    rows = [["Probe", *reports], ["---"] * (len(reports) + 1)]
    rows += [[probes[0]["name"], *map(format_cell, probes)] for probes in zip(*reports.values(), strict=True)]
    for row in rows:
        print("|", " | ".join(row), "|")


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(RUNS):
        sys.exit(f"there is no run {min(unknown)}: choose from {', '.join(RUNS)}")
    os.environ["CONTEXT"] = "4096"  # the first request allows 2,048 tokens, and vLLM rejects requests over the context
    REPORTS.mkdir(parents=True, exist_ok=True)
    subprocess.run([SCRIPTS / "engines" / "get-gguf.sh", "granite"], check=True, stdout=subprocess.DEVNULL)
    for name in sys.argv[1:] or RUNS:
        check_server(name)
    print_table()
