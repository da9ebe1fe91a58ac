"""Selects the tool of a forced call, if there are several and the engine supports a JSON schema but no grammar.

The call is prefilled, but an unconstrained model may invent a tool name. So a short job runs first, constrained to one
of the names as a JSON string. That name is inserted into the call, and a second job continues from it:

    <tool_call>{"name": | "tide_table"                     first job; its tokens are not part of the response
    <tool_call>{"name": "tide_table", "arguments": | {...  second job
"""

import json
from collections.abc import AsyncGenerator, AsyncIterator, Collection
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress

from tailrace.backends.raw.forced_tokens import build_forced_step
from tailrace.backends.raw.plan import GenerationPlan, append_tool_name
from tailrace.engines.protocol import Job, Step
from tailrace.errors import RequestError
from tailrace.models.model import Model
from tailrace.templates.executor import run_cancellable_work


@asynccontextmanager
async def generate_with_tool_selection(
    model: Model, plan: GenerationPlan, selection_job: Job
) -> AsyncIterator[AsyncIterator[Step]]:
    """Run `selection_job`, then yield the response's steps as an engine would for `plan.job`."""
    async with AsyncExitStack() as job_stack:
        try:
            steps = await job_stack.enter_async_context(model.engine.generate(selection_job))
        except RequestError:  # the schema was rejected; any other cause will recur
            yield await job_stack.enter_async_context(model.engine.generate(plan.job))
        else:
            async with aclosing(_continue_after_selection(model, plan, steps, job_stack)) as later_steps:
                yield later_steps


async def _continue_after_selection(
    model: Model, plan: GenerationPlan, selection_steps: AsyncIterator[Step], job_stack: AsyncExitStack
) -> AsyncGenerator[Step, None]:
    name = await _read_selected_name(selection_steps, plan.tool_names)
    await job_stack.aclose()
    job = plan.job  # unchanged if the engine ignored the schema, so the model can still name a tool
    if name is not None:
        job, inserted_step = await run_cancellable_work(_insert_tool_name, model, plan, name)
        yield inserted_step
    async for step in await job_stack.enter_async_context(model.engine.generate(job)):
        yield step


async def _read_selected_name(steps: AsyncIterator[Step], names: Collection[str]) -> str | None:
    text = ""
    async for step in steps:
        text += step.text
        with suppress(ValueError):
            if isinstance(name := json.loads(text), str) and name in names:
                return name
    return None


def _insert_tool_name(model: Model, plan: GenerationPlan, name: str) -> tuple[Job, Step]:
    job = append_tool_name(model, plan.job, name)
    inserted_step = build_forced_step(model, job, plan.job.input, job.input)
    if job.max_tokens < 1:
        inserted_step.end = "length"
    return job, inserted_step
