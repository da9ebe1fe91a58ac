"""Resolves the template and tokenizer of an upstream's model, from MODEL or else from the upstream."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from tokenizers import Tokenizer

from tailrace.engines.upstream.adapters.base import PROBE_TEXT, UpstreamAdapter, UpstreamTemplate
from tailrace.engines.upstream.adapters.ollama import OllamaAdapter
from tailrace.engines.upstream.tokenizer import RemoteTokenizer
from tailrace.errors import SetupError
from tailrace.input_files import read_template
from tailrace.models.files import ModelFiles
from tailrace.models.resolvers.gguf import is_gguf_model
from tailrace.models.resolvers.huggingface import resolve_hf_files
from tailrace.models.resolvers.ollama import resolve_ollama_files
from tailrace.prompts.token_escape import EngineTokenizer
from tailrace.templates.template import ChatTemplate

_PASS_MODEL_HINT = "pass MODEL, the Hub name or directory of the model that it runs (no weights are read)"


def resolve_upstream_files(
    adapter: UpstreamAdapter, name: str | None, chat_template: Path | None
) -> ModelFiles[Tokenizer | EngineTokenizer]:
    """Load the files from `name`, else from the directory that the upstream reports, else from its API."""
    if name is not None:
        if is_gguf_model(name):
            raise SetupError(
                f"with --upstream, MODEL cannot be {name}: give the Hub name or directory of the original model, which "
                "has its tokenizer. To choose among the upstream's models, pass --upstream 'URL#NAME'"
            )
        return _resolve_from_model(adapter, name, chat_template)
    if isinstance(adapter, OllamaAdapter):
        try:
            return resolve_ollama_files(adapter, chat_template)
        except SetupError as error:
            raise SetupError(f"{error}: {_PASS_MODEL_HINT}") from error
    upstream_template = adapter.get_chat_template()
    problem = f"{adapter.kind} does not give its template and tokenizer"
    if (origin := adapter.get_tokenizer_source()) and not is_gguf_model(origin):
        try:
            files = _resolve_from_model(adapter, origin, chat_template)
        except SetupError as error:
            problem = f"the upstream's own files cannot be used here ({error})"
        else:
            if chat_template or not upstream_template:
                return files
            template = _build_template(upstream_template, None).with_response_template(files.template.response_template)
            return replace(files, template=template)
    if upstream_template and (added_tokens := adapter.get_added_tokens()):
        return _resolve_from_upstream(adapter, _build_template(upstream_template, chat_template), added_tokens)
    raise SetupError(f"{problem}: {_PASS_MODEL_HINT}")


def encode_text(tokenizer: Tokenizer | EngineTokenizer, text: str) -> list[int]:
    """Tokenize `text`, parsing control tokens and adding no special tokens."""
    if isinstance(tokenizer, EngineTokenizer):
        return tokenizer.encode_segments([text])
    ids: list[int] = tokenizer.encode(text, add_special_tokens=False).ids
    return ids


def _resolve_from_model(adapter: UpstreamAdapter, name: str, chat_template: Path | None) -> ModelFiles[Tokenizer]:
    files = resolve_hf_files(name, chat_template=chat_template)
    # The upstream would accept another model's ids and output garbage. Tokenizer ports may differ on a leading space.
    if (upstream_ids := adapter.tokenize(PROBE_TEXT)) and upstream_ids[-2:] != encode_text(files.tokenizer, PROBE_TEXT)[
        -2:
    ]:
        raise SetupError(f"the upstream's tokenizer is not that of {name}: {_PASS_MODEL_HINT}")
    return replace(files, adds_bos=files.tokenizer.encode("a").tokens[0] == files.template.bos_token)


def _resolve_from_upstream(
    adapter: UpstreamAdapter, template: ChatTemplate, added_tokens: Mapping[str, bool]
) -> ModelFiles[EngineTokenizer]:
    tokenizer = EngineTokenizer(added_tokens, RemoteTokenizer(adapter, added_tokens).encode_apart)
    return ModelFiles(
        template=template, tokenizer=tokenizer, added_tokens=added_tokens, eos_tokens=(template.eos_token,)
    )


def _build_template(upstream_template: UpstreamTemplate, override_path: Path | None) -> ChatTemplate:
    tokens = {"bos_token": upstream_template.bos_token or "", "eos_token": upstream_template.eos_token or ""}
    return (
        read_template(override_path, tokens)
        if override_path
        else ChatTemplate(upstream_template.chat_template, **tokens)
    )
