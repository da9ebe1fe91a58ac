"""Runs a GGUF file in this process, with llama.cpp through xllamacpp.

Its capabilities are declared here, so that flags can be validated before the library is imported.
"""

from tailrace.engines.protocol import Capabilities
from tailrace.engines.sampling_extensions import LLAMACPP_EXTENSIONS

CAPABILITIES = Capabilities(
    name="the gguf engine",
    unsupported=frozenset({"cache_salt"}),
    sampling_extensions=LLAMACPP_EXTENSIONS,
    reasons={"cache_salt": "llama.cpp has one prompt cache for every client"},
    gives_token_ids=True,
    gives_logprobs=True,
    limits_context=True,
)
