"""`tailrace serve` on MLX, which on a Linux CPU reads and writes two tokens a second."""

import pytest

from tests.contract.suite import EngineContract

pytestmark = [pytest.mark.model, pytest.mark.heavy]


class TestMlx(EngineContract):
    flags = ("--engine", "mlx")
    truncation_stride = 6
    supports_concurrency = True
