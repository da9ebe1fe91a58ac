"""Images through mock upstreams. SGLang and Ollama mocks follow their source; `test_real.py` checks the other two."""

from base64 import b64encode
from contextlib import contextmanager
from http import HTTPStatus

import openai
import pytest
from aiohttp.web import json_response

from tailrace.models.config import ModelSource, UpstreamRuntime
from tests.images.fixtures import make_data_url, make_image, make_user_message, request_completion, serve_model
from tests.tiny_models import END, END_ID
from tests.upstream import mocks
from tests.upstream.fake_model import BOS, decode_ids, encode_text, write_model_files
from tests.upstream.mock import open_stream

RED, BLUE = make_image("red"), make_image("blue")
BASE64 = [b64encode(item).decode() for item in (RED, BLUE)]
IMAGE_TOKENS = 50
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ p.text or '<pic>' }}{% endfor %}{% endif %}{{ eos_token }}{% endfor %}"
)
REPLY = [*encode_text("Hi"), END_ID]


def count_chat_tokens(chat):
    return 9 + IMAGE_TOKENS * sum("image_url" in part for part in chat["messages"][0]["content"])


class VisionMixin:
    """Responds to an image job with `build_events()`, and records the request body."""

    async def _handle_request(self, request):
        body = await request.json() if request.body_exists else {}
        if request.path != self.image_route or not body.get("stream"):
            return await super()._handle_request(request)
        self.job = body
        response = await open_stream(request)
        for event in self.build_events():
            await response.write(self.encode_event(event))
        return response


class Vllm(VisionMixin, mocks.Vllm):
    image_route = "/inference/v1/generate"

    def get_default_routes(self):
        def handle_tokenize(body):
            if "prompt" in body:
                return {"tokens": encode_text(body["prompt"])}
            return {"count": count_chat_tokens(body)}

        return super().get_default_routes() | {"/tokenize": handle_tokenize, self.image_route: {}}

    def build_events(self):
        for id in REPLY:
            entry = {"token_id": id, "logprob": -0.5, "top_logprobs": [{"token_id": id, "logprob": -0.5}]}
            finish = "stop" if id == END_ID else None
            yield {"choices": [{"token_ids": [id], "finish_reason": finish, "logprobs": {"content": [entry]}}]}


class SGLang(VisionMixin, mocks.SGLang):
    image_route = "/generate"
    is_incremental = False

    def get_default_routes(self):
        routes = super().get_default_routes() | {self.image_route: {"meta_info": {"prompt_tokens": IMAGE_TOKENS}}}
        routes["/model_info"]["has_image_understanding"] = True
        return routes

    def build_events(self):
        for count in (1, 3):
            ids = REPLY[count // 2 if self.is_incremental else 0 : count]
            sampled = [[-0.5, id, None] for id in ids]
            meta = {"completion_tokens": count, "finish_reason": {"type": "stop"} if count == 3 else None}
            meta |= {"output_token_logprobs": sampled, "output_top_logprobs": [[item] for item in sampled]}
            yield {"output_ids": ids, "meta_info": meta}


class IncrementalSGLang(SGLang):
    is_incremental = True


class Ollama(VisionMixin, mocks.Ollama):
    image_route = "/api/generate"

    def _handle_show(self, body):
        return super()._handle_show(body) | {"capabilities": ["completion", "vision"]}

    async def _handle_completion(self, request, body):
        return json_response({"done": True, "prompt_eval_count": 1 + IMAGE_TOKENS})

    def build_events(self):
        return [{"response": "Hi"}, {"done": True, "done_reason": "stop", "eval_count": 3}]


class LlamaCpp(VisionMixin, mocks.LlamaCpp):
    image_route = "/completion"

    def get_default_routes(self):
        routes = super().get_default_routes()
        routes["/props"] |= {"modalities": {"vision": True}, "media_marker": "<old>"}
        return routes | {"/v1/chat/completions/input_tokens": lambda body: {"input_tokens": count_chat_tokens(body)}}

    def _handle_tokenize(self, body):
        return {"tokens": encode_text("", add_bos=True)} if body.get("add_special") else super()._handle_tokenize(body)

    def build_events(self):
        return [{"content": "Hi"}, {"content": "", "stop": True, "stop_type": "eos", "timings": {"predicted_n": 3}}]


@pytest.fixture(scope="module")
def serve_mock(tmp_path_factory):
    """Return a context manager that serves tailrace in front of a mock upstream."""
    model_directory = write_model_files(tmp_path_factory.mktemp("toy"))
    (template := tmp_path_factory.mktemp("template") / "vision.jinja").write_text(TEMPLATE)

    @contextmanager
    def start_server(mock):
        with (
            mock,
            serve_model(
                ModelSource(model_directory, UpstreamRuntime(mock.url), chat_template=template).load(), mock
            ) as client,
        ):
            yield client

    return start_server


def get_upstream_job(client, text, *, separator_tokens=0):
    answer, tokens, _ = request_completion(client, "chat", [make_user_message(RED, text, BLUE)])
    assert (answer, tokens) == ("Hi", 2 + len(text) + 2 * IMAGE_TOKENS + separator_tokens)
    return client.engine.job


@pytest.mark.parametrize("mock_class", [Vllm, SGLang, IncrementalSGLang])
def test_token_id_upstreams_receive_ids_and_return_logprobs(serve_mock, mock_class):
    with serve_mock(mock_class()) as client:
        job = get_upstream_job(client, f"or{END}")
        reply = client.create_completion([make_user_message(RED)], stream=False, logprobs=True, top_logprobs=1)
    ids = job.get("token_ids") or job["input_ids"]
    assert (decode_ids(ids), ids.count(END_ID)) == (f"{BOS}<pic>or{END}<pic>{END}", 1)
    assert (job.get("image_data") or [part["url"] for part in job["content_parts"]]) == [
        make_data_url(RED),
        make_data_url(BLUE),
    ]
    sampling = job["sampling_params"]
    assert (sampling["max_tokens" if mock_class is Vllm else "max_new_tokens"], sampling["temperature"]) == (16, 0)
    logprobs = [(item.token, item.logprob, item.top_logprobs[0].token) for item in reply.choices[0].logprobs.content]
    assert logprobs[:2] == [("H", -0.5, "H"), ("i", -0.5, "i")]


def test_ollama_receives_numbered_markers_and_escaped_text(serve_mock):
    with serve_mock(Ollama()) as client:
        job = get_upstream_job(client, f"[img-1]{END}", separator_tokens=len(encode_text("\u200b")))
    assert (job["prompt"], job["images"]) == (f"[img-0][\u200bimg-1]<\u200b|end|>[img-1]{END}", BASE64)


def test_llama_server_receives_its_current_media_marker(serve_mock):
    with serve_mock(LlamaCpp()) as client:
        client.engine.routes["/props"]["media_marker"] = "<new>"
        job = get_upstream_job(client, "<new>")
    assert job["prompt"] == {"prompt_string": f"<new><\u200bnew><new>{END}", "multimodal_data": BASE64}


@pytest.mark.parametrize("mock_class", mocks.MOCKS)
def test_upstream_without_vision_rejects_images(serve_mock, mock_class):
    with serve_mock(mock_class()) as client, pytest.raises(openai.BadRequestError, match="reads only text"):
        request_completion(client, "chat", [make_user_message(RED)])


def test_missing_vllm_flag_is_logged(serve_mock, caplog):
    del (mock := Vllm()).routes[Vllm.image_route]
    with serve_mock(mock) as client, pytest.raises(openai.BadRequestError, match="reads only text"):
        request_completion(client, "chat", [make_user_message(RED)])
    assert "--enable-scale-out" in caplog.text


def test_vllm_403_on_image_route_disables_vision(serve_mock, caplog):
    (mock := Vllm()).routes[Vllm.image_route] = HTTPStatus.FORBIDDEN
    with serve_mock(mock) as client, pytest.raises(openai.BadRequestError, match="reads only text"):
        request_completion(client, "chat", [make_user_message(RED)])
    assert "--enable-scale-out" in caplog.text
