"""Prints, as JSON, the reasoning that each Python client extracts from a Chat reply: `reasoning_clients.py URL`.

It runs in the frameworks' virtual environment.
"""

import asyncio
import json
import sys

from agents import Agent, OpenAIChatCompletionsModel, Runner, set_tracing_disabled
from openai import AsyncOpenAI
from pydantic_ai import Agent as PydanticAgent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider


async def collect_reasoning(client):
    set_tracing_disabled(True)
    agent = Agent("Tides", model=OpenAIChatCompletionsModel("local", client))
    streamed_run = Runner.run_streamed(agent, "Tide?")
    async for _ in streamed_run.stream_events():
        pass
    texts = {}
    for mode, run in {"stream": streamed_run, "whole": await Runner.run(agent, "Tide?")}.items():
        items = [item.raw_item for item in run.new_items if item.type == "reasoning_item"]
        texts[f"openai-agents {mode}"] = [
            part.text for item in items for part in (*item.summary, *(item.content or ()))
        ]
    pydantic_agent = PydanticAgent(OpenAIChatModel("local", provider=OpenAIProvider(openai_client=client)))
    async with pydantic_agent.run_stream("Tide?") as streamed_result:
        await streamed_result.get_output()
    for mode, result in {"stream": streamed_result, "whole": await pydantic_agent.run("Tide?")}.items():
        parts = result.all_messages()[-1].parts
        texts[f"pydantic-ai {mode}"] = [part.content for part in parts if part.part_kind == "thinking"]
    return texts


if __name__ == "__main__":
    print(json.dumps(asyncio.run(collect_reasoning(AsyncOpenAI(base_url=f"{sys.argv[1]}/v1", api_key="none")))))
