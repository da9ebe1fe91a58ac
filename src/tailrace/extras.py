"""Checks that an optional part of the package is installed, without importing it."""

from importlib.util import find_spec

from tailrace.errors import SetupError

_SERVER_MODULES = (
    "aiohttp",
    "alembic",
    "cachetools",
    "httptools",
    "huggingface_hub",
    "llguidance",
    "msgspec",
    "PIL",
    "prometheus_client",
    "rich",
    "sqlalchemy",
    "starlette",
    "tokenizers",
    "typer",
    "uvicorn",
    "websockets",
)
_MODULES_BY_EXTRA = {
    "renderer": ("cachetools", "huggingface_hub", "msgspec", "tokenizers"),
    "server": _SERVER_MODULES,
    "transformers": (*_SERVER_MODULES, "torch", "transformers", "accelerate"),
    "store": ("alembic", "sqlalchemy"),
    "tracing": ("opentelemetry.sdk", "opentelemetry.exporter.otlp.proto.http"),
    "postgresql": ("psycopg",),
    "converters": ("mistral_common", "transformers"),
    "gguf": (*_SERVER_MODULES, "xllamacpp"),
    "mlx": (*_SERVER_MODULES, "mlx", "mlx_lm"),
    "mlx-vision": (*_SERVER_MODULES, "mlx", "mlx_lm", "mlx_vlm"),
}


def has_extra(extra: str) -> bool:
    try:
        return all(find_spec(module) for module in _MODULES_BY_EXTRA[extra])
    except ModuleNotFoundError:  # the parent package of a dotted name
        return False


def require_extra(extra: str, *, needed_by: str) -> None:
    if not has_extra(extra):
        raise SetupError(f"{needed_by} needs the '{extra}' extra: in a clone, pip install '.[{extra}]'")
