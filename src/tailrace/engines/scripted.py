"""A mock engine that replays scripted output."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from tailrace.engines.protocol import Capabilities, Job, Logprob, Step
from tailrace.errors import EngineError


@dataclass(frozen=True, slots=True)
class Script:
    """The output of one reply, and how that reply ends.

    Args:
        output: The raw text, markers included. A string is sent in one step, and a list in one step for each string.
        end: What follows the output: the end of the turn (`stop`), the token limit (`length`), or a failure of the
            engine (`error`). As with a real model, the request's token limit or an end token in the output ends the
            reply sooner.
        delay: The seconds to wait before each step.

    Raises:
        TypeError: `output` is neither a string nor a list of strings.
        ValueError: `end` is not one of its three values.

    This call is truncated by the token limit:

    >>> Script(['<tool_call>{"name": ', '"list_jo'], end="length")
    Script(output=['<tool_call>{"name": ', '"list_jo'], end='length', delay=0.0)
    """

    output: str | Sequence[str]
    _: KW_ONLY
    end: Literal["stop", "length", "error"] = "stop"
    delay: float = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.output, Sequence) or not all(isinstance(step, str) for step in self.output):
            raise TypeError(f"a script's output is a string or a list of strings, not {self.output!r}")
        if self.end not in ("stop", "length", "error"):
            raise ValueError(f"a script's end is 'stop', 'length' or 'error', not {self.end!r}")


class ScriptedEngine:
    r"""A mock engine that answers each request with the next script. Pass it to `tailrace.testing.serve`.

    A character counts as a token, with its code point as its id and 0 as its logprob. Grammars and sampling are
    accepted, and do not change the output.

    Args:
        scripts: One for each request, in order. A string is short for `Script(string)`.

    Attributes:
        prompts: The text of each prompt so far, as the chat template rendered it.

    Raises:
        TypeError: A script is not a `Script`, a string or a list of strings.

    >>> import openai
    >>> from tailrace.testing import serve
    >>> engine = ScriptedEngine("<think>Add six hours.</think>At noon.")
    >>> with serve(engine) as url, openai.OpenAI(base_url=url, api_key="unused") as client:
    ...     reply = client.chat.completions.create(model="any", messages=[{"role": "user", "content": "When?"}])
    >>> reply.choices[0].message.content
    'At noon.'
    >>> engine.prompts
    ['user: When?\nassistant: ']
    """

    capabilities = Capabilities(gives_token_ids=True, gives_logprobs=True)

    def __init__(self, *scripts: str | Script) -> None:
        self.prompts: list[str] = []
        self._scripts: deque[Script] = deque()
        self.add(*scripts)

    def add(self, *scripts: str | Script) -> None:
        """Append `scripts` to the queue."""
        self._scripts.extend(script if isinstance(script, Script) else Script(script) for script in scripts)

    @asynccontextmanager
    async def generate(self, job: Job) -> AsyncIterator[AsyncIterator[Step]]:
        """Play the next script. The server calls this for each request, and `job.prompt` is the prompt's text.

        Raises:
            EngineError: No script is left, or the script ends in `error`. The client receives a server error.
        """
        self.prompts.append(job.input.text)
        if not self._scripts:
            raise EngineError(f"the scripted engine has no script left for request {len(self.prompts)}")
        async with aclosing(_play_script(self._scripts.popleft(), job)) as steps:
            yield steps

    async def aclose(self) -> None:
        """Do nothing: this engine holds no resources."""


async def _play_script(script: Script, job: Job) -> AsyncGenerator[Step, None]:
    pieces = [script.output] if isinstance(script.output, str) else script.output
    text = "".join(pieces)
    # As with a real model, the earliest stop condition applies. On a tie, `script.end` takes precedence.
    endings = [(len(text), script.end), (job.max_tokens, "length")]
    endings += [(text.index(token), "stop") for token in job.end_tokens if token in text]
    length, end = min(endings, key=lambda ending: ending[0])
    for piece in _truncate_pieces(pieces, length):
        await asyncio.sleep(script.delay)
        for step in (
            (_build_token_step(character, job) for character in piece) if job.by_token else [Step(piece, len(piece))]
        ):
            yield step
    if end == "error":
        raise EngineError("the scripted engine failed, as its script asked")
    yield Step(end=end)


def _build_token_step(character: str, job: Job) -> Step:
    logprob_fields = ord(character), character.encode(errors="replace"), 0.0
    logprob = Logprob(*logprob_fields, [Logprob(*logprob_fields)] if job.logprobs else ())
    return Step(character, 1, token_ids=(ord(character),), logprobs=(logprob,))


def _truncate_pieces(pieces: Sequence[str], length: int) -> Iterator[str]:
    for piece in pieces:
        if length <= 0:
            return
        yield piece[:length]
        length -= len(piece)
