"""Verifies each cell of the support matrix in tests/models/families.md."""

import pytest

from tailrace.models.config import ModelSource, UpstreamRuntime
from tests.corpus import needs_corpus
from tests.models import support_matrix
from tests.models.families import FAMILIES, write_files, write_model
from tests.models.support_matrix import ENGINES, FORCED_CALL_COLUMN, PREFIX_REUSE_COLUMN, SCHEMA_COLUMN, STARTS_COLUMN
from tests.tiny_tokenizers import write_huggingface_tokenizer
from tests.upstream.mocks import VllmMlx

CI_CASES = [("Devstral", "MLX"), ("Gemma 4", "transformers"), ("Kimi K2.5", "transformers")]


def make_param(family, engine=None):
    marks = [needs_corpus] if family.template else []
    if engine is None:
        return pytest.param(family, id=str(family), marks=marks)
    marks.append(pytest.mark.sweep if (family.name, engine) in CI_CASES else pytest.mark.heavy)
    return pytest.param(family, engine, id=f"{family}-{engine}", marks=marks)


@pytest.mark.parametrize(
    ("family", "engine"), [make_param(family, engine) for family in FAMILIES for engine in ENGINES]
)
def test_engine_support_matches_matrix(family, engine, tmp_path):
    write_model(family, tmp_path)
    if engine in support_matrix.GGUF_ENGINES:
        support_matrix.convert_to_gguf(tmp_path)
    failed, row = support_matrix.collect_failures(family, tmp_path, engine), support_matrix.read_matrix_row(family)
    unlisted = {
        column
        for column in (STARTS_COLUMN, FORCED_CALL_COLUMN, PREFIX_REUSE_COLUMN)
        if engine not in row[column].split(", ")
    }
    assert set(failed) == unlisted, failed


@pytest.mark.parametrize("family", [make_param(family) for family in FAMILIES])
def test_tool_schema_rendering_matches_matrix(family, tmp_path):
    missing_words = support_matrix.find_missing_words(write_files(family, tmp_path))
    assert support_matrix.read_matrix_row(family)[SCHEMA_COLUMN] == ("No" if missing_words else "Yes"), missing_words


@pytest.mark.parametrize(
    "family", [make_param(family) for family in FAMILIES if family.write_tokenizer is not write_huggingface_tokenizer]
)
def test_model_without_tokenizer_json_loads_with_upstream(family, tmp_path):
    write_files(family, tmp_path)
    with VllmMlx() as mock:
        model = ModelSource(str(tmp_path), UpstreamRuntime(mock.url), context_length=1000).load()
    assert model.dialect.name == {"Devstral": "mistral", "Kimi K2.5": "kimi-k2"}[family.name]
