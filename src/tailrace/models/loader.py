"""The loading pipeline for a `Model`, whether it runs in-process or on an upstream.

    resolve its files -> select its dialect and validate its template -> start its engine -> build its renderer

A `ModelLoader` implements the first and third steps, the only ones that differ. The engine starts late because weights
are slow to load, so other configuration errors are reported quickly.
"""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from tailrace.dialect_detection.resolver import resolve_dialect
from tailrace.dialects.registry import get_dialect
from tailrace.engines.protocol import Capabilities, Engine, Vision
from tailrace.errors import SetupError, TemplateError
from tailrace.models.files import ModelFiles
from tailrace.models.images.loader import ImageLoader
from tailrace.models.model import Defaults, Model, get_recommended_sampling
from tailrace.parsing.dialect import Dialect
from tailrace.prompts.conversation import Conversation, Message
from tailrace.prompts.exact_history import ExactHistory
from tailrace.prompts.fast_tokenizer import release_free_heap
from tailrace.prompts.renderer import PromptRenderer
from tailrace.prompts.token_escape import EngineTokenizer
from tailrace.prompts.turn_bridge import TurnBridge
from tailrace.templates.images import ImageCapabilities, detect_image_capabilities
from tailrace.templates.template import ChatTemplate

if TYPE_CHECKING:
    from tokenizers import Tokenizer

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class StartedEngine:
    """A running engine, with the values that are known only after it starts."""

    engine: Engine
    tokenizer: "Tokenizer | EngineTokenizer"
    context_length: int


class ModelLoader[TokenizerT: Tokenizer | EngineTokenizer | None](Protocol):
    """Both methods raise `SetupError`."""

    @property
    def name(self) -> str:
        """The model's name, as clients will see it."""

    def resolve_files(self, chat_template: Path | None) -> ModelFiles[TokenizerT]: ...

    def start_engine(
        self, files: ModelFiles[TokenizerT], dialect: Dialect, context_length: int | None
    ) -> StartedEngine:
        """Start the engine. `context_length` is the value of `--context-length`, if set."""


def load_model[TokenizerT: "Tokenizer | EngineTokenizer | None"](
    loader: ModelLoader[TokenizerT],
    defaults: Defaults,
    *,
    dialect: str | None,
    chat_template: Path | None,
    context_length: int | None,
) -> Model:
    files = loader.resolve_files(chat_template)
    selected_dialect = _validate_template(loader.name, files.template, dialect, defaults)
    started = loader.start_engine(files, selected_dialect, context_length)
    vision = started.engine.capabilities.vision if defaults.images.max_count else None
    image_capabilities = _detect_image_capabilities(loader.name, files.template, vision) if vision else None
    capabilities = started.engine.capabilities
    if unsupported := capabilities.find_unsupported_sampling(defaults.sampling):
        raise SetupError(f"--sampling: {capabilities.name} does not support {', '.join(unsupported)}")
    renderer = PromptRenderer(
        files.template,
        selected_dialect,
        started.tokenizer,
        image_capabilities,
        is_for_text_engine=not capabilities.takes_ids,
    )
    release_free_heap()
    return Model(
        loader.name,
        started.engine,
        renderer,
        selected_dialect,
        started.context_length,
        get_recommended_sampling(files.generation_config),
        defaults,
        capabilities=capabilities,
        images=ImageLoader(vision, image_capabilities.placeholder, defaults.images)
        if vision and image_capabilities
        else None,
        history=_create_exact_history(TurnBridge(renderer, files.eos_tokens), capabilities, defaults.history_bytes)
        if defaults.history_bytes
        else None,
    )


def _create_exact_history(bridge: TurnBridge, capabilities: Capabilities, max_bytes: int) -> ExactHistory:
    missing = [
        verb
        for verb, is_supported in (("take", capabilities.takes_ids), ("give", capabilities.gives_token_ids))
        if not is_supported
    ]
    if missing:
        raise SetupError(f"--exact-history needs token ids, which {capabilities.name} does not {' or '.join(missing)}")
    for with_tools in {False, bool(bridge.renderer.dialect.calls)}:
        if reason := bridge.get_unsupported_reason(with_tools=with_tools):
            raise SetupError(f"--exact-history cannot work with this model: {reason}")
    return ExactHistory(bridge, max_bytes)


def _detect_image_capabilities(name: str, template: ChatTemplate, vision: Vision) -> ImageCapabilities | None:
    if image_capabilities := detect_image_capabilities(template):
        return image_capabilities
    if vision.placeholder:
        return ImageCapabilities(vision.placeholder)
    logger.warning("%s: image input is disabled, because its chat template has no image placeholder", name)
    return None


def _validate_template(name: str, template: ChatTemplate, dialect: str | None, defaults: Defaults) -> Dialect:
    """Select the dialect and render a test prompt, since defaults that the template rejects fail every request."""
    test_conversation = Conversation((Message("user", "Hello."),), template_variables=defaults.template_variables)
    try:
        resolution = resolve_dialect(template, dialect)
        PromptRenderer(template, resolution.dialect, None).render(test_conversation)
    except TemplateError as error:
        raise SetupError(f"cannot use the chat template of {name}: {error}") from error
    if resolution.warning:
        logger.warning(resolution.warning)
    return resolution.dialect


def validate_dialect(name: str) -> None:
    try:
        get_dialect(name)
    except ValueError as error:
        raise SetupError(f"--dialect: {error}") from error
