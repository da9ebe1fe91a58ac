"""A fake of the vLLM interfaces that the plugin uses, with a scripted engine.

`test_vllm_real.py` and `test_vllm_latest.py` test against vLLM itself.
"""

import asyncio
import sys
from argparse import Namespace
from collections import deque
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import prometheus_client
from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse

from tailrace.hosts.vllm.plugin import TESTED_VERSIONS, Plugin
from tests.tiny_models import END
from tests.upstream.fake_model import CONTEXT, encode_text

HANG = object()


class VLLMError(Exception):
    pass


class VLLMClientError(VLLMError):
    pass


class GracefulHTTPError(VLLMError):
    pass


class RetryableRequestError(VLLMError):
    pass


def validate_cache_salt(salt):
    if salt and "/" in salt:
        raise VLLMClientError("cache_salt has a slash")


@contextmanager
def install_fake_vllm():
    """Install and yield a fake `vllm` module. On exit, unload it and the tailrace modules that import from it."""
    vllm = SimpleNamespace(
        __version__=f"{TESTED_VERSIONS[-1]}.0",
        envs=SimpleNamespace(VLLM_API_KEY=None, VLLM_ALLOW_RUNTIME_LORA_UPDATING=True, VLLM_USE_RUST_FRONTEND=False),
        plugins=SimpleNamespace(load_endpoint_plugins=list),
        exceptions=sys.modules[__name__],
        sampling_params=SimpleNamespace(
            SamplingParams=SimpleNamespace,
            StructuredOutputsParams=SimpleNamespace,
            RequestOutputKind=SimpleNamespace(DELTA="delta"),
        ),
    )
    submodules = {f"vllm.{name}": submodule for name, submodule in vars(vllm).items() if not name.startswith("_")}
    submodules["vllm.entrypoints.generate.base.protocol"] = sys.modules[__name__]
    sys.modules.update(submodules, vllm=vllm)
    try:
        yield vllm
    finally:
        for name in [name for name in sys.modules if name.startswith(("vllm.", "tailrace.hosts.vllm."))]:
            del sys.modules[name]
        del sys.modules["vllm"]


class FakeEngineClient:
    """Runs scripts. In a script, each string is one output, an exception is raised, and `HANG` blocks until abort."""

    def __init__(self, model_directory, *, policy="priority", generation=None, images=0):
        generation = generation or {}
        self.vllm_config = SimpleNamespace(scheduler_config=SimpleNamespace(policy=policy))
        self.model_config = SimpleNamespace(
            tokenizer=str(model_directory),
            tokenizer_revision=None,
            hf_token=None,
            allowed_media_domains=None,
            max_model_len=CONTEXT,
            generation_config="auto",
            override_generation_config=generation,
            get_diff_sampling_param=lambda: {key.replace("_new", ""): value for key, value in generation.items()},
        )
        self.renderer = self
        self.mm_processor = SimpleNamespace(info=SimpleNamespace(allowed_mm_limits={"image": images}))
        self.errored = False
        self.scripts = deque()
        self.requests = []

    def add_script(self, *parts, finish_reason="stop"):
        self.scripts.append((parts, finish_reason))

    async def render_cmpl_async(self, prompts, skip_mm_cache=False):
        """Append one token per pixel of each image's width."""
        (prompt,) = prompts
        images = prompt.get("multi_modal_data", {}).get("image", ())
        return [prompt | {"prompt_token_ids": prompt["prompt_token_ids"] + [0] * sum(image.width for image in images)}]

    async def generate(self, prompt, parameters, request_id, **options):
        request = SimpleNamespace(prompt=prompt, parameters=parameters, id=request_id, is_aborted=False, **options)
        self.requests.append(request)
        parts, finish_reason = self.scripts.popleft() if self.scripts else (["Hi" + END], "stop")
        try:
            for count, part in enumerate(parts, 1):
                if part is HANG:
                    await asyncio.Event().wait()
                if isinstance(part, Exception):
                    raise part
                yield _build_output(
                    encode_text(part) if isinstance(part, str) else part, finish_reason if count == len(parts) else None
                )
        except (asyncio.CancelledError, GeneratorExit):
            request.is_aborted = True
            raise


def _build_output(ids, finish_reason):
    """Return an output in which each sampled token has rank 3, after `a` and `b`."""
    first, second = encode_text("ab")
    ranks = [{id: 3, second: 2, first: 1} for id in ids]
    logprobs = [
        {id: SimpleNamespace(rank=rank, logprob=-rank) for id, rank in token_ranks.items()} for token_ranks in ranks
    ]
    completion = SimpleNamespace(token_ids=ids, finish_reason=finish_reason, logprobs=logprobs)
    return SimpleNamespace(outputs=[completion], finished=finish_reason is not None, num_cached_tokens=4)


class FakeServingModels:
    def __init__(self):
        self.base_model_paths = [SimpleNamespace(name="tide"), SimpleNamespace(name="tide-alias")]
        self.lora_requests = {}
        self.lora_resolvers = ["one"]

    def model_name(self):
        return "tide"

    async def resolve_lora(self, name):
        if name == "on-disk":
            self.lora_requests[name] = "the adapter on disk"
            return self.lora_requests[name]
        return SimpleNamespace(error=SimpleNamespace(code=400 if name == "broken" else 404, message="it is broken"))


async def start_app(client, *, template=None, **flags):
    """Build the app in vLLM's order: its own routes, the plugin's, the middleware, and then the state."""
    default_flags = {"api_key": None, "additional_config": {}, "default_chat_template_kwargs": None}
    app, plugin = FastAPI(), Plugin()
    state = app.state
    state.args = args = Namespace(**default_flags | flags, disable_uvicorn_access_log=False)
    for path in ("/v1/chat/completions", "/v1/messages", "/v1/completions"):
        app.post(path)(lambda: "vLLM's own")
    app.get("/v1/models")(lambda: "vLLM's own")
    plugin.attach_router(app)

    app.add_middleware(CORSMiddleware, allow_origins=["http://friend.test"])
    if args.api_key:
        app.add_middleware(_require_bearer_token, keys=args.api_key)

    state.engine_client, state.openai_serving_models = client, FakeServingModels()
    state.online_renderer = SimpleNamespace(chat_template_config=SimpleNamespace(chat_template=template))
    state.registry = prometheus_client.CollectorRegistry()
    with patch.object(prometheus_client.REGISTRY, "register", state.registry.register):
        await plugin.init_state(client, state, args)
    state.enable_server_load_tracking, state.server_load_metrics = True, 0
    return app


def _require_bearer_token(app, keys):
    async def authenticate_request(scope, receive, send):
        is_authorized = scope["type"] != "http" or any(
            (b"authorization", f"Bearer {key}".encode()) in scope["headers"] for key in keys
        )
        await (app if is_authorized else JSONResponse({"error": "Unauthorized"}, 401))(scope, receive, send)

    return authenticate_request
