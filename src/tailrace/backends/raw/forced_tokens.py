"""The `TokenLog` entries that are not sampled: the prompt, and the tokens that tailrace inserts into the output."""

from collections.abc import Sequence

from tailrace.backends.token_log import ForcedStep, TokenLog
from tailrace.engines.protocol import Job, Logprob, TokenBytesProvider
from tailrace.models.model import Model
from tailrace.prompts.prompt import Prompt


def create_token_log(model: Model, job: Job, prompt: Prompt) -> TokenLog | None:
    """Return a `TokenLog` if `job` needs one. Tokens of `job.input` beyond `prompt` are logged as forced."""
    if not job.by_token:
        return None
    prompt_ids = prompt.ids_or_characters
    log = TokenLog(prompt_ids, needs_logprobs=job.logprobs is not None)
    log.add_step(build_forced_step(model, job, prompt, job.input))
    return log


def build_forced_step(model: Model, job: Job, before: Prompt, after: Prompt) -> ForcedStep:
    """Return the tokens that `after` appends to `before`, each with logprob 0. May block on the engine."""
    text, ids = after.text[len(before.text) :], after.token_ids[len(before.token_ids) :]
    step = ForcedStep(text, token_ids=Prompt(text, ids).ids_or_characters if job.by_token else ())
    if job.logprobs is not None and text:
        token_bytes = _get_token_bytes(model, text, ids)
        step.logprobs = [Logprob(id, raw_bytes, 0.0) for id, raw_bytes in zip(step.token_ids, token_bytes, strict=True)]
    return step


def _get_token_bytes(model: Model, text: str, ids: Sequence[int]) -> Sequence[bytes]:
    if not ids:
        return [character.encode() for character in text]
    token_bytes = model.engine.get_token_bytes(ids) if isinstance(model.engine, TokenBytesProvider) else None
    return token_bytes or [text.encode(), *[b""] * (len(ids) - 1)]  # fallback if token boundaries are unknown
