import json

import pytest
from tokenizers import Tokenizer, models

from tailrace.errors import SetupError
from tailrace.models.resolvers.huggingface import load_template, resolve_hf_files

HELLO = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def model_directory(tmp_path):
    tokenizer = Tokenizer(models.BPE({"a": 0, "b": 1}, []))
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.enable_truncation(1)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return tmp_path


def write_and_resolve(model_directory, files, **options):
    for name, value in files.items():
        (model_directory / name).parent.mkdir(exist_ok=True)
        (model_directory / name).write_text(value if isinstance(value, str) else json.dumps(value))
    return resolve_hf_files(str(model_directory), **options)


def test_model_directory_is_resolved(model_directory):
    settings = {
        "chat_template": "{{ eos_token }}{{ pad_token }}",
        "eos_token": {"content": "</s>"},
        "pad_token": "<pad>",
        "added_tokens_decoder": {"2": {"content": "</s>"}, "3": {"content": "<new>", "special": True}},
    }
    files = write_and_resolve(
        model_directory,
        {
            "tokenizer_config.json": settings,
            "config.json": {"eos_token_id": None, "text_config": {"max_position_embeddings": 64, "eos_token_id": 7}},
            "generation_config.json": {"eos_token_id": [8, 9], "top_k": 5},
        },
    )
    assert files.template.render(HELLO) == "</s><pad>"
    assert (files.context_length, files.eos_ids, files.generation_config["top_k"]) == (64, {2, 7, 8, 9}, 5)
    assert files.tokenizer.encode("ab<new>").ids == [0, 1, 3]


def test_unlimited_model_max_length_is_ignored(model_directory):
    settings = {"chat_template": "x", "model_max_length": 10**30}
    assert write_and_resolve(model_directory, {"tokenizer_config.json": settings}).context_length is None


def test_template_files_override_tokenizer_config(model_directory):
    files = {
        "tokenizer_config.json": {"chat_template": "old"},
        "chat_template.jinja": "plain\n",
        "additional_chat_templates/tool_use.jinja": "with tools",
    }
    template = write_and_resolve(model_directory, files).template
    assert (template.render(HELLO), template.render(HELLO, [{}])) == ("plain", "with tools")


def test_explicit_template_receives_model_tokens(model_directory):
    files = {"special_tokens_map.json": {"eos_token": "</s>"}, "mine.jinja": "mine{{ eos_token }}"}
    assert (
        write_and_resolve(model_directory, files, chat_template=model_directory / "mine.jinja").template.render(HELLO)
        == "mine</s>"
    )


@pytest.mark.parametrize(
    ("architecture", "expected_suffix"),
    [("deepseek_v32", "</think>"), ("deepseek_v4", "<think>"), ("deepseek_v41", "<think>")],
)
def test_deepseek_architecture_selects_bundled_template(model_directory, architecture, expected_suffix):
    template = write_and_resolve(model_directory, {"config.json": {"model_type": architecture}}).template
    assert template.render(HELLO).endswith(f"<｜User｜>Hi<｜Assistant｜>{expected_suffix}")


@pytest.mark.parametrize(
    ("files", "expected_message"),
    [
        ({"config.json": {"model_type": "gpt2"}}, "has no chat template: give one with --chat-template"),
        ({"config.json": "{"}, "config.json is not JSON"),
        ({"config.json": []}, "must hold a JSON object"),
        ({"tokenizer.json": {}}, "is not a tokenizer"),
        ({"tokenizer_config.json": {"added_tokens_decoder": {"x": 1}}}, "malformed added_tokens_decoder"),
    ],
)
def test_invalid_directory_raises_descriptive_error(model_directory, files, expected_message):
    with pytest.raises(SetupError, match=expected_message):
        write_and_resolve(model_directory, files)


@pytest.mark.parametrize(
    ("name", "expected_message"),
    [("{}", "has no tokenizer.json"), ("{}/absent", "no directory"), (__file__, "is a file"), ("a b", "neither")],
)
def test_invalid_model_name_raises_descriptive_error(tmp_path, name, expected_message):
    with pytest.raises(SetupError, match=expected_message):
        resolve_hf_files(name.format(tmp_path))


def test_load_template_needs_no_tokenizer(tmp_path):
    (tmp_path / "chat_template.jinja").write_text("x")
    assert load_template(str(tmp_path)).source == load_template(str(tmp_path / "chat_template.jinja")).source == "x"
