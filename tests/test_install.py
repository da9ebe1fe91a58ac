"""A wheel, an sdist and a git URL each install outside the checkout, and serve the real model."""

import json
import os
import subprocess
import sys
import venv
from contextlib import contextmanager
from pathlib import Path
from urllib.request import urlopen

import pytest

from tests.dialect_detection.templates import build_template
from tests.gguf_models import fetch_gguf_model
from tests.http_client import Client
from tests.upstream import mocks
from tests.upstream.fake_model import write_model_files

ROOT = Path(__file__).parents[1]
PARSE_SCRIPT = "import tailrace; print(tailrace.parse('<think>a</think>b', 'hermes').content)"
DETECT_SCRIPT = (
    f"import tailrace; print(tailrace.detect({'Call with <tool_call>JSON</tool_call>.' + build_template('')!r}).name)"
)
ISOLATED_ENVIRONMENT = {
    name: value for name, value in os.environ.items() if name != "PYTHONPATH"
}  # it may point to the checkout


def run_command(*command, cwd):
    result = subprocess.run(command, cwd=cwd, env=ISOLATED_ENVIRONMENT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def package_urls(tmp_path_factory):
    dist = tmp_path_factory.mktemp("dist")
    run_command(sys.executable, "-m", "build", "--outdir", dist, cwd=ROOT)
    wheel, sdist = (next(dist.glob(pattern)).as_uri() for pattern in ("*.whl", "*.tar.gz"))
    git = ROOT.as_uri().replace("file://", "git+file://localhost")  # pip 23 wants a host after `NAME @`
    return {"wheel": wheel, "sdist": sdist, "git": git}


def run_pip(directory, *arguments):
    return run_command(directory / "bin" / "python", "-m", "pip", *arguments, cwd=directory)


@contextmanager
def run_server(directory, *arguments):
    command = [directory / "bin" / "tailrace", "serve", *arguments, "--port", "0"]
    with subprocess.Popen(
        command, cwd=directory, env=ISOLATED_ENVIRONMENT, stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            yield next(line.split()[-1] for line in server.stdout if line.startswith("Base URL"))
        finally:
            server.terminate()


def test_wheel_is_complete_and_requires_only_jinja(tmp_path):
    """This test runs in CI, so it reuses this environment's pip and build backend for speed."""
    run_command(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, cwd=ROOT)
    venv.create(tmp_path / "env")
    python = tmp_path / "env" / "bin" / "python"
    run_command(
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "--no-compile",
        *tmp_path.glob("*.whl"),
        cwd=tmp_path,
    )

    [packages] = (tmp_path / "env" / "lib").glob("*/site-packages")
    installed = {package.name.partition("-")[0].lower() for package in packages.glob("*.dist-info")}
    assert installed == {"tailrace", "jinja2", "markupsafe"}
    assert list_files(packages / "tailrace") == list_files(ROOT / "src" / "tailrace")
    assert run_command(python, "-c", PARSE_SCRIPT, cwd=tmp_path) == "b\n"
    assert run_command(python, "-c", DETECT_SCRIPT, cwd=tmp_path) == "hermes\n"


def list_files(directory):
    return {path.relative_to(directory) for path in directory.rglob("*") if path.is_file() and path.suffix != ".pyc"}


@pytest.mark.model
@pytest.mark.heavy
@pytest.mark.parametrize("source_type", ["wheel", "sdist", "git"])
def test_package_installs_and_serves(package_urls, source_type, tmp_path):
    venv.create(tmp_path, with_pip=True)
    run_pip(tmp_path, "install", f"tailrace @ {package_urls[source_type]}")
    installed = {package["name"].lower() for package in json.loads(run_pip(tmp_path, "list", "--format=json"))}
    assert installed - {"pip", "setuptools"} == {"tailrace", "jinja2", "markupsafe"}
    assert run_command(tmp_path / "bin" / "python", "-c", PARSE_SCRIPT, cwd=tmp_path) == "b\n"

    run_pip(tmp_path, "install", f"tailrace[gguf] @ {package_urls[source_type]}")
    with run_server(tmp_path, fetch_gguf_model("granite"), "--context-length", "256") as url:
        messages = [{"role": "user", "content": "Say hello."}]
        assert "Hello" in Client(url).create_completion(messages, stream=False, max_tokens=5).choices[0].message.content
        with urlopen(url.removesuffix("v1")) as page:
            assert b"<script" in page.read()


@pytest.mark.heavy
def test_server_extra_alone_proxies_upstream(package_urls, tmp_path):
    """Without an engine's requirements, pip may resolve other versions than the rest of the tests use."""
    venv.create(tmp_path, with_pip=True)
    run_pip(tmp_path, "install", f"tailrace[server] @ {package_urls['wheel']}")
    (tmp_path / "model").mkdir()
    with (
        mocks.Vllm() as mock,
        run_server(tmp_path, write_model_files(tmp_path / "model"), "--upstream", mock.url) as url,
    ):
        assert Client(url, mock).run_script("Hi.", stream=False).choices[0].message.content == "Hi."
