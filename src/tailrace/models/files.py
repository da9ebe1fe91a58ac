"""The model metadata that is available before the weights are loaded, from any source."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tailrace.errors import SetupError
from tailrace.prompts.token_escape import EngineTokenizer
from tailrace.templates.template import ChatTemplate

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_MAX_HUB_TIMEOUT_SECONDS = 86_400  # httpcore2 raises OverflowError for a timeout of over 2**31 milliseconds

# None for a GGUF file: only llama.cpp can tokenize for it, after it has started.


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelFiles[Tokenizer_co: "Tokenizer | EngineTokenizer | None"]:
    """Filled by each module in `resolvers/`. A field keeps its default if the source does not provide it."""

    template: ChatTemplate
    tokenizer: Tokenizer_co
    added_tokens: Mapping[str, bool]  # maps each token to whether it is a control token
    context_length: int | None = None  # the training context length
    generation_config: Mapping[str, Any] = field(default_factory=dict)  # as in `generation_config.json`

    # From a model directory or an upstream.
    eos_ids: frozenset[int] = frozenset()
    eos_tokens: tuple[str, ...] = ()  # the text of those that are added tokens
    adds_bos: bool = False  # whether the tokenizer prepends the BOS token

    # From a GGUF file.
    path: Path | None = None  # of the first shard, if there are several
    layer_count: int = 0
    vocabulary_size: int = 0
    unused_control_tokens: Mapping[str, int] = field(
        default_factory=dict
    )  # ids of control tokens with no assigned role


@contextmanager
def translate_hub_errors(model: str) -> Iterator[None]:
    """Translate Hugging Face Hub exceptions into `SetupError`."""
    from huggingface_hub import constants, errors

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_HUB_TIMEOUT_SECONDS)
    try:
        yield
    except errors.GatedRepoError as error:
        raise SetupError(f"{model} is gated: accept its terms on the Hugging Face Hub, and set HF_TOKEN") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise SetupError(f"{model} is neither a directory nor an accessible model on the Hugging Face Hub") from error
    except Exception as error:  # the Hub client propagates its HTTP library's errors
        advice = "check its spelling, your connection and HF_TOKEN"
        cause = type(error.__cause__ or error).__name__
        raise SetupError(
            f"{model} is not a directory, and cannot be downloaded from the Hugging Face Hub ({cause}): {advice}"
        ) from error
