"""Starts tailrace and forge in front of one running llama-server."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from harness.processes import find_free_port, start_peer, start_tailrace

from recovery_gain.caching_proxy import TIMEOUT_SECONDS, CachingProxy, start_caching_proxy

TOOLS_DIRECTORY = Path(__file__).parents[2] / ".tools"
FORGE_PYTHON = TOOLS_DIRECTORY / "forge" / "bin" / "python"
NO_RECOVERY = "tailrace-no-retries"
# Explicit, because the servers' defaults differ. These values sample from the model's whole distribution.
SAMPLING = {"top_k": 0, "top_p": 1, "min_p": 0}


@dataclass(frozen=True)
class Target:
    base_url: str
    headers: dict[str, str] = field(default_factory=dict)


@contextmanager
def start_targets(upstream_url: str, output_directory: Path) -> Iterator[tuple[dict[str, Target], CachingProxy]]:
    """Yield the servers to compare by name, each with its default settings, and the proxy that they share."""
    with start_caching_proxy(upstream_url, output_directory / "cache") as proxy:
        forge_command = [str(FORGE_PYTHON), "-m", "forge.proxy", "--backend-url", proxy.url]
        forge_command += ["--backend-timeout", str(TIMEOUT_SECONDS)]
        with start_tailrace(proxy) as tailrace, start_peer(find_free_port(), *forge_command) as forge:
            yield (
                {
                    NO_RECOVERY: Target(tailrace.url, {"Tailrace-Max-Retries": "0"}),
                    "tailrace": Target(tailrace.url),
                    "llama-server": Target(f"{proxy.url}/v1"),
                    "forge": Target(f"{forge.url}/v1"),
                },
                proxy,
            )
