import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.model, pytest.mark.heavy]


def test_mlx_loop_example_streams_call():
    example = Path(__file__).parents[1] / "examples" / "mlx_loop.py"
    *events, call = subprocess.check_output([sys.executable, example], text=True).splitlines()
    assert call == 'complete tide_table {"port": "Oban"}'
    assert sum(event.startswith("CallArguments") for event in events) > 1
