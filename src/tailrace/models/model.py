"""A loaded model and its default settings."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tailrace.engines.protocol import Capabilities, Engine, Sampling
from tailrace.models.images.loader import ImageLimits, ImageLoader
from tailrace.parsing.dialect import Dialect
from tailrace.parsing.parser import CallMode, UnknownTools
from tailrace.prompts.exact_history import ExactHistory
from tailrace.prompts.renderer import PromptRenderer


@dataclass(frozen=True, slots=True)
class Defaults:
    """The operator's settings. A request overrides the first three and the last two, and may lower `max_retries`."""

    sampling: Mapping[str, Any] = field(default_factory=dict)
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    calls: CallMode = "whole"
    unknown_tools: UnknownTools = "content"
    strict_tools: bool = False
    images: ImageLimits = field(default_factory=ImageLimits)
    history_bytes: int = 0  # the cache size for `--exact-history`; 0 disables it
    max_retries: int = 2  # per turn; 0 disables recovery
    max_tokens: int | None = None  # None leaves the limit to the engine
    thinking_budget: int | None = None


@dataclass(frozen=True, slots=True)
class Model:
    name: str
    engine: Engine
    renderer: PromptRenderer
    dialect: Dialect
    context_length: int
    sampling: Sampling = field(default_factory=Sampling)  # the vendor's recommended values
    defaults: Defaults = field(default_factory=Defaults)
    stall_seconds: float = 300.0  # the timeout between two engine steps
    capabilities: Capabilities = field(default_factory=Capabilities)  # as reported by the engine
    checks_replies: bool = True  # validate output against the request's constraints
    images: ImageLoader | None = None  # None if it has no vision
    history: ExactHistory | None = None


def get_recommended_sampling(generation_config: Mapping[str, Any]) -> Sampling:
    """Return the sampling values in a `generation_config.json`. Missing values use the engine's defaults."""
    names = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
    values = {name: generation_config[name] for name in names if generation_config.get(name) is not None}
    if generation_config.get("do_sample") is False:
        values["temperature"] = 0.0
    elif generation_config.get("do_sample"):
        values.setdefault("temperature", 1.0)
    return Sampling(**values)
