"""A server with scripted model output, for tests with real clients."""

from contextlib import contextmanager
from dataclasses import replace

from tailrace.backends.raw.backend import RawBackend
from tailrace.dialects.registry import get_dialect
from tailrace.models.model import Defaults
from tailrace.server.app import create_app
from tailrace.server.auth import AccessPolicy
from tailrace.server.http_server import serve_in_background
from tailrace.testing import Script, ScriptedEngine
from tests.http_client import make_model

KEY = "sk-spring-tide"
# Contains variable, file and command expansions, and string terminators, in each agent's configuration syntax.
SPECIAL_CHARACTER_NAME = """org/módel 🌊:8b "q" 'q' \\ $HOME ${HOME} $(false) `false` {env:HOME} {file:/missing} #"""
TEXT = (
    "    def marée(port):\n"
    '        """Höchststand, 満潮, прилив 🌊"""\n'
    '\tsaid = \'it\\\'s "high"\' + `$HOME` + "\\n\\u00e9"  \n'
    "\n"
    '        return {"<b>&amp;</b>": [007, true]}  # halfway\n'
    "  and the rest\n"
)
TRUNCATED_TEXT = TEXT[: TEXT.index("halfway")]


def build_chunked_script(output, end="stop"):
    return Script([output[start : start + 3] for start in range(0, len(output), 3)], end=end)


def build_truncated_script(output):
    """Return a script that reaches the token limit in the middle of `TEXT`."""
    return build_chunked_script(output[: output.index("halfway")], end="length")


class TriggeredEngine(ScriptedEngine):
    """Returns its scripts for prompts that contain the trigger. Other requests, such as for a title, get one word."""

    def __init__(self, trigger, *scripts):
        super().__init__(*scripts)
        self._trigger = trigger
        self._script_count = len(scripts)

    def generate(self, job):
        if self._trigger not in job.prompt:
            return ScriptedEngine("Tides").generate(job)
        if len(self.prompts) >= self._script_count:
            self.add("All done.")
        return super().generate(job)


@contextmanager
def serve_scripted(
    engine=None,
    dialect="hermes",
    *,
    name="org/model",
    key=None,
    keep_alive_seconds=5,
    context_length=400_000,
    **app_options,
):
    """Yield the URL of a server with default flags, except for `app_options`."""
    model = make_model(
        engine or ScriptedEngine(), dialect=get_dialect(dialect), context_length=context_length, defaults=Defaults()
    )
    app = create_app(
        RawBackend(replace(model, name=name)), AccessPolicy(key), keep_alive_seconds=keep_alive_seconds, **app_options
    )
    with serve_in_background(app) as url:
        yield url
