"""Images on each API, from the request to the job, with a scripted vision engine."""

import time
from base64 import b64encode
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import anthropic
import openai
import pytest
from PIL import Image

from tailrace.dialects.registry import get_dialect
from tailrace.errors import SetupError
from tailrace.models.images.loader import ImageLimits, ImageLoader
from tailrace.models.model import Model
from tailrace.prompts.renderer import PromptRenderer
from tailrace.templates.images import detect_image_capabilities
from tailrace.templates.template import ChatTemplate
from tailrace.testing import ScriptedEngine
from tests.apis.ollama.client import send_chat, send_json
from tests.images.fixtures import (
    APIS,
    create_anthropic_client,
    encode_image,
    make_data_url,
    make_image,
    make_tool_exchange,
    make_user_message,
    request_completion,
    serve_model,
)
from tests.tiny_models import make_byte_tokenizer

TEMPLATE = ChatTemplate(
    "{% for m in messages %}{{ m.role }}:{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}{% endif %}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %};{% endfor %}"
)
RED, BLUE = make_image("red"), make_image("blue")
BAD_REQUEST_ERRORS = (openai.BadRequestError, anthropic.BadRequestError)
parametrize_apis = pytest.mark.parametrize("api", APIS)


class ScriptedVisionEngine(ScriptedEngine):
    """Counts one token per pixel of an image's width."""

    placeholder = ""

    def count_tokens(self, image):
        return image.size[0]

    def generate(self, job):
        self.last_prompt = job.input
        self.add("Seen.")
        return super().generate(job)


class ImageHostHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers.get("Authorization")))
        _, kind, *rest = self.path.split("/", 2)
        self.send_response({"to": 302, "loop": 302, "missing": 404}.get(kind, 200))
        self.send_header("Location", "".join(rest) or self.path)
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(RED * (1000 if kind == "large" else 1))
            for _ in range(100 if kind == "slow" else 0):
                time.sleep(0.05)
                self.wfile.write(b" ")

    def log_message(self, *_):
        pass


@contextmanager
def run_image_host():
    with ThreadingHTTPServer(("127.0.0.1", 0), ImageHostHandler) as server:
        server.requests, server.host = [], f"127.0.0.1:{server.server_port}"
        Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def hosts():
    with run_image_host() as allowed_host, run_image_host() as other_host:
        yield allowed_host, other_host


@pytest.fixture(scope="module")
def client(hosts):
    engine, dialect = ScriptedVisionEngine(), get_dialect("hermes")
    renderer = PromptRenderer(TEMPLATE, dialect, make_byte_tokenizer(), detect_image_capabilities(TEMPLATE))
    limits = ImageLimits(
        max_count=5, max_total_bytes=20_000, max_pixels=10**6, allowed_hosts=(hosts[0].host,), fetch_timeout_seconds=2
    )
    model = Model("test", engine, renderer, dialect, 1000, images=ImageLoader(engine, "<image>", limits))
    with serve_model(model, engine) as client:
        yield client


def make_url_part(url, **extra_fields):
    return {"type": "image_url", "image_url": {"url": url, **extra_fields}}


def get_rejection_message(client, *parts):
    with pytest.raises(openai.BadRequestError) as error_info:
        request_completion(client, "chat", [make_user_message(*parts)])
    return error_info.value.body["message"]


def get_notices(client, history):
    reply = client.create_completion(history, stream=False).to_dict()
    return [(notice["kind"], notice["raw"]) for notice in reply.get("tailrace", {}).get("notices", ())]


@parametrize_apis
def test_images_keep_order_in_user_message_and_tool_result(client, api):
    _, tokens, _ = request_completion(
        client, api, [make_user_message("A", RED, "B", api=api), *make_tool_exchange(BLUE, "C", api=api)]
    )
    prompt = client.engine.last_prompt
    assert prompt.text == "user:A<image>B;assistant:snap{};tool:<image>C;"
    assert [image.data for image in prompt.media] == [RED, BLUE]
    assert tokens == len(prompt.text.replace("<image>", "")) + 2 * 64


def test_image_tokens_count_toward_context_length(client):
    history = [make_user_message(make_image("red", (995, 1)), api="messages")]
    assert create_anthropic_client(client).messages.count_tokens(model="any", messages=history).input_tokens == 1001
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long: 1001 tokens"):
        request_completion(client, "messages", history)


@pytest.mark.parametrize(
    ("api", "path"),
    [
        ("chat", "messages[2].content[1]"),
        ("responses", "input[2].output[1]"),
        ("messages", "messages[2].content[0].content[1]"),
    ],
)
def test_corrupt_image_error_names_its_path(client, api, path):
    with pytest.raises(BAD_REQUEST_ERRORS) as error_info:
        request_completion(
            client, api, [make_user_message("Go", api=api), *make_tool_exchange(RED, BLUE[:-40], api=api)]
        )
    assert f"{path}: the image is corrupt" in error_info.value.message


@pytest.mark.parametrize(
    ("url", "reason"),
    [
        ("data:image/png;base64,é!", "not valid base64"),
        ("data:image/png,abc", "must have the form"),
        (make_data_url(b"x" * 20_001), "exceed the size limit"),
        (make_data_url(encode_image(Image.new("1", (1001, 1000)))), "more than 1,000,000 pixels"),
        ("", "file ids"),
    ],
    ids=range(5),
)
def test_invalid_image_data_is_rejected(client, url, reason):
    assert reason in get_rejection_message(client, make_url_part(url))


def test_base64_may_be_wrapped_unpadded_or_url_safe(client):
    header, base64_data = make_data_url(BLUE).split(",")
    base64_data = base64_data.replace("/", "_").replace("+", "-").rstrip("=")
    request_completion(
        client, "chat", [make_user_message(make_url_part(f"{header},{base64_data[:76]}\r\n{base64_data[76:]}"))]
    )
    assert client.engine.last_prompt.media[0].data == BLUE


def test_byte_limit_applies_to_all_images_combined(client):
    assert get_rejection_message(client, *[RED + bytes(9000)] * 3).startswith(
        "messages[0].content[2]: the request's images"
    )


def test_local_file_url_is_rejected(client, tmp_path):
    (path := tmp_path / "red.png").write_bytes(RED)
    for url in (str(path), path.as_uri()):
        assert "reads no files" in get_rejection_message(client, make_url_part(url))


def test_allowed_host_is_fetched_without_client_key(client, hosts):
    allowed_host, _ = hosts
    request_completion(client, "chat", [make_user_message(make_url_part(f"http://{allowed_host.host}/to//red"))])
    source = {"type": "url", "url": f"http://{allowed_host.host}/red"}
    request_completion(client, "messages", [make_user_message({"type": "image", "source": source})])
    assert client.engine.last_prompt.media[0].data == RED
    assert allowed_host.requests[-3:] == [("/to//red", None), ("/red", None), ("/red", None)]


@pytest.mark.parametrize("url", ["http://{other}/", "http://{allowed}@{other}/", "http://{allowed}/to/http://{other}/"])
def test_unlisted_host_is_never_requested(client, hosts, url):
    allowed_host, other_host = hosts
    assert "--image-host" in get_rejection_message(
        client, make_url_part(url.format(allowed=allowed_host.host, other=other_host.host))
    )
    assert not other_host.requests


@pytest.mark.parametrize(
    ("path", "reason"), [("large", "limit"), ("slow", "timed out"), ("loop", "3 redirects"), ("missing", "status 404")]
)
def test_fetch_enforces_limits(client, hosts, path, reason):
    assert reason in get_rejection_message(client, make_url_part(f"http://{hosts[0].host}/{path}"))


@pytest.mark.parametrize("host", ["*", "https://example.com", "example.com/images", "", "example.com:port"])
def test_image_host_must_be_bare_host(host):
    with pytest.raises(SetupError, match="--image-host"):
        ImageLimits(allowed_hosts=(host,))


def test_too_many_images_are_rejected(client):
    assert (
        get_rejection_message(client, *[RED] * 6)
        == "messages[0].content[5]: this server takes at most 5 images in a request"
    )


def test_old_images_are_evicted_in_batches_and_user_image_is_kept(client):
    history, omitted = [make_user_message(BLUE)], []
    for turn in range(8):
        history += make_tool_exchange(make_image((turn, 0, 0)), id=str(turn))
        omitted.append(get_notices(client, history))
        media = client.engine.last_prompt.media
        assert (media[0].data, media[-1].data) == (BLUE, make_image((turn, 0, 0)))
    assert [len(item) for item in omitted] == [0, 0, 0, 0, 2, 2, 4, 4]
    assert omitted[4] == [("media_omitted", f"messages[{index}].content[0]") for index in (2, 4)]


def test_animated_image_produces_notice(client):
    first, second = (Image.new("RGB", (8, 8), color) for color in ("red", "blue"))
    animation = encode_image(first, "GIF", save_all=True, append_images=[second])
    assert get_notices(client, [make_user_message(animation)]) == [("not_applied", "messages[0].content[0]")]


def test_low_detail_uses_fewer_tokens(client):
    _, tokens, _ = request_completion(
        client, "chat", [make_user_message(make_url_part(make_data_url(make_image("red", (900, 9))), detail="low"))]
    )
    assert tokens == len("user:;") + 512


@pytest.mark.parametrize("prefix", ["", "/to/"], ids=["direct", "redirected"])
def test_url_keeps_its_percent_encoding(client, hosts, prefix):
    target = "/a%2Fb%7e?credential=a%2Fb%3d%2B+c&x=%7E"
    request_completion(client, "chat", [make_user_message(make_url_part(f"http://{hosts[0].host}{prefix}{target}"))])
    assert hosts[0].requests[-1] == (target, None)


@pytest.mark.parametrize(("path", "status"), [("red", 200), ("missing", 400)])
def test_choices_share_one_fetch(client, hosts, path, status):
    hosts[0].requests.clear()
    body = {"messages": [make_user_message(make_url_part(f"http://{hosts[0].host}/{path}"))], "n": 32}
    assert (client.send_request(body)[0], len(hosts[0].requests)) == (status, 1)


def test_total_pixels_reject_new_images_and_evict_old_ones(client):
    image = encode_image(Image.new("1", (100, 9000)))
    assert "3,000,000 pixels in total" in get_rejection_message(client, *[image] * 4)
    history = [make_user_message("Go")]
    for turn in range(4):
        history += make_tool_exchange(image, id=str(turn))
    omitted_paths = [raw for kind, raw in get_notices(client, history) if kind == "media_omitted"]
    assert omitted_paths == ["messages[2].content[0]", "messages[4].content[0]"]


def test_ollama_images_precede_the_text(client):
    images = [b64encode(image).decode() for image in (RED, BLUE)]
    send_chat(client, [{"role": "user", "content": "Which?", "images": images}])
    assert client.engine.prompts[-1] == "user:<image><image>Which?;"
    send_json(client, "/api/generate", {"prompt": "What?", "images": images[:1], "stream": False})
    assert client.engine.prompts[-1] == "user:<image>What?;"
    assert "vision" in send_json(client, "/api/show", {})[1]["capabilities"]
