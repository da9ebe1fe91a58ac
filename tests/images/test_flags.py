"""The command-line and config settings for images."""

from pathlib import Path

import pytest

from tailrace.cli import main
from tailrace.models.images.loader import ImageLimits


def test_each_model_has_own_image_limits_and_mmproj(tmp_path, monkeypatch):
    launched = []
    monkeypatch.setattr(
        "tailrace.server.launch.launch_server", lambda settings, *_, **__: launched.extend(settings.sources)
    )
    (tmp_path / "eyes.gguf").touch()
    (config := tmp_path / "tailrace.toml").write_text(
        'image-host = ["example.com"]\nmax-image-mib = 1\n'
        '[[models]]\nmodel = "a.gguf"\nmmproj = "eyes.gguf"\nmax-images = 2\nmax-image-megapixels = 0.5\n'
        '[[models]]\nmodel = "b.gguf"\nimage-host = []\n'
    )
    assert main(["serve", "--config", str(config)]) == 0
    assert [(source.defaults.images, source.runtime.projector) for source in launched] == [
        (ImageLimits(2, 2**20, 500_000, ("example.com",)), Path(tmp_path, "eyes.gguf")),
        (ImageLimits(max_total_bytes=2**20), None),
    ]


@pytest.mark.parametrize("flags", [["--upstream", "http://127.0.0.1:1"], ["./folder", "--engine", "transformers"]])
def test_inapplicable_mmproj_flag_is_rejected(flags, capsys):
    assert main(["serve", *flags, "--port", "0", "--mmproj", __file__]) != 0
    assert "--mmproj" in capsys.readouterr().err
