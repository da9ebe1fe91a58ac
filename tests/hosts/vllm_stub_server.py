"""Runs vLLM's API server with a stub engine core. `scripts/upstreams/vllm-stub.sh` runs this in vLLM's environment.

Only the client of the engine core process, which schedules requests and runs the model, is replaced. The argument
parser, configuration, plugin loader, app, renderer, `AsyncLLM` and its input and output processors are vLLM's own.

The stub has a control API under /stub: POST /stub/script sets the next outputs, and GET /stub/requests lists the
requests that reached the core.
"""

import asyncio
from types import SimpleNamespace
from unittest.mock import patch

from vllm.entrypoints.launchers.api_server import entry
from vllm.outputs import RequestError
from vllm.platforms import current_platform
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.engine.core_client import EngineCoreClient
from vllm.v1.metrics.stats import PrefillStats

CACHED_TOKEN_COUNT = 4


class StubEngineCore:
    """Emits the scripted token ids, one per output, for every request."""

    engine_ranks_managed = (0,)

    def __init__(self):
        self.resources = SimpleNamespace(engine_dead=False, stop_requested=False)
        self._outputs = asyncio.Queue()
        self._script = {}
        self._requests = {}

    async def set_script(self, script: dict):
        """Set `token_ids`, and `finish_reason` (null never finishes) or `error` (the fields of a `RequestError`)."""
        self._script = script

    async def list_requests(self):
        return list(self._requests.values())

    async def add_request_async(self, request):
        parameters = request.sampling_params
        grammar = parameters.structured_outputs
        self._requests[request.request_id] = {
            **{name: getattr(request, name) for name in ("prompt_token_ids", "priority", "cache_salt", "session_id")},
            **{name: getattr(parameters, name) for name in ("temperature", "top_k", "max_tokens")},
            "structural_tag": grammar and grammar.structural_tag,
            "reasoning_ended": request.reasoning_ended,
            "is_aborted": False,
        }
        for output in self._build_outputs(request):
            self._outputs.put_nowait(EngineCoreOutputs(outputs=[output]))

    def _build_outputs(self, request):
        if error := self._script.get("error"):
            error = RequestError(**error)
            return [EngineCoreOutput(request.request_id, [], finish_reason=FinishReason.ERROR, error=error)]
        outputs = [EngineCoreOutput(request.request_id, [token_id]) for token_id in self._script["token_ids"]]
        outputs[0].prefill_stats = PrefillStats()
        outputs[0].prefill_stats.set(len(request.prompt_token_ids), CACHED_TOKEN_COUNT, 0)
        if finish_reason := self._script["finish_reason"]:
            outputs[-1].finish_reason = FinishReason[finish_reason.upper()]
        return outputs

    async def get_output_async(self):
        return await self._outputs.get()

    async def abort_requests_async(self, request_ids):
        for request_id in request_ids:
            self._requests[request_id]["is_aborted"] = True

    async def get_supported_tasks_async(self):
        return ("generate",)

    async def reset_mm_cache_async(self):
        pass

    def shutdown(self, timeout=None):
        pass


def main():
    core, build_app = StubEngineCore(), entry.build_app

    def build_app_with_control_routes(*arguments):
        app = build_app(*arguments)
        app.post("/stub/script")(core.set_script)
        app.get("/stub/requests")(core.list_requests)
        return app

    with (
        patch.object(EngineCoreClient, "make_async_mp_client", return_value=core),
        # It configures the model runner, which never starts here, and requires CPU kernels that this build lacks.
        patch.object(type(current_platform), "check_and_update_config"),
        patch.object(entry, "build_app", build_app_with_control_routes),
    ):
        entry.main()


if __name__ == "__main__":
    main()
