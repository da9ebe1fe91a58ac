"""Runs a model in this process, with Hugging Face transformers.

Its capabilities are declared here, so that flags can be validated before the library is imported.
"""

from tailrace.engines.protocol import Capabilities, Sampling

CAPABILITIES = Capabilities(
    name="the transformers engine",
    takes_end_ids=True,
    gives_token_ids=True,
    takes_any_device=True,
    takes_dtype=True,
    default_sampling=Sampling(temperature=0),
)
