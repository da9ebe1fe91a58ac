import os
import subprocess
import sys
from pathlib import Path

import pytest

import tailrace
from tailrace.dialects.aliases import ALIASES, OVERRIDABLE_ALIASES
from tailrace.dialects.serialization import format_as_python

PLUGIN = """
from tailrace import Dialect, Frame, Json
good = Dialect("learned", [Frame("<use {name}>", Json(), "</use>")])
cogito = Dialect("cogito")
duplicate = Dialect("hermes")
text = "not a dialect"
"""


@pytest.mark.parametrize(
    ("name", "dialect"),
    [
        ("qwen3_xml", "qwen3-coder"),
        ("gpt-oss", "harmony"),
        ("openai_gptoss", "harmony"),
        ("deepseek3", "deepseek-v3.1"),
        ("pythonic", "pythonic"),
        ("hunyuan", "hunyuan"),
    ],
)
def test_other_server_parser_name_is_alias_unless_built_in(name, dialect):
    assert tailrace.get_dialect(name).name == dialect


def test_aliases_are_unique():
    aliases = " ".join([*ALIASES.values(), *OVERRIDABLE_ALIASES.values()]).split()
    names = [*(dialect.name for dialect in tailrace.all_dialects()), *aliases]
    assert len(names) == len(set(names))


def test_every_name_of_the_first_release_still_resolves():
    for name in Path(__file__).with_name("names_in_0.1.0.txt").read_text(encoding="utf-8").split():
        assert tailrace.get_dialect(name)


def test_auto_detect_name_error_explains_detection():
    with pytest.raises(ValueError, match="names no dialect"):
        tailrace.get_dialect("hf")


@pytest.mark.parametrize("dialect", tailrace.all_dialects(), ids=lambda dialect: dialect.name)
def test_python_source_round_trips(dialect):
    names = {}
    exec(format_as_python(dialect), names)
    assert names["dialect"] == dialect


def test_plugin_registers_dialect_through_entry_point(tmp_path):
    (tmp_path / "acme.py").write_text(PLUGIN)
    (info := tmp_path / "acme-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[tailrace.dialects]\nacme = acme:good\nb = acme:duplicate\nc = acme:text\nd = acme:cogito\n"
    )
    code = "import tailrace; print(tailrace.parse('<use f>{}</use>', 'acme', [{'name': 'f'}]).calls[0].name)"
    code += "; print(tailrace.get_dialect('cogito').name)"  # also one of Ollama's names
    path = os.pathsep.join([str(tmp_path), str(Path(tailrace.__file__).parents[1])])  # the copy under test
    run = subprocess.run(
        [sys.executable, "-c", code], env={**os.environ, "PYTHONPATH": path}, capture_output=True, text=True
    )
    assert run.stdout == "f\ncogito\n"
    assert "acme:duplicate: the name 'hermes' is already registered" in run.stderr
    assert "acme:text: expected a Dialect, got str" in run.stderr
