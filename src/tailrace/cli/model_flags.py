"""The per-model flags of `serve`, including those with JSON values. A config file may set them per `[[models]]`."""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal

import typer

from tailrace.apis.request_fields import SamplingFields
from tailrace.apis.serialization import decode_json
from tailrace.cli.config import MODELS_KEY, KeyPath, SettingsTable, get_source_name, read_flags
from tailrace.errors import RequestError, SetupError
from tailrace.input_files import decode_os_string
from tailrace.models.config import InProcessRuntime, ModelSource, select_runtime
from tailrace.models.images.loader import ImageLimits
from tailrace.models.in_process import EngineName
from tailrace.models.model import Defaults
from tailrace.parsing.parser import CallMode, UnknownTools


def parse_template_kwargs(text: str) -> dict[str, Any]:
    return _parse_json_flag("--chat-template-kwargs", text, dict[str, Any])


def parse_sampling_flag(text: str) -> dict[str, Any]:
    field_names = SamplingFields.__struct_fields__
    for name in _parse_json_flag("--sampling", text, dict[str, Any]):
        if name not in field_names:
            raise SetupError(f"--sampling: {name!r} is not one of {', '.join(field_names)}")
    return _parse_json_flag("--sampling", text, SamplingFields).get_sampling_params()


def _parse_json_flag[FlagValue](flag: str, text: str, value_type: type[FlagValue]) -> FlagValue:
    try:
        return decode_json(text.encode(errors="replace"), value_type)
    except RequestError as error:
        raise SetupError(f"{flag}: {error}") from error


def _normalize_name(name: str) -> str:
    """Return `name` in Unicode NFC, as clients type it. Text that is pasted on macOS may be decomposed."""
    return unicodedata.normalize("NFC", decode_os_string(name))


_IN_PROCESS_FLAGS = ("engine", "device", "dtype", "prefix_cache_gib", "parallel", "mmproj")
_PER_UPSTREAM_FLAGS = ("upstream_kind", "upstream_key", "upstream_proxy", "in_reasoning")
_SHARED_KEY_MESSAGE = (
    "TAILRACE_UPSTREAM_KEY would be sent to more than one upstream: "
    'give this model its own `upstream-key`, which may be "", or pass --upstream-key to send one key to all'
)


@dataclass(frozen=True, slots=True)
class ModelFlags:
    """Each field holds the `serve` parameter of the same name."""

    model: str | None
    served_model_name: str | None
    alias: Sequence[str] | None
    dialect: str | None
    chat_template: str | None
    calls: CallMode
    max_retries: int
    unknown_tools: UnknownTools
    strict_tools: bool
    exact_history: bool
    exact_history_mib: int
    context_length: int | None
    chat_template_kwargs: str
    sampling: str
    max_tokens: int | None
    thinking_budget: int | None
    engine: EngineName | Literal["auto"]
    device: str
    dtype: str
    prefix_cache_gib: float
    parallel: int | None
    mmproj: str | None
    max_images: int
    max_image_mib: float
    max_image_megapixels: float
    image_host: Sequence[str] | None
    upstream: str | None
    upstream_kind: str | None
    upstream_key: str | None
    upstream_wait: int
    upstream_proxy: str | None
    in_reasoning: bool

    def build_source(self) -> ModelSource:
        variables = parse_template_kwargs(self.chat_template_kwargs)
        defaults = Defaults(
            parse_sampling_flag(self.sampling), variables, self.calls, self.unknown_tools, self.strict_tools
        )
        defaults = replace(defaults, images=self._build_image_limits(), max_retries=self.max_retries)
        defaults = replace(defaults, max_tokens=self.max_tokens, thinking_budget=self.thinking_budget)
        cache_bytes, projector = int(self.prefix_cache_gib * 2**30), Path(self.mmproj) if self.mmproj else None
        defaults = replace(defaults, history_bytes=self.exact_history_mib * 2**20 if self.exact_history else 0)
        embedded = InProcessRuntime(self.engine, self.device, self.dtype, cache_bytes, self.parallel, projector)
        runtime = select_runtime(
            embedded,
            self.upstream,
            self.upstream_kind,
            self.upstream_key,
            self.upstream_wait,
            proxy=self.upstream_proxy,
            in_reasoning=self.in_reasoning,
        )
        template = Path(self.chat_template) if self.chat_template else None
        return ModelSource(
            self.model,
            runtime,
            defaults,
            self.dialect,
            template,
            self.context_length,
            served_name=self.served_model_name and _normalize_name(self.served_model_name),
            aliases=tuple(map(_normalize_name, self.alias or ())),
        )

    def _build_image_limits(self) -> ImageLimits:
        total_bytes, pixels = int(self.max_image_mib * 2**20), int(self.max_image_megapixels * 10**6)
        return ImageLimits(self.max_images, total_bytes, pixels, tuple(self.image_host or ()))


MODEL_FLAG_NAMES = frozenset(field.name for field in fields(ModelFlags))


def read_model_sources(context: typer.Context, file: SettingsTable | None) -> list[ModelSource]:
    """Return one `ModelSource` per `[[models]]` table in `file`, or else a single one from the flags."""
    shared_flags = ModelFlags(**{name: context.params[name] for name in MODEL_FLAG_NAMES})
    if file is None or MODELS_KEY not in file.table:
        return [shared_flags.build_source()]
    tables = file.table[MODELS_KEY]
    if not (isinstance(tables, list) and tables and all(isinstance(table, dict) for table in tables)):
        raise file.build_error((MODELS_KEY,), "write each model as a table that starts with [[models]]")
    sources: list[ModelSource] = []
    shared_key_upstreams: set[str] = set()  # upstream URLs
    for index, table in enumerate(tables):
        table_path = (MODELS_KEY, index)
        overrides = _read_model_overrides(context, file, table, table_path)
        flags = replace(shared_flags, **(_get_uninherited_defaults(context, shared_flags, overrides) | overrides))
        source = _build_validated_source(flags, file.format_location(table_path))
        if flags.upstream and flags.upstream_key and "upstream_key" not in overrides:
            shared_key_upstreams.add(_strip_model_fragment(flags.upstream))
        # An environment variable may have been set for another purpose.
        if len(shared_key_upstreams) > 1 and get_source_name(context, "upstream_key") == "ENVIRONMENT":
            raise SetupError(f"{source.origin}: {_SHARED_KEY_MESSAGE}")
        name = source.served_name or source.name
        if name and (
            duplicate := next(
                (previous for previous in sources if name == (previous.served_name or previous.name)), None
            )
        ):
            raise SetupError(
                f"{source.origin}: the model at {duplicate.origin} is also named {name}: change one `name`"
            )
        sources.append(source)
        shared_flags = replace(shared_flags, alias=None)  # an alias selects one model, so only the default inherits it
    return sources


def _read_model_overrides(
    context: typer.Context, file: SettingsTable, table: Mapping[str, Any], table_path: KeyPath
) -> dict[str, Any]:
    overrides = read_flags(
        context, file, table, table_path, allowed_names=MODEL_FLAG_NAMES, aliases={"name": "served-model-name"}
    )
    if overrides.get("upstream") == "":  # TOML has no null with which to unset a default
        overrides["upstream"] = None
    return overrides


def _build_validated_source(flags: ModelFlags, origin: str) -> ModelSource:
    try:
        if flags.model is None and flags.upstream is None:
            raise SetupError("a model needs the key `model` or `upstream`")
        source = replace(flags.build_source(), origin=origin)
        source.validate()
    except SetupError as error:
        raise SetupError(f"{origin}: {error}") from error
    return source


def _get_uninherited_defaults(
    context: typer.Context, shared_flags: ModelFlags, overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the defaults of the shared flags that do not apply to this model, such as another upstream's key."""
    upstream = overrides.get("upstream", shared_flags.upstream)
    names: tuple[str, ...] = _IN_PROCESS_FLAGS if upstream else ()
    if not upstream or (
        shared_flags.upstream and _strip_model_fragment(upstream) != _strip_model_fragment(shared_flags.upstream)
    ):
        names += _PER_UPSTREAM_FLAGS
    return {parameter.name: parameter.default for parameter in context.command.params if parameter.name in names}


def _strip_model_fragment(upstream: str) -> str:
    return upstream.partition("#")[0]
