import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tailrace.errors import SetupError
from tailrace.models.resolvers.gguf import resolve_gguf_files, select_shards
from tailrace.models.resolvers.huggingface import load_template
from tests.tiny_gguf import TEMPLATE, VOCABULARY, write_tiny_gguf

FILE_NAMES = [
    "README.md",
    "mmproj-F16.gguf",
    "m-F16.gguf",
    "m-BF16.gguf",
    "m.Q4_K_M.gguf",
    "m-IQ4_0.gguf",
    "m-UD-IQ4_0.gguf",
]
SHARDS = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]


@pytest.fixture
def gguf_path(tmp_path):
    return write_tiny_gguf(tmp_path / "tiny.gguf")


def test_template_and_vocabulary_are_read_from_file(gguf_path):
    files = resolve_gguf_files(str(gguf_path))
    assert files.template.source == load_template(str(gguf_path)).source == TEMPLATE
    assert files.template.render([{"content": "Hello"}]) == "<s>Hello</s>"
    assert (files.added_tokens["[TOOL_CALLS]"], files.added_tokens["<tool_call>"]) == (True, False)
    assert (files.vocabulary_size, files.context_length) == (len(VOCABULARY), 2**17)


def test_file_without_template_requires_chat_template_flag(tmp_path):
    no_template_path = str(write_tiny_gguf(tmp_path / "bare.gguf", template=None))
    with pytest.raises(SetupError, match="--chat-template"):
        resolve_gguf_files(no_template_path)
    (tmp_path / "given.jinja").write_text("{{ messages[0].content }}{{ eos_token }}")
    assert (
        resolve_gguf_files(no_template_path, chat_template=tmp_path / "given.jinja").template.render([{"content": "a"}])
        == "a</s>"
    )


def test_truncated_header_raises_setup_error(gguf_path):
    file_bytes = gguf_path.read_bytes()
    for length in [*range(60), *range(60, file_bytes.index(TEMPLATE.encode()), 97)]:
        gguf_path.write_bytes(file_bytes[:length])
        with pytest.raises(SetupError, match="truncated" if length > 3 else "not a GGUF file"):
            resolve_gguf_files(str(gguf_path))


@pytest.mark.parametrize(
    ("model", "expected_message"), [("nowhere.gguf", "no file"), ("./a:b", "no file"), (".", "is a directory")]
)
def test_invalid_path_is_not_looked_up_on_hub(model, expected_message):
    with pytest.raises(SetupError, match=expected_message):
        resolve_gguf_files(model)


@pytest.mark.parametrize(
    ("quantization", "files"),
    [("f16", ["m-F16.gguf"]), ("", ["m.Q4_K_M.gguf"]), ("Q8_0", SHARDS), ("m-IQ4_0", ["m-IQ4_0.gguf"])],
)
def test_quantization_selects_one_model_with_all_shards(quantization, files):
    assert select_shards("o/m", FILE_NAMES + SHARDS[::-1], quantization) == files


def test_single_model_needs_no_quantization():
    assert select_shards("o/m", SHARDS, "") == SHARDS


@pytest.mark.parametrize(
    ("names", "quantization", "expected_message"),
    [
        (FILE_NAMES, "Q4_0", "no file for Q4_0.*m-BF16"),
        (FILE_NAMES, "IQ4_0", "several.*m-UD-IQ4_0"),
        (FILE_NAMES[:2], "", "no GGUF"),
    ],
)
def test_unmatched_or_ambiguous_quantization_lists_choices(names, quantization, expected_message):
    with pytest.raises(SetupError, match=expected_message):
        select_shards("o/m", names, quantization)


def create_mock_hub(files):
    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            listing = [{"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in files.items()]
            body = json.dumps(listing).encode() if "/tree/" in self.path else files[self.path.split("/main/")[1]]
            self.send_response(200)
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    return ThreadingHTTPServer(("127.0.0.1", 0), Hub)


def test_repository_downloads_only_selected_shards_and_works_offline(gguf_path, tmp_path):
    code = (
        "from tailrace.models.resolvers.gguf import resolve_gguf_files; print(resolve_gguf_files('owner/m:q8_0').path)"
    )
    with create_mock_hub({SHARDS[0]: gguf_path.read_bytes(), SHARDS[1]: b"more", "m-F16.gguf": b"other"}) as hub:
        threading.Thread(target=hub.serve_forever).start()
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_CACHE": str(tmp_path / "cache")}
        settings |= {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        settings |= {"HF_HUB_ETAG_TIMEOUT": "1500000000"}  # overflows in httpcore2 unless tailrace caps it
        try:
            for offline in "01":
                environment = {**os.environ, **settings, "HF_HUB_OFFLINE": offline}
                output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
                assert output.strip().endswith(SHARDS[0])
        finally:
            hub.shutdown()
    assert sorted(f"Q8_0/{file.name}" for file in (tmp_path / "cache").rglob("*.gguf")) == SHARDS
