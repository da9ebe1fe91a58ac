"""TensorFold."""

from collections.abc import Sequence
from dataclasses import replace

from tailrace.engines.protocol import Capabilities, Job
from tailrace.engines.upstream.adapters.base import COMPLETIONS_CAPABILITIES, JsonBody, UpstreamAdapter


class TensorFoldAdapter(UpstreamAdapter):
    kind = "tensorfold"
    # Only some of its engines apply the two OpenAI penalties, and its `priority` is a string.
    base_capabilities = replace(
        COMPLETIONS_CAPABILITIES,
        takes_schema=True,
        unsupported=frozenset(
            {"presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias", "priority", "cache_salt"}
        ),
    )

    def get_capabilities(self) -> Capabilities:
        """Enable grammars only if advertised: rejecting one must not fail a `strict` request, as a schema may."""
        advertised = self.model.capabilities
        supports_gbnf = isinstance(advertised, dict) and advertised.get("structures") is True
        return replace(super().get_capabilities(), notation="gbnf" if supports_gbnf else None)

    def build_constraint_fields(self, job: Job) -> JsonBody:
        if job.grammar:
            return {"guided_grammar": job.grammar}
        return {} if job.json_schema is None else {"guided_json": job.json_schema}

    def find_stripped_markers(self, markers: Sequence[str]) -> list[str]:
        """Return the channel markers. It splits output at them on every route, and this route returns only content."""
        return [marker for marker in markers if marker in ("<|channel|>", "<|channel>")]
