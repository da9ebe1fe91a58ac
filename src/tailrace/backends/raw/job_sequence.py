"""The jobs of one reply. Each continues from the tokens that the previous one sampled, so the prefix cache serves it.

No engine can insert text, change its grammar or go back during a job. So the job is cancelled, and another one starts:

    thinking budget     <think>Ebb or | </think> | Flow.        tailrace inserts the end tag
    deferred grammar    <think>Ebb or flow</think> | {"a": 1}   the model writes it, and then the grammar starts
    rewind              Let me look. | <tool_call>{"name": ...  a failed call is discarded, and its grammar starts

`ReasoningController` continues within an attempt, and `RawResumer` continues for recovery. Both build the job here.
"""

from collections.abc import Sequence
from functools import cached_property

from tailrace.backends.raw.plan import GenerationPlan
from tailrace.backends.token_log import ForcedStep
from tailrace.engines.protocol import Job, Step
from tailrace.models.model import Model
from tailrace.parsing.markers import compile_markers, get_marker_variants
from tailrace.parsing.patterns import StreamingPattern
from tailrace.prompts.prompt import Prompt
from tailrace.structured_output.spec import get_reasoning_end_text


class JobSequence:
    """The current job of a reply, and its steps so far. Whoever reads the engine appends them to `steps`."""

    def __init__(self, model: Model, plan: GenerationPlan) -> None:
        self.job = plan.job
        self.steps: list[Step] = []
        self.has_token_ids = model.capabilities.gives_token_ids  # and they match the text of `steps`
        self._model = model
        self._starts_in_reasoning = plan.job.input.in_reasoning or plan.has_deferred_grammar

    @cached_property
    def end_tags(self) -> StreamingPattern[None]:
        return compile_markers(*((None, get_marker_variants(span.closer)) for span in self._model.dialect.reasoning))

    @property
    def sampled_text(self) -> str:
        return "".join([step.text for step in self.steps])

    @property
    def token_count(self) -> int:
        return sum(step.tokens for step in self.steps)

    def advance_job(self, job: Job) -> None:
        """Make `job`, which starts after reasoning, the current job."""
        self.job, self._starts_in_reasoning = job, False
        self.steps.clear()
        self.has_token_ids = self._model.capabilities.gives_token_ids

    def build_sampled_prompt(self, *, in_reasoning: bool, length: int | None = None) -> Prompt:
        """Return the job's prompt followed by its sampled text, or by the first `length` characters of that.

        `in_reasoning` is the state after that text. A truncated text loses the end-of-turn token too.
        """
        steps, text = self.steps if length is None else _truncate_steps(self.steps, length), self.sampled_text[:length]
        prompt, renderer = self.job.input, self._model.renderer
        is_complete = all(len(step.token_ids) >= step.tokens or isinstance(step, ForcedStep) for step in steps)
        if self.has_token_ids and is_complete and prompt.token_ids:  # a router may drop ids
            remainder = text[sum(len(step.text) for step in steps) :]
            ids = [token_id for step in steps for token_id in step.token_ids]
            return prompt.append_prefill(text, ids + (renderer.encode_reply(remainder) if remainder else []))
        return prompt.append_prefill(text, self._encode_sampled_text(text, in_reasoning))

    def get_closing_text(self, prompt: Prompt, *, in_reasoning: bool) -> str:
        """Return the text that must follow `prompt` before an answer can start."""
        end_tag = get_reasoning_end_text(self._model.dialect, prompt.text)
        if not in_reasoning:  # the model wrote the end tag; only its padding remains
            end_tag_match = self.end_tags.full_regex.search(end_tag)
            return end_tag[end_tag_match.end() :] if end_tag_match else ""
        if prompt.text.endswith("`") and not end_tag.startswith("\n"):
            return "\n" + end_tag  # otherwise it may parse as part of a code span
        return end_tag

    def _encode_sampled_text(self, text: str, in_reasoning: bool) -> list[int]:
        """Tokenize `text`. Inside reasoning, a control token's text is not known to be one, so it stays text."""
        renderer, spans = self._model.renderer, self._model.dialect.reasoning
        if not spans:
            return renderer.encode_reply(text)
        start_tags = compile_markers(*((None, get_marker_variants(span.opener)) for span in spans))
        start_tag = None if self._starts_in_reasoning else start_tags.full_regex.search(text)
        end_tags = [] if in_reasoning else list(self.end_tags.full_regex.finditer(text))
        start = start_tag.end() if start_tag else 0
        stop = end_tags[-1].start() if end_tags else len(text) if in_reasoning else start
        ids = renderer.encode_reply(text[:start]) + renderer.encode_plain(text[start:stop])
        return ids + renderer.encode_reply(text[stop:])


def _truncate_steps(steps: Sequence[Step], length: int) -> list[Step]:
    """Return the leading steps whose text fits in `length`. Their last step has text, and does not end the turn."""
    kept: list[Step] = []
    for step in steps:
        if (length := length - len(step.text)) < 0 or step.end == "stop":
            break
        kept.append(step)
    while kept and not kept[-1].text:
        kept.pop()
    return kept
