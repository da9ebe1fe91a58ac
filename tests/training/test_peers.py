"""Runs `peers.py` where `renderers` and TRL's templates are installed. That venv has no torch and no server."""

import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.heavy
def test_ids_and_masks_agree_with_the_peers():
    python = subprocess.run(
        [ROOT / "scripts/trainers.sh"], stdout=subprocess.PIPE, text=True, check=True
    ).stdout.strip()
    variables = os.environ | {"PYTHONPATH": str(ROOT / "src"), "HF_HUB_OFFLINE": "1"}
    command = [python, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "tests/training/peers.py"]
    finished = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
