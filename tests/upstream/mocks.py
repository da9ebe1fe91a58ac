"""A mock of each type of upstream, with the quirks that affect tailrace.

The SGLang and TensorFold mocks follow those servers' source. The others are also tested for real, in `test_real.py`.
"""

import json

from tests.tiny_models import END
from tests.upstream import fake_model
from tests.upstream.fake_model import BOS, CONTEXT, CONTROL_TOKENS, TEMPLATE, TOKENIZER
from tests.upstream.mock import MockUpstream, make_chunk, make_usage

_TEMPLATE_FIELDS = {"chat_template": TEMPLATE, "bos_token": BOS, "eos_token": END}
_OVERFLOW_MESSAGE = f"This model's maximum context length is {CONTEXT} tokens."


def make_model_list(owner, *others, **fields):
    return {"object": "list", "data": [{"id": "toy", "owned_by": owner, **fields}, *others]}


def _handle_tokenize(body):
    return {"tokens": fake_model.encode_text(body["prompt"], add_bos=body.get("add_special_tokens", True))}


class Vllm(MockUpstream):
    kind = "vllm"

    def get_default_routes(self):
        lora = {"id": "pirate", "owned_by": self.kind, "parent": "toy", "max_model_len": None}
        added = {TOKENIZER.token_to_id(token): token for token in CONTROL_TOKENS}
        return {
            "/v1/models": make_model_list(self.kind, lora, root="/on/another/machine", max_model_len=CONTEXT),
            "/tokenize": _handle_tokenize,
            "/tokenizer_info": {**_TEMPLATE_FIELDS, "added_tokens_decoder": added},
        }

    def get_rejection(self, body, ids):
        if not 0 < body.get("top_p", 1) <= 1:
            return 400, self.make_error("top_p must be in (0, 1]", 400)
        return super().get_rejection(body, ids)

    def exceeds_context(self, body, ids):
        return len(ids) + self.get_max_tokens(body) > CONTEXT

    def make_overflow_error(self):
        return self.make_error(_OVERFLOW_MESSAGE, 400)

    def should_keep_token(self, body, token):
        return body.get("skip_special_tokens") is False

    def get_stop_ids(self, body):
        return body.get("stop_token_ids", ())

    def make_token_event(self, body, text, count):
        return make_chunk(text) | (make_usage(count) if body["stream_options"].get("continuous_usage_stats") else {})

    def make_error(self, message, code=500):
        return {"error": {"message": message, "type": "Error", "param": None, "code": code}}


class SGLang(Vllm):
    kind = "sglang"

    def get_default_routes(self):
        routes = super().get_default_routes()
        del routes["/tokenizer_info"]
        return routes | {"/model_info": {"model_path": "/on/another/machine", "tokenizer_path": "/on/another/machine"}}

    def get_rejection(self, body, ids):
        if body.get("top_k", -1) == 0:
            return 400, self._make_flat_error("top_k must be -1 (disable) or at least 1")
        return super().get_rejection(body, ids)

    def exceeds_context(self, body, ids):
        return super().exceeds_context(body, ids + [0] * 8)  # speculative decoding's draft tokens

    def make_overflow_error(self):
        return self._make_flat_error(_OVERFLOW_MESSAGE)

    def emits_end_token(self, token):
        return token != END  # as it does for a stop token that closes a call

    def _make_flat_error(self, message):
        return {"object": "error", "message": message, "type": "BadRequestError", "param": None, "code": 400}


class LlamaCpp(MockUpstream):
    kind = "llamacpp"
    default_limit = None  # `--n-predict`
    server = "llama.cpp"

    def get_default_routes(self):
        return {
            "/v1/models": make_model_list(self.kind, meta={"n_vocab": TOKENIZER.get_vocab_size()}),
            "/props": {**_TEMPLATE_FIELDS, "default_generation_settings": {"n_ctx": CONTEXT}},
            "/lora-adapters": [{"id": 0, "path": "/adapters/pirate.gguf", "scale": 0.0}],
            "/tokenize": self._handle_tokenize,
            "/detokenize": lambda body: {"content": fake_model.decode_ids(body["tokens"])},
        }

    def _handle_tokenize(self, body):
        texts = [body["content"]] if body.get("parse_special", True) else body["content"]
        ids = [id for text in texts for id in fake_model.encode_text(text)]
        return {
            "tokens": [{"id": id, "piece": fake_model.decode_ids([id])} for id in ids] if "with_pieces" in body else ids
        }

    def make_overflow_error(self):
        return {"error": {"code": 400, "message": "too many tokens", "type": "exceed_context_size_error"}}

    def should_keep_token(self, body, token):
        return token in body.get("preserved_tokens", ())

    def emits_end_token(self, token):
        return True

    def make_final_events(self, body, text, reason, count):
        return [make_chunk(text), make_chunk("", reason) | make_usage(count), *self.make_trailer()]


class Ollama(MockUpstream):
    kind = "ollama"
    route = "/api/generate"

    def get_default_routes(self):
        self.controls = [BOS, END]  # as if it were converted with the other added tokens marked user-defined
        self._loaded = []
        return {
            "/v1/models": make_model_list("library", id="toy:latest"),
            "/api/version": {"version": "0.24.0"},
            "/api/ps": lambda _: {"models": self._loaded},
            "/api/show": self._handle_show,
            self.route: self._handle_load,
        }

    def _handle_show(self, body):
        types = [3 if token in self.controls else 4 for token in CONTROL_TOKENS]
        vocabulary = (
            {"tokens": CONTROL_TOKENS, "token_type": types, "add_bos_token": True} if body.get("verbose") else {}
        )
        return {"model_info": {f"tokenizer.ggml.{name}": value for name, value in vocabulary.items()}}

    def _handle_load(self, body):
        self._loaded = [{"name": body["model"], "context_length": CONTEXT}]
        return {"response": "", "done": True, "done_reason": "load"}

    def get_rejection(self, body, ids):
        if not (isinstance(body["prompt"], str) and body.get("raw")):
            return 400, self.make_error("this mock takes only a raw string")
        return super().get_rejection(body, ids)

    def make_overflow_error(self):
        return self.make_error("the input length exceeds the context length")

    def get_max_tokens(self, body):
        return body["options"].get("num_predict")

    def should_keep_token(self, body, token):
        return token not in self.controls

    def make_token_event(self, body, text, count):
        return {"response": text, "done": False}

    def make_final_events(self, body, text, reason, count):
        counts = {"eval_count": count, "prompt_eval_cached_count": 7}
        return [self.make_token_event(body, text, count), {"done": True, "done_reason": reason, **counts}]

    def make_error(self, message):
        return {"error": message}

    def make_trailer(self):
        return []

    def encode_event(self, event):
        return f"{json.dumps(event)}\n".encode()


class VllmMlx(MockUpstream):
    kind = "vllm-mlx"

    def get_default_routes(self):
        return {"/v1/models": make_model_list(self.kind, id="/on/another/machine")}

    def get_rejection(self, body, ids):
        if not isinstance(body["prompt"], str):
            return 422, {"detail": [{"loc": ["body", "prompt"], "msg": "not a string", "input": body["prompt"]}]}
        if body["max_tokens"] > 32768:
            return 400, {"detail": "max_tokens exceeds server limit (32768)"}
        return None

    def exceeds_context(self, body, ids):
        return False

    def make_final_events(self, body, text, reason, count):
        return [make_chunk(text, reason) | {"usage": {"completion_tokens": count}}, *self.make_trailer()]


class TensorFold(MockUpstream):
    kind = "tensorfold"

    def get_default_routes(self):
        return {"/v1/models": make_model_list(self.kind, context_length=CONTEXT), "/tokenize": _handle_tokenize}

    def get_rejection(self, body, ids):
        return None  # the stream opens first, so even an overflow has status 200

    def exceeds_context(self, body, ids):
        return len(ids) + self.get_max_tokens(body) > CONTEXT

    def make_overflow_error(self):
        return {
            "error": {"message": _OVERFLOW_MESSAGE, "type": "invalid_request_error", "code": "context_length_exceeded"}
        }


MOCKS = [Vllm, SGLang, LlamaCpp, Ollama, VllmMlx, TensorFold]
