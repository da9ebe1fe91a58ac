"""Real models as GGUF files, fetched on first use."""

import subprocess
from pathlib import Path

_SCRIPT = Path(__file__).parents[1] / "scripts" / "engines" / "get-gguf.sh"


def fetch_gguf_model(name="granite"):
    return Path(subprocess.run([_SCRIPT, name], stdout=subprocess.PIPE, text=True, check=True).stdout.strip())
