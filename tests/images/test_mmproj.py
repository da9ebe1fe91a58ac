"""Selection of a GGUF model's mmproj file."""

import huggingface_hub
import pytest
from gguf import GGUFWriter

from tailrace.errors import SetupError
from tailrace.models.resolvers.mmproj import find_projector


def write_gguf(path, embedding_size=32):
    writer = GGUFWriter(path, "clip" if "mmproj" in path.name else "llama")
    writer.add_embedding_length(embedding_size)
    if "mmproj" in path.name:
        writer.add_clip_has_vision_encoder(True)
        writer.add_vision_projection_dim(embedding_size)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


@pytest.mark.parametrize(
    ("sibling_names", "expected"),
    [
        (["mmproj-F32.gguf", "mmproj-F16.gguf", "mmproj-BF16.gguf"], "mmproj-F16.gguf"),
        (["mmproj-model-f16.gguf", "mmproj-Tide-4B-Q8_0.gguf"], "mmproj-Tide-4B-Q8_0.gguf"),
        (["tide-4b.mmproj_f16.gguf", "mmproj-Tide-9B-f16.gguf"], "tide-4b.mmproj_f16.gguf"),
        (["ebb-mmproj.gguf", "mmproj-Tide-9B-f16.gguf"], None),
    ],
)
def test_sibling_mmproj_must_not_name_another_model(tmp_path, sibling_names, expected):
    model, *_ = (write_gguf(tmp_path / name) for name in ["Tide-4B-UD-Q4_K_XL.gguf", *sibling_names])
    assert find_projector(str(model), model, None) == (expected and tmp_path / expected)


def test_mismatched_mmproj_is_skipped_or_rejected_if_explicit(tmp_path):
    model, other = write_gguf(tmp_path / "tide.gguf"), write_gguf(tmp_path / "mmproj.gguf", embedding_size=64)
    assert find_projector(str(model), model, None) is None
    for requested, reason in (
        (other, "another size"),
        (model, "not a projector"),
        (tmp_path / "none", "cannot be read"),
    ):
        with pytest.raises(SetupError, match=f"--mmproj .*{reason}"):
            find_projector(str(model), model, requested)


def test_only_one_mmproj_is_downloaded(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda _: ["mmproj-F32.gguf", "mmproj-F16.gguf", "t.gguf"])
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, name: write_gguf(tmp_path / name))
    assert (
        find_projector("makers/tide-GGUF:Q4_0", write_gguf(tmp_path / "t.gguf"), None) == tmp_path / "mmproj-F16.gguf"
    )
    assert not (tmp_path / "mmproj-F32.gguf").exists()
