"""Connects to a model on an upstream server. A setup that would corrupt every response is rejected at startup."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from tokenizers import Tokenizer

from tailrace.engines.protocol import Capabilities
from tailrace.engines.upstream.adapters.base import PROBE_TEXT, UpstreamAdapter, UpstreamConfig
from tailrace.engines.upstream.adapters.llamacpp import LlamaCppAdapter
from tailrace.engines.upstream.engine import LlamaCppEngine, UpstreamEngine
from tailrace.engines.upstream.errors import NotReadyError, UpstreamError
from tailrace.engines.upstream.images import detect_vision
from tailrace.engines.upstream.server_detection import create_adapter
from tailrace.engines.upstream.sync_client import SyncClient, UpstreamAddress, retry_until_ready
from tailrace.errors import SetupError, UpstreamUnavailableError
from tailrace.models.files import ModelFiles
from tailrace.models.loader import StartedEngine
from tailrace.models.model import Defaults, get_recommended_sampling
from tailrace.models.resolvers.upstream import encode_text, resolve_upstream_files
from tailrace.parsing.dialect import Dialect
from tailrace.prompts.token_escape import EngineTokenizer

logger = logging.getLogger(__name__)


type UpstreamModelFiles = ModelFiles[Tokenizer | EngineTokenizer]


class UpstreamLoader:
    """The constructor detects the upstream's server type. `model` is the operator's location for the model files."""

    def __init__(
        self, address: UpstreamAddress, kind: str | None, model: str | None, defaults: Defaults, wait_seconds: float = 0
    ) -> None:
        self._address = address
        self._model = model
        self._defaults = defaults
        with translate_upstream_errors(self._address):
            self._adapter = retry_until_ready(
                partial(create_adapter, SyncClient(address), kind, model), address.root, wait_seconds
            )
        self.name = model or self._adapter.public_name

    def resolve_files(self, chat_template: Path | None) -> UpstreamModelFiles:
        with translate_upstream_errors(self._address):
            return resolve_upstream_files(self._adapter, self._model, chat_template)

    def start_engine(self, files: UpstreamModelFiles, dialect: Dialect, context_length: int | None) -> StartedEngine:
        adapter = self._adapter
        with translate_upstream_errors(self._address):
            _validate_markers(adapter, dialect, files.template.source)
            setup = _build_setup(adapter, files, dialect, _resolve_context_length(adapter, files, context_length))
            vision = detect_vision(adapter, setup) if self._defaults.images.max_count else None
        _warn_of_unsupported_sampling(adapter.get_capabilities(), files)
        if isinstance(adapter, LlamaCppAdapter):
            return StartedEngine(LlamaCppEngine(adapter, setup, vision), files.tokenizer, setup.context_length)
        return StartedEngine(UpstreamEngine(adapter, setup, vision=vision), files.tokenizer, setup.context_length)


@contextmanager
def translate_upstream_errors(address: UpstreamAddress) -> Iterator[None]:
    try:
        yield
    except UpstreamError as error:
        error_class = UpstreamUnavailableError if isinstance(error, NotReadyError) else SetupError
        raise error_class(f"--upstream {address.root}: {error}") from None


def _validate_markers(adapter: UpstreamAdapter, dialect: Dialect, template_source: str) -> None:
    """Raise `SetupError` if the upstream strips required markers. Those that this model never outputs are ignored."""
    required_tokens = replace(dialect, drift=(), reasoning=()).special_tokens
    markers = [
        token
        for token in replace(dialect, drift=()).special_tokens
        if token in required_tokens or token in template_source
    ]
    stripped_markers = adapter.find_stripped_markers(markers)
    if stripped_markers is None:
        logger.warning("%s does not expose its vocabulary, so it may strip markers from its output", adapter.kind)
    elif stripped_markers:
        raise SetupError(
            f"{adapter.kind} removes {', '.join(stripped_markers)} from its output, and "
            f"the {dialect.name} dialect cannot be "
            "read without that. Run the model on llama-server, vLLM or SGLang, or in tailrace with no --upstream"
        )


def _resolve_context_length(adapter: UpstreamAdapter, files: UpstreamModelFiles, requested: int | None) -> int:
    reported = adapter.get_context_length(requested)
    if requested and reported and requested > reported:
        raise SetupError(f"--context-length {requested} exceeds the upstream's context length of {reported} tokens")
    if length := requested or reported:
        return length
    if files.context_length and not adapter.get_capabilities().limits_context:
        return files.context_length
    raise SetupError("the upstream does not report its context length: pass --context-length")


def _build_setup(
    adapter: UpstreamAdapter, files: UpstreamModelFiles, dialect: Dialect, context_length: int
) -> UpstreamConfig:
    added_tokens, template = files.added_tokens, files.template
    # Only added tokens count: `</s>` is the end of turn in one model family and ordinary HTML in another.
    end_token_ids = {
        token: encode_text(files.tokenizer, token)[-1]
        for token in (*dialect.end_tokens, *files.eos_tokens)
        if token in added_tokens
    }
    markers = [token for token in added_tokens if token in dialect.special_tokens or token in template.source]
    adds_bos = adapter.adds_bos()
    if adds_bos is None:
        adds_bos = files.adds_bos
    bos = template.bos_token if adds_bos else ""
    return UpstreamConfig(
        context_length,
        end_token_ids,
        [marker for marker in markers if marker not in end_token_ids],
        bos,
        tokenizer=files.tokenizer if isinstance(files.tokenizer, Tokenizer) else None,
        probe_ids=adapter.tokenize(PROBE_TEXT),
        is_single_job=adapter.is_single_job(),
    )


def _warn_of_unsupported_sampling(capabilities: Capabilities, files: UpstreamModelFiles) -> None:
    if unsupported := capabilities.find_unsupported_sampling(asdict(get_recommended_sampling(files.generation_config))):
        logger.warning(
            "%s does not support %s, which the model's vendor recommends", capabilities.name, ", ".join(unsupported)
        )
