"""Builds a `Model` from the arguments that vLLM was started with."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tokenizers import Tokenizer
from vllm import envs

from tailrace.backends.model_registry import ModelRegistry
from tailrace.backends.raw.backend import RawBackend
from tailrace.backends.served_model import ServedModel
from tailrace.engines.detokenizer import get_end_token_ids
from tailrace.engines.protocol import Job, Sampling
from tailrace.errors import RequestError
from tailrace.hosts.vllm.engine import VllmEngine
from tailrace.hosts.vllm.options import PluginOptions
from tailrace.hosts.vllm.vision import get_max_images
from tailrace.models.files import ModelFiles
from tailrace.models.loader import StartedEngine, load_model, validate_dialect
from tailrace.models.model import Defaults, Model
from tailrace.models.resolvers.huggingface import resolve_hf_files, resolve_model_directory
from tailrace.parsing.dialect import Dialect
from tailrace.prompts.prompt import Prompt

_SAMPLING_FIELDS = frozenset(field.name for field in fields(Sampling))


def load_vllm_model(client: Any, state: Any, args: Namespace, options: PluginOptions) -> Model:
    """Return the model that vLLM serves. Raises `SetupError` for an invalid dialect, template or tokenizer."""
    if options.dialect is not None:
        validate_dialect(options.dialect)
    defaults = _apply_vllm_flags(options.defaults, client, args)
    loader = _VllmLoader(client, state.openai_serving_models)
    with _write_temporary_template(_get_chat_template(state.online_renderer)) as template:
        return load_model(loader, defaults, dialect=options.dialect, chat_template=template, context_length=None)


def _get_chat_template(online_renderer: Any) -> str | None:
    """Return the source of --chat-template. vLLM 0.36 keeps it in `chat_template_config`, and 0.32 on the renderer."""
    template: str | None = getattr(online_renderer, "chat_template_config", online_renderer).chat_template
    return template


def _apply_vllm_flags(defaults: Defaults, client: Any, args: Namespace) -> Defaults:
    config = client.model_config
    # From --generation-config and its override, which also supply `max_tokens` and `skip_special_tokens`.
    sampling = {name: value for name, value in config.get_diff_sampling_param().items() if name in _SAMPLING_FIELDS}
    image_count, allowed_hosts = (
        min(defaults.images.max_count, get_max_images(client)),
        tuple(config.allowed_media_domains or ()),
    )
    return replace(
        defaults,
        sampling=sampling,
        template_variables=args.default_chat_template_kwargs or {},
        images=replace(defaults.images, max_count=image_count, allowed_hosts=allowed_hosts),
    )


async def generate_probe_token(model: Model) -> None:
    """Generate one token, so that an incompatible vLLM interface fails at startup and not on a client's request."""
    job = Job(Prompt("Hello", model.renderer.encode_plain("Hello")), max_tokens=1)
    async with model.engine.generate(job) as steps:
        async for _ in steps:
            pass


class _VllmLoader:
    def __init__(self, client: Any, models: Any) -> None:
        self.name: str = models.model_name()
        self._client = client
        self._config = client.model_config
        self._loras = models.lora_requests

    def resolve_files(self, chat_template: Path | None) -> ModelFiles[Tokenizer]:
        config = self._config
        model_directory = resolve_model_directory(
            config.tokenizer, revision=config.tokenizer_revision, token=config.hf_token
        )
        files = resolve_hf_files(str(model_directory), chat_template=chat_template)
        return replace(files, generation_config={})  # vLLM's flags select the generation config

    def start_engine(self, files: ModelFiles[Tokenizer], dialect: Dialect, context_length: int | None) -> StartedEngine:
        end_ids = get_end_token_ids(files.tokenizer, (*dialect.end_tokens, *files.eos_tokens))
        engine = VllmEngine(self._client, self._loras, files.tokenizer, end_ids, self._get_max_output_tokens())
        return StartedEngine(engine, files.tokenizer, self._config.max_model_len)

    def _get_max_output_tokens(self) -> int:
        """Return the output token limit. As in vLLM, only the operator's `max_new_tokens` sets it, not the model's."""
        config = self._config
        if config.generation_config in ("auto", "vllm"):
            limit = config.override_generation_config.get("max_new_tokens")
        else:
            limit = config.get_diff_sampling_param().get("max_tokens")
        return int(limit or config.max_model_len)


@contextmanager
def _write_temporary_template(template: str | None) -> Iterator[Path | None]:
    """Yield a temporary file that contains `template`, or None if there is no template."""
    with TemporaryDirectory() as directory:
        path = Path(directory, "chat_template.jinja")
        path.write_text(template or "", encoding="utf-8")
        yield path if template else None


class VllmModelRegistry(ModelRegistry):
    """Maps every served name to the one model. As in vLLM, an unknown name is passed to its LoRA resolvers."""

    def __init__(self, model: Model, models: Any) -> None:
        served = ServedModel.from_backend(RawBackend(model))
        served.aliases = [model_path.name for model_path in models.base_model_paths]
        super().__init__([served])
        self._models = models

    async def find_model(self, name: str) -> ServedModel | None:
        served = await super().find_model(name)
        if served or not (envs.VLLM_ALLOW_RUNTIME_LORA_UPDATING and self._models.lora_resolvers):
            return served
        error = getattr(await self._models.resolve_lora(name), "error", None)
        if error and error.code != 404:
            raise RequestError(f"model: {error.message}", param="model")
        return await super().find_model(name)
