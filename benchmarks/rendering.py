"""Compares `render` and `extend` with `renderers` and `apply_chat_template`, and times a long conversation's next turn.

    PYTHONPATH=src $(scripts/trainers.sh) benchmarks/rendering.py

All use the Qwen3 template that TRL ships and the demo model's vocabulary, with Qwen's markers added. Each result is the
minimum CPU time of several runs. A cold render has uncached text, and a warm one adds a turn to the previous prompt.
"""

import json
import os
import random
import sysconfig
from collections.abc import Callable
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time

os.environ["TOKENIZERS_PARALLELISM"] = "false"

from renderers import Qwen3RendererConfig, create_renderer
from transformers import AutoTokenizer

import tailrace

TEMPLATE = Path(sysconfig.get_path("purelib"), "trl/chat_templates/qwen3.jinja").read_text()
MARKERS = ["<|im_start|>", "<|im_end|>", "<|endoftext|>", "<think>", "</think>"]
WORDS = Path(random.__file__).read_text().split()
PATH = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
TOOLS = [
    {"type": "function", "function": {"name": f"tool{number}", "description": "Reads a file.", "parameters": PATH}}
    for number in range(8)
]
SEEDS = count()


def generate_conversation(turns: int, words_per_result: int = 100) -> list[dict]:
    """Build a conversation with new random text. Each turn has reasoning, a call and its result."""
    rng = random.Random(next(SEEDS))
    messages: list[dict] = [{"role": "user", "content": " ".join(rng.choices(WORDS, k=30))}]
    for number in range(turns):
        reasoning, result = (" ".join(rng.choices(WORDS, k=words)) for words in (30, words_per_result))
        call = {"id": f"c{number}", "type": "function", "function": {"name": "tool0", "arguments": {"path": "a.py"}}}
        messages.append({"role": "assistant", "content": "", "reasoning_content": reasoning, "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": f"c{number}", "content": result})
    return messages


def measure_min_ms(prepare: Callable[[], object], work: Callable[..., object], runs: int) -> float:
    times = []
    for _ in range(runs):
        inputs, start = prepare(), process_time()
        work(inputs)
        times.append(process_time() - start)
    return 1000 * min(times)


def compare_renderers(renderer: tailrace.Renderer, tokenizer, turns: int) -> None:
    peer_renderer, runs = create_renderer(tokenizer, Qwen3RendererConfig()), 3 if turns > 100 else 30
    renders = {
        "tailrace": lambda messages: renderer.render(messages, TOOLS).token_ids,
        "renderers": lambda messages: peer_renderer.render_ids(messages, tools=TOOLS, add_generation_prompt=True),
        "apply_chat_template": lambda messages: tokenizer.apply_chat_template(
            messages, tools=TOOLS, add_generation_prompt=True, return_dict=False
        ),
    }
    messages = generate_conversation(turns)
    expected_ids, prompt = renders["tailrace"](messages), renders["tailrace"](messages[:-2])
    call = json.dumps(messages[-2]["tool_calls"][0]["function"])
    model_output = (
        f"<think>\n{messages[-2]['reasoning_content']}\n</think>\n\n<tool_call>\n{call}\n</tool_call><|im_end|>"
    )
    reply = tokenizer.encode(model_output, add_special_tokens=False)
    sequence_ids = prompt + reply
    extends = {
        "tailrace": lambda new: renderer.extend(sequence_ids, new, TOOLS).token_ids,
        "renderers": lambda new: peer_renderer.bridge_to_next_turn(prompt, reply, new, tools=TOOLS).token_ids,
    }
    assert all(render(messages) == expected_ids for render in renders.values())
    assert all(extend(messages[-1:]) == expected_ids for extend in extends.values())
    print(f"\n{turns} turns, {len(expected_ids):,} tokens: milliseconds for a cold render, a warm render, and extend")
    for name, render in renders.items():
        cold = measure_min_ms(lambda: generate_conversation(turns), render, runs)
        warm = measure_min_ms(lambda: messages[:-2] + generate_conversation(1)[1:], render, runs)
        extend = (
            f"{measure_min_ms(lambda: generate_conversation(1)[2:], extends[name], 30):9.2f}" if name in extends else ""
        )
        print(f"  {name:20}{cold:9.2f}{warm:9.2f}{extend}")


def measure_next_turn(renderer: tailrace.Renderer, turns: int, words: int) -> None:
    messages = generate_conversation(turns, words)
    tokens = len(renderer.render(messages, TOOLS).token_ids)
    cold = measure_min_ms(lambda: generate_conversation(turns, words), lambda inputs: renderer.render(inputs, TOOLS), 3)
    warm = measure_min_ms(
        lambda: messages + generate_conversation(1, words)[1:], lambda inputs: renderer.render(inputs, TOOLS), 5
    )
    print(f"  {turns} turns, {tokens:,} tokens: cold {cold:.1f} ms, next turn {warm:.1f} ms, ratio {warm / cold:.2f}")


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained("ibm-granite/granite-4.0-350m")
    tokenizer.add_tokens(MARKERS, special_tokens=True)
    tokenizer.chat_template, tokenizer.eos_token = TEMPLATE, "<|im_end|>"
    with TemporaryDirectory() as directory:
        tokenizer.save_pretrained(directory)
        renderer = tailrace.Renderer.load(directory)
    for turns in (10, 1000):
        compare_renderers(renderer, tokenizer, turns)
    print("\nThe next turn of a long conversation, as the server renders it")
    for turns, words in ((50, 1150), (100, 550), (350, 110)):
        measure_next_turn(renderer, turns, words)


if __name__ == "__main__":
    main()
