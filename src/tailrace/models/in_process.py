"""Selects and starts an in-process engine.

An engine's library is imported only after it is selected: it may not be installed, and importing torch takes seconds.
"""

import logging
import platform
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from tailrace.engines import gguf, mlx, transformers
from tailrace.engines.worker import RoundRobinWorker
from tailrace.errors import SetupError, get_first_line
from tailrace.extras import has_extra, require_extra
from tailrace.models.files import ModelFiles
from tailrace.models.loader import StartedEngine
from tailrace.models.resolvers.gguf import is_gguf_model, resolve_gguf_files
from tailrace.models.resolvers.huggingface import (
    has_vision_tower,
    is_quantized_for_mlx,
    resolve_hf_files,
    resolve_model_directory,
)
from tailrace.models.resolvers.mmproj import find_projector
from tailrace.parsing.dialect import Dialect
from tailrace.prompts.token_escape import EngineTokenizer

if TYPE_CHECKING:
    from tokenizers import Tokenizer

    from tailrace.engines.decode_loop import ModelRunner

logger = logging.getLogger(__name__)

EngineName = Literal["transformers", "gguf", "mlx"]  # each has an extra of the same name

_CAPABILITIES = {"transformers": transformers.CAPABILITIES, "gguf": gguf.CAPABILITIES, "mlx": mlx.CAPABILITIES}
_DEFAULT_PARALLEL_JOBS = 8  # concurrent jobs on transformers and MLX, unless --parallel is set


def select_engine(model: str, requested: EngineName | Literal["auto"], *, device: str, dtype: str) -> EngineName:
    """Return the engine for `model`. Raises `SetupError` if it is not installed or rejects `device` or `dtype`."""
    engine = _detect_engine(model, device) if requested == "auto" else requested
    capabilities = _CAPABILITIES[engine]
    require_extra(engine, needed_by=capabilities.name)
    if device not in ("auto", "cpu") and not capabilities.takes_any_device:
        raise SetupError(f"--device {device}: {capabilities.name} takes auto or cpu")
    if dtype != "auto" and not capabilities.takes_dtype:
        raise SetupError(f"--dtype {dtype}: a GGUF file has a fixed dtype, so choose another quantisation")
    return engine


def _detect_engine(model: str, device: str) -> EngineName:
    if is_gguf_model(model):
        return "gguf"
    on_apple_silicon = (platform.system(), platform.machine()) == ("Darwin", "arm64")
    only_transformers = has_extra("transformers") and not has_extra("mlx")
    if on_apple_silicon and device == "auto" and not only_transformers:
        return "mlx"
    return "mlx" if is_quantized_for_mlx(model) else "transformers"


@dataclass(frozen=True, slots=True)
class DecodeLoopLoader:
    """Loads a local directory or a Hub repository on transformers or MLX."""

    name: str
    engine: Literal["transformers", "mlx"]
    device: str
    dtype: str
    parallel: int | None
    cache_bytes: int
    enable_vision: bool = True

    def resolve_files(self, chat_template: Path | None) -> "ModelFiles[Tokenizer]":
        return resolve_hf_files(self.name, chat_template=chat_template)

    def start_engine(
        self, files: "ModelFiles[Tokenizer]", dialect: Dialect, context_length: int | None
    ) -> StartedEngine:
        length = _resolve_context_length(context_length, files.context_length)

        from tailrace.engines.decode_loop import DecodeLoopEngine

        worker = RoundRobinWorker(self.parallel or _DEFAULT_PARALLEL_JOBS)
        engine = DecodeLoopEngine(
            self._load_mlx(worker) if self.engine == "mlx" else self._load_transformers(),
            files.tokenizer,
            files.eos_ids,
            cache_bytes=self.cache_bytes,
            worker=worker,
            shared_context=None if self.parallel else length,
        )
        return StartedEngine(engine, files.tokenizer, length)

    def _load_transformers(self) -> "ModelRunner[Any]":
        from tailrace.engines.transformers.model_runner import TransformersModelRunner, load_weights
        from tailrace.engines.transformers.vision import load_processor

        processor = load_processor(self.name) if self.enable_vision else None
        weights = load_weights(self.name, self.device, self.dtype, with_vision=processor is not None)
        return TransformersModelRunner(weights, processor)

    def _load_mlx(self, worker: RoundRobinWorker) -> "ModelRunner[Any]":
        from tailrace.engines.mlx.model_runner import WEIGHT_FILES, MlxModelRunner, load_weights

        model_directory = resolve_model_directory(self.name, WEIGHT_FILES)
        if self.enable_vision and has_vision_tower(self.name):
            try:
                require_extra("mlx-vision", needed_by="image input")

                from tailrace.engines.mlx.vision import load_vision_runner

                return worker.call_on_thread(lambda: load_vision_runner(model_directory, self.device, self.dtype))
            except Exception as error:  # mlx-vlm and each processor raise different types
                logger.warning(
                    "%s: image input is disabled on MLX (%s). Try a GGUF file or --engine transformers",
                    self.name,
                    get_first_line(error),
                )
        return worker.call_on_thread(lambda: MlxModelRunner(load_weights(model_directory, self.device, self.dtype)))


@dataclass(frozen=True, slots=True)
class GgufLoader:
    """Loads a GGUF file on llama.cpp."""

    name: str
    device: str
    parallel: int | None
    cache_bytes: int
    enable_vision: bool = True
    projector: Path | None = None  # from --mmproj

    def resolve_files(self, chat_template: Path | None) -> ModelFiles[None]:
        return resolve_gguf_files(self.name, chat_template=chat_template)

    def start_engine(self, files: ModelFiles[None], dialect: Dialect, context_length: int | None) -> StartedEngine:
        length = _resolve_context_length(context_length, files.context_length)

        from tailrace.engines.gguf.engine import GgufEngine
        from tailrace.engines.gguf.server import LlamaServer

        assert files.path is not None
        server = LlamaServer(
            files.path,
            context_length=context_length,
            parallel=self.parallel,
            on_cpu=self.device == "cpu",
            cache_bytes=self.cache_bytes,
            layer_count=files.layer_count,
            projector=find_projector(self.name, files.path, self.projector) if self.enable_vision else None,
        )
        return StartedEngine(
            GgufEngine(server, files.added_tokens, files.unused_control_tokens, files.vocabulary_size),
            EngineTokenizer(files.added_tokens, server.encode_apart),
            min(length, server.context_length),  # llama.cpp may reduce it to fit in memory
        )


def _resolve_context_length(requested: int | None, trained_length: int | None) -> int:
    if requested and trained_length and requested > trained_length:
        logger.warning(
            "--context-length %d exceeds the model's training context of %d tokens", requested, trained_length
        )
    if length := requested or trained_length:
        return length
    raise SetupError("the model's files do not specify its context length: pass --context-length")
