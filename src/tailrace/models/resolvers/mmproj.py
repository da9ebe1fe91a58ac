"""Finds a GGUF model's multimodal projector: the separate `mmproj` file with its vision encoder."""

import logging
import re
from collections.abc import Iterable
from pathlib import Path

from tailrace.errors import SetupError
from tailrace.models.resolvers.gguf import download_repository_file, is_repository, list_repository_files
from tailrace.models.resolvers.gguf_header import read_header

logger = logging.getLogger(__name__)

_GENERIC_WORDS = re.compile(r"mmproj|model|\b(b?fp?\d+|i?q\d\w*)\b")  # words that do not identify a model
_PRECISIONS = ("f16", "bf16", "q8_0")  # in order of preference


def find_projector(model: str, path: Path, requested: Path | None) -> Path | None:
    """Return the projector for the model file `path`, or None. `requested` is the value of `--mmproj`.

    A directory may hold many models, so a projector in it must match by name and embedding size.
    """
    if requested:
        if reason := _get_mismatch_reason(requested, path):
            raise SetupError(f"--mmproj {requested} {reason}")
        return requested
    if is_repository(model):
        repository = model.partition(":")[0]
        candidates: Iterable[Path] = (
            download_repository_file(repository, name) for name in _rank_projectors(list_repository_files(repository))
        )
    else:
        names = _rank_projectors(candidate.name for candidate in path.parent.iterdir())
        candidates = (path.parent / name for name in names if _split_name_words(name) <= _split_name_words(path.name))
    if projector := next((candidate for candidate in candidates if not _get_mismatch_reason(candidate, path)), None):
        logger.info("Using the multimodal projector %s", projector.name)
    return projector


def _rank_projectors(names: Iterable[str]) -> list[str]:
    """Return the projector files in `names`, most specific model name first, then by precision."""

    def get_sort_key(name: str) -> tuple[int, int, str]:
        precision = re.split(r"[-.]", name.lower())[-2]
        return -len(_split_name_words(name)), (*_PRECISIONS, precision).index(precision), name

    return sorted((name for name in names if re.search(r"mmproj.*\.gguf$", name, re.IGNORECASE)), key=get_sort_key)


def _split_name_words(name: str) -> set[str]:
    spaced = re.sub(r"_(?=b?f\d|i?q\d)", "-", name.lower().removesuffix(".gguf"))
    return set(re.findall(r"[a-z\d]+", _GENERIC_WORDS.sub(" ", spaced)))


def _get_mismatch_reason(projector: Path, model: Path) -> str:
    """Return why `projector` is incompatible with `model`, or an empty string if it may be compatible."""
    try:
        projector_header, model_header = read_header(projector), read_header(model)
    except SetupError as error:
        return f"cannot be read: {error}"
    if not projector_header.get("clip.has_vision_encoder"):
        return "is not a projector for images"
    embedding_size = model_header.get(f"{model_header.get('general.architecture')}.embedding_length")
    return (
        ""
        if projector_header.get("clip.vision.projection_dim", embedding_size) == embedding_size
        else "was made for a model of another size"
    )
