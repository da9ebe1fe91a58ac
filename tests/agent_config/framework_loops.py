"""Runs one framework's own tool loop, configured with only a base URL: `framework_loops.py NAME URL TASK`.

It runs in the frameworks' virtual environment, and imports only the selected framework.
"""

import sys
from pathlib import Path


def write_file(path: str, content: str) -> str:
    """Write a text file in the current directory."""
    Path(Path(path).name).write_text(content, encoding="utf-8")
    return "Written."


def run_langgraph(url, task):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    agent = create_agent(ChatOpenAI(model="local", base_url=f"{url}/v1", api_key="none"), [write_file])
    # The `messages` mode streams the model's reply, and LangChain closes the JSON of a streamed call.
    events = agent.stream({"messages": [("user", task)]}, stream_mode=["messages", "values"])
    *_, state = (value for mode, value in events if mode == "values")
    return state["messages"][-1].text


def run_openai_agents(url, task):
    from agents import Agent, OpenAIResponsesModel, Runner, function_tool, set_tracing_disabled
    from openai import AsyncOpenAI

    set_tracing_disabled(True)
    model = OpenAIResponsesModel("local", AsyncOpenAI(base_url=f"{url}/v1", api_key="none"))
    return Runner.run_sync(Agent("Writer", model=model, tools=[function_tool(write_file)]), task).final_output


def run_pydantic_ai(url, task):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIChatModel("local", provider=OpenAIProvider(base_url=f"{url}/v1", api_key="none"))
    return Agent(model, tools=[write_file]).run_sync(task).output


def run_tool_runner(url, task):
    from anthropic import Anthropic, beta_tool

    runner = Anthropic(base_url=url, api_key="none").beta.messages.tool_runner(
        model="local", max_tokens=4096, tools=[beta_tool(write_file)], messages=[{"role": "user", "content": task}]
    )
    return "".join(block.text for block in runner.until_done().content if block.type == "text")


LOOPS = {
    "langgraph": run_langgraph,
    "openai-agents": run_openai_agents,
    "pydantic-ai": run_pydantic_ai,
    "tool-runner": run_tool_runner,
}

if __name__ == "__main__":
    name, *arguments = sys.argv[1:]
    print(LOOPS[name](*arguments))
