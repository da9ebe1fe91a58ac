"""tailrace's parser in a bare mlx-lm loop, with no server.

pip install '.[mlx]'
python examples/mlx_loop.py [MODEL]
"""

import sys

import mlx.core as mx
from mlx_lm import load
from mlx_lm.generate import generate_step
from tokenizers.decoders import DecodeStream

import tailrace

MESSAGES = [{"role": "user", "content": "When is high tide at Oban?"}]
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "tide_table",
            "description": "Get the time of high tide at a port",
            "parameters": {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]},
        },
    }
]


def generate_events(model, tokenizer, messages, tools, max_tokens=1024):
    dialect = tailrace.detect(tokenizer.chat_template) or tailrace.learn(tokenizer.chat_template)
    prompt = tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=True, tokenize=False)
    parser = tailrace.Parser(dialect, tools, in_reasoning=dialect.opens_reasoning(prompt))

    added = tokenizer.get_added_vocab()
    end_ids = {*tokenizer.eos_token_ids, *(added[token] for token in dialect.end_tokens if token in added)}
    decoder = DecodeStream(skip_special_tokens=False)  # some models' call markers are special tokens
    prompt_ids = mx.array(tokenizer.encode(prompt, add_special_tokens=False))
    for token, _ in generate_step(prompt_ids, model, max_tokens=max_tokens):
        if token in end_ids:
            yield from parser.finish("stop")
            return
        yield from parser.feed(decoder.step(tokenizer.backend_tokenizer, token) or "")
    yield from parser.finish("length")


def main(name="ibm-granite/granite-4.0-350m"):
    events = []
    for event in generate_events(*load(name), MESSAGES, TOOLS):
        print(event, flush=True)
        events.append(event)
    for call in tailrace.Reply.from_events(events).calls:
        print(call.status, call.name, call.arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
