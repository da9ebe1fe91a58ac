"""Runs a tool loop with a Python client of Ollama's API: `ollama_loops.py CLIENT URL KEY MODE`.

It runs in the clients' virtual environment, and prints the final answer.
"""

import sys
from pathlib import Path

TASK = "Write the tide notes."


def write_file(path: str, content: str) -> str:
    """Write a text file in the current directory."""
    Path(Path(path).name).write_text(content, encoding="utf-8")
    return "Written."


def run_ollama(url, headers, stream):
    import ollama

    client = ollama.Client(url, headers=headers)
    model = client.list().models[0].model
    assert "tools" in client.show(model).capabilities
    assert client.ps().models[0].model == model
    messages = [{"role": "user", "content": TASK}]
    while True:
        response = client.chat(model, messages, tools=[write_file], think=True, stream=stream)
        deltas = [chunk.message for chunk in (response if stream else [response])]
        content = "".join(delta.content or "" for delta in deltas)
        thinking = "".join(delta.thinking or "" for delta in deltas)
        if not (calls := [call for delta in deltas for call in delta.tool_calls or ()]):
            return content
        messages.append({"role": "assistant", "content": content, "thinking": thinking, "tool_calls": calls})
        messages += [
            {"role": "tool", "tool_name": call.function.name, "content": write_file(**call.function.arguments)}
            for call in calls
        ]


def run_langchain(url, headers, stream):
    from langchain.agents import create_agent
    from langchain_ollama import ChatOllama

    model = ChatOllama(
        model="org/model", base_url=url, client_kwargs={"headers": headers}, reasoning=True, validate_model_on_init=True
    )
    modes = ["messages", "values"] if stream else ["values"]
    events = create_agent(model, [write_file]).stream({"messages": [("user", TASK)]}, stream_mode=modes)
    *_, state = (value for mode, value in events if mode == "values")
    return state["messages"][-1].text


if __name__ == "__main__":
    client_name, url, key, mode = sys.argv[1:]
    run_loop = {"python": run_ollama, "langchain": run_langchain}[client_name]
    print(run_loop(url, {"Authorization": f"Bearer {key}"}, mode == "stream"))
