"""Model files with no weights. Unlike Granite's, its markers are control tokens, and its tokenizer adds BOS."""

import json

from tokenizers import processors

from tests.tiny_models import END, make_byte_tokenizer

BOS = "<|begin|>"
DIALECT_END_TOKEN = "<|im_end|>"  # the dialect's end token, on which no upstream is configured to stop
CONTEXT = 2000
TEMPLATE = """\
{{- bos_token }}{% if tools %}{{ tools | tojson }}
{% endif %}{% for message in messages %}{{ message.role }}: {{ message.content }}
{%- for call in message.tool_calls or () %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|end|>{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"""

TOKENIZER = make_byte_tokenizer()
TOKENIZER.add_special_tokens([BOS, DIALECT_END_TOKEN, "<tool_call>", "</tool_call>"])
TOKENIZER.post_processor = processors.TemplateProcessing(f"{BOS} $A", None, [(BOS, TOKENIZER.token_to_id(BOS))])
CONTROL_TOKENS = [token.content for token in TOKENIZER.get_added_tokens_decoder().values()]


def encode_text(text, *, add_bos=False):
    return TOKENIZER.encode(text, add_special_tokens=add_bos).ids


def decode_ids(ids):
    return TOKENIZER.decode(ids, skip_special_tokens=False)


def write_model_files(directory):
    TOKENIZER.save(str(directory / "tokenizer.json"))
    settings = {"chat_template": TEMPLATE, "bos_token": BOS, "eos_token": END}
    (directory / "tokenizer_config.json").write_text(json.dumps(settings))
    (directory / "config.json").write_text(json.dumps({"max_position_embeddings": 2 * CONTEXT}))
    return str(directory)
