"""The configuration of a served model. It is plain data, so that each worker process can load its own copy."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from tailrace.errors import SetupError
from tailrace.input_files import decode_os_string
from tailrace.models.in_process import DecodeLoopLoader, EngineName, GgufLoader, select_engine
from tailrace.models.loader import ModelLoader, load_model, validate_dialect
from tailrace.models.model import Defaults, Model

DEMO_MODEL = "ibm-granite/granite-4.0-350m"


@dataclass(frozen=True, slots=True)
class InProcessRuntime:
    engine: EngineName | Literal["auto"] = "auto"
    device: str = "auto"
    dtype: str = "auto"
    cache_bytes: int = 4 * 2**30
    parallel: int | None = None  # with None, several requests share one context
    projector: Path | None = None


@dataclass(frozen=True, slots=True)
class UpstreamRuntime:
    url: str
    kind: str | None = None
    key: str | None = field(default=None, repr=False)
    wait_seconds: float = 0  # the startup timeout
    proxy: str | None = field(default=None, repr=False)  # this and `in_reasoning` need a chat upstream
    in_reasoning: bool = False


Runtime = InProcessRuntime | UpstreamRuntime


def select_runtime(
    in_process: InProcessRuntime,
    url: str | None,
    kind: str | None,
    key: str | None,
    wait_seconds: float = 0,
    *,
    proxy: str | None = None,
    in_reasoning: bool = False,
) -> Runtime:
    """Select the runtime, and reject flags that it would ignore. `key` is exempt: it may come from the environment."""
    if kind != "chat" and (proxy is not None or in_reasoning):
        raise SetupError("--upstream-proxy and --in-reasoning need --upstream-kind chat")
    if url is None:
        if kind is not None:
            raise SetupError("--upstream-kind needs --upstream")
        return in_process
    if in_process.projector:
        raise SetupError("--mmproj does not apply to an --upstream: give the projector to that server")
    if in_process != InProcessRuntime():
        raise SetupError("--engine, --device, --dtype, --prefix-cache-gib and --parallel do not apply to an --upstream")
    return UpstreamRuntime(url, kind, key, wait_seconds, proxy, in_reasoning)


@dataclass(frozen=True, slots=True)
class ModelSource:
    name: str | None
    runtime: Runtime
    defaults: Defaults = field(default_factory=Defaults)
    dialect: str | None = None
    chat_template: Path | None = None
    context_length: int | None = None
    served_name: str | None = field(default=None, kw_only=True)  # overrides the name that clients see
    aliases: tuple[str, ...] = field(default=(), kw_only=True, compare=False)  # `*` in one matches any text
    origin: str = field(
        default="", kw_only=True, compare=False
    )  # the config file and line, if there are several models

    @property
    def serves_all_models(self) -> bool:
        """Whether this is an upstream with no model specified, so that all its models are served."""
        if not isinstance(self.runtime, UpstreamRuntime) or self.runtime.kind == "chat":
            return False
        return self.name is None and self.served_name is None and not self.runtime.url.partition("#")[2]

    def validate(self) -> None:
        """Raise `SetupError` for the configuration errors that are detectable before any download."""
        if self.served_name is not None and not (self.served_name.strip() and self.served_name.isprintable()):
            raise SetupError("--served-model-name must be printable text, and not empty")
        for alias in self.aliases:
            if not alias or alias != alias.strip() or not alias.isprintable() or "," in alias:
                raise SetupError(
                    f"--alias {alias!r} must be one printable name or pattern, with no comma or surrounding space"
                )
        if self.dialect is not None:
            validate_dialect(self.dialect)

    def load(self) -> Model:
        """Load and return the model. Raises `SetupError`, whose message says what to change."""
        self.validate()
        loader = (
            self._create_upstream_loader(self.runtime)
            if isinstance(self.runtime, UpstreamRuntime)
            else self._create_in_process_loader(self.runtime)
        )
        model = load_model(
            loader,
            self.defaults,
            dialect=self.dialect,
            chat_template=self.chat_template,
            context_length=self.context_length,
        )
        return replace(model, name=self.served_name or decode_os_string(model.name))

    def _create_upstream_loader(self, upstream: UpstreamRuntime) -> ModelLoader[Any]:
        # Imported lazily, since an in-process engine needs no HTTP client.
        from tailrace.engines.upstream.sync_client import UpstreamAddress
        from tailrace.models.upstream import UpstreamLoader

        address = UpstreamAddress.parse(upstream.url, upstream.key)
        return UpstreamLoader(address, upstream.kind, self.name, self.defaults, upstream.wait_seconds)

    def _create_in_process_loader(self, flags: InProcessRuntime) -> ModelLoader[Any]:
        name = self.name or DEMO_MODEL
        engine = select_engine(name, flags.engine, device=flags.device, dtype=flags.dtype)
        enable_vision = self.defaults.images.max_count > 0
        if flags.projector and not (engine == "gguf" and enable_vision):
            raise SetupError("--mmproj needs a GGUF model, and --max-images above 0")
        if engine == "gguf":
            return GgufLoader(name, flags.device, flags.parallel, flags.cache_bytes, enable_vision, flags.projector)
        return DecodeLoopLoader(
            name, engine, flags.device, flags.dtype, flags.parallel, flags.cache_bytes, enable_vision
        )
