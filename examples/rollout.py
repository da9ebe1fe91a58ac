"""Collect one rollout with a tool, as one sequence of tokens with a mask and logprobs.

pip install '.[transformers]'
python examples/rollout.py [MODEL]
"""

import json
import sys
from dataclasses import dataclass, field

import torch
from transformers import AutoModelForCausalLM

import tailrace

PORT = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
TOOLS = [
    {"type": "function", "function": {"name": "high_tide", "description": "Time of high tide", "parameters": PORT}}
]
TIDES = {"Oban": "06:12", "Wick": "11:40"}


@dataclass
class Rollout:
    token_ids: list[int] = field(default_factory=list)
    mask: list[bool] = field(default_factory=list)  # true for generated tokens
    logprobs: list[float] = field(default_factory=list)  # 0 for prompt tokens

    def append_tokens(self, ids: list[int], logprobs: list[float] | None = None) -> None:
        self.token_ids += ids
        self.mask += [logprobs is not None] * len(ids)
        self.logprobs += logprobs or [0.0] * len(ids)


def generate_ids(model, prompt_ids: list[int], stop_ids: list[int]) -> tuple[list[int], list[float]]:
    """Return the sampled ids and their logprobs. Any engine that takes and returns token ids works."""
    output = model.generate(
        torch.tensor([prompt_ids]),
        max_new_tokens=48,
        eos_token_id=stop_ids,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    ids = output.sequences[0, len(prompt_ids) :].tolist()
    return ids, [logits[0].log_softmax(-1)[id].item() for logits, id in zip(output.logits, ids, strict=True)]


def run_tool(call: tailrace.Call) -> str:
    if call.status != "complete":
        return "The call was not complete."
    return TIDES.get(str(json.loads(call.arguments).get("port")), "There is no such port.")


def collect_rollout(name: str, question: str, max_turns: int = 3) -> Rollout:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    renderer = tailrace.Renderer.load(name)
    rollout = Rollout()
    prompt = renderer.render([{"role": "user", "content": question}], TOOLS)
    for _ in range(max_turns):
        rollout.append_tokens(prompt.token_ids[len(rollout.token_ids) :])  # each prompt extends the previous sequence
        reply_ids, logprobs = generate_ids(model, prompt.token_ids, renderer.stop_token_ids)
        rollout.append_tokens(reply_ids, logprobs)
        reply = renderer.parse(reply_ids, TOOLS, prompt=prompt)
        for part, span in zip(reply.parts, reply.spans, strict=True):
            print(f"{part}: logprob {sum(logprobs[span]):.2f}")
        if not reply.calls:
            break
        results = [{"role": "tool", "content": run_tool(call)} for call in reply.calls]
        prompt = renderer.extend(rollout.token_ids, results, TOOLS)
    return rollout


if __name__ == "__main__":
    done = collect_rollout(
        sys.argv[1] if sys.argv[1:] else "ibm-granite/granite-4.0-350m", "When is high tide at Oban?"
    )
    print(f"{len(done.token_ids)} tokens, of which the model wrote {sum(done.mask)}: logprob {sum(done.logprobs):.2f}")
