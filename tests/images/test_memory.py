"""Requests that are small but could take gigabytes, sent to a server with a cap on memory and CPU time."""

import sys

import pytest
from PIL import Image

from tests.images.fixtures import encode_image, make_user_message
from tests.images.test_upstreams import TEMPLATE, Vllm
from tests.memory_cap import run_capped_server
from tests.upstream.fake_model import write_model_files

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def test_many_large_images_and_many_choices_use_bounded_memory(tmp_path):
    (template_path := tmp_path / "template.jinja").write_text(TEMPLATE)
    large_image = encode_image(Image.new("1", (1280, 30_000)))
    with Vllm() as upstream:
        arguments = [write_model_files(tmp_path), "--upstream", upstream.url, "--chat-template", template_path]
        with run_capped_server(*arguments, max_growth_mib=100, max_cpu_seconds=20) as client:
            status, body = client.send_request({"messages": [make_user_message(*[large_image] * 22)]})
            assert (status, b"pixels in total" in body) == (400, True)
            image = encode_image(Image.new("L", (1280, 2000)))
            assert client.send_request({"messages": [make_user_message(image)], "n": 32})[0] == 200
