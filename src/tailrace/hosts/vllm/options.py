"""The plugin's settings, passed as `--additional-config '{"tailrace": {"dialect": "qwen3"}}'`."""

import logging
import os
from argparse import Namespace
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from tailrace.apis.chat.writer import ReasoningField
from tailrace.errors import SetupError
from tailrace.models.images.loader import ImageLimits
from tailrace.models.model import Defaults
from tailrace.parsing.parser import CallMode, UnknownTools
from tailrace.server.limits import ServerLimits
from tailrace.server.recorder import RecordSettings
from tailrace.store.settings import StoreSettings

logger = logging.getLogger(__name__)

_DEFAULT_LIMITS, _DEFAULT_IMAGE_LIMITS = ServerLimits(), ImageLimits()
# vLLM flags that affect only vLLM's chat handlers, which the plugin replaces.
_IGNORED_FLAGS = (
    "enable_log_outputs",
    "exclude_tools_when_tool_choice_none",
    "reasoning_effort_map",
    "reasoning_parser",
    "tool_call_parser",
    "tool_server",
    "trust_request_chat_template",
)


class PluginOptions(Struct, frozen=True, forbid_unknown_fields=True):
    """Each field has the meaning of the `tailrace serve` flag with the same name."""

    dialect: str | None = None
    calls: CallMode = "whole"
    max_retries: Annotated[int, Meta(ge=0)] = 2
    unknown_tools: UnknownTools = "content"
    strict_tools: bool = False
    exact_history: bool = False
    exact_history_mib: Annotated[int, Meta(gt=0)] = 256
    reasoning_field: ReasoningField = "reasoning_content"
    max_body_mib: Annotated[float, Meta(gt=0)] = _DEFAULT_LIMITS.max_body_mib
    max_tools: Annotated[int, Meta(gt=0)] = _DEFAULT_LIMITS.max_tools
    max_images: Annotated[int, Meta(ge=0)] = _DEFAULT_IMAGE_LIMITS.max_count
    max_image_mib: Annotated[float, Meta(ge=0, le=2**20)] = _DEFAULT_IMAGE_LIMITS.max_total_bytes / 2**20
    max_image_megapixels: Annotated[float, Meta(ge=0, le=175)] = _DEFAULT_IMAGE_LIMITS.max_pixels / 10**6
    max_requests: Annotated[int, Meta(gt=0)] = 8192  # exceeds any batch size: vLLM has its own queue and limits
    record: Annotated[str, Meta(min_length=1)] | None = None
    record_max_mib: Annotated[int, Meta(gt=0)] = 512
    store: str | None = None
    store_max_mib: float | None = None
    store_max_days: float = 30

    @property
    def store_settings(self) -> StoreSettings:
        """vLLM logs its arguments, so a URL with a password belongs in `TAILRACE_STORE`."""
        location = self.store or os.environ.get("TAILRACE_STORE") or None
        return StoreSettings(location, self.store_max_mib, self.store_max_days)

    @property
    def limits(self) -> ServerLimits:
        return ServerLimits(self.max_body_mib, self.max_tools, self.max_requests)

    @property
    def defaults(self) -> Defaults:
        """The request defaults, before vLLM's flags are applied."""
        image_bytes, pixels = int(self.max_image_mib * 2**20), int(self.max_image_megapixels * 10**6)
        return Defaults(
            calls=self.calls,
            max_retries=self.max_retries,
            unknown_tools=self.unknown_tools,
            strict_tools=self.strict_tools,
            images=ImageLimits(self.max_images, image_bytes, pixels),
            history_bytes=self.exact_history_mib * 2**20 if self.exact_history else 0,
        )

    def build_record_settings(self, keys: tuple[str, ...]) -> RecordSettings | None:
        """Return the recorder's settings, or None if recording is off. `keys` are redacted from the records."""
        return RecordSettings(Path(self.record).expanduser(), self.record_max_mib, keys) if self.record else None


def warn_about_ignored_flags(args: Namespace) -> None:
    if ignored_flags := [f"--{name.replace('_', '-')}" for name in _IGNORED_FLAGS if getattr(args, name, None)]:
        logger.warning("tailrace's routes ignore %s", ", ".join(ignored_flags))
    if getattr(args, "kv_transfer_config", None):
        logger.warning("tailrace's routes do not forward kv_transfer_params, so disaggregated prefill is not used")


def parse_options(args: Namespace) -> PluginOptions:
    """Parse the `tailrace` key of --additional-config. Raises `SetupError` for an unknown or invalid option."""
    raw_options = (args.additional_config or {}).get("tailrace", {})
    if isinstance(raw_options, dict):
        raw_options = {key.replace("-", "_"): value for key, value in raw_options.items()}
    try:
        return msgspec.convert(
            raw_options, PluginOptions, strict=False
        )  # vLLM's dotted flags may pass a number as a string
    except msgspec.ValidationError as error:
        option_names = ", ".join(PluginOptions.__struct_fields__)
        raise SetupError(f'--additional-config, under "tailrace": {error}. The options are {option_names}') from None
