"""The fast path for streaming consecutive deltas of the same type.

Such events differ only in their text. The encoder therefore serializes one event with a placeholder for the text, and
each later token is substituted into that template:

    data: {"id":"chatcmpl-1","choices":[{"index":0,"delta":{"content":"hole9f3c"},"finish_reason":null}]}
    ------------------------------------------------------------------          -------------------------

The bytes are identical to those of the encoder's general path.
"""

import secrets
from collections.abc import Callable
from dataclasses import replace

from tailrace.apis.protocol import DeltaEncoder, DeltaEvent, ResponseEncoder
from tailrace.apis.serialization import encode_json
from tailrace.backends.generation_state import GenerationState
from tailrace.backends.protocol import DELTA_TYPES
from tailrace.parsing.events import Event

PLACEHOLDER = f"hole{secrets.token_hex(16)}"


def split_at_placeholders(event: bytes) -> list[bytes]:
    return event.split(encode_json(PLACEHOLDER))


def build_delta_template(encoder: ResponseEncoder, sample_delta: DeltaEvent, state: GenerationState) -> DeltaEncoder:
    """Return a template-based delta encoder. `encoder` must keep no state for deltas of this type."""
    parts = split_at_placeholders(encoder.encode_events([replace(sample_delta, text=PLACEHOLDER)], state))
    return lambda text: encode_json(text).join(parts)


def create_stream_encoder(encoder: ResponseEncoder, state: GenerationState) -> Callable[[list[Event]], bytes]:
    """Wrap `encoder.encode_events` for one response, using the encoder's delta fast path where it has one."""
    last_delta_type: type | None = None  # the type of the latest event, if it was a delta
    delta_encoder: DeltaEncoder | None = None

    def encode_events(events: list[Event]) -> bytes:
        nonlocal last_delta_type, delta_encoder
        if len(events) == 1 and type(delta := events[0]) is last_delta_type:
            assert isinstance(delta, DELTA_TYPES)
            if delta_encoder := delta_encoder or encoder.create_delta_encoder(delta, state):
                return delta_encoder(delta.text)
        last_delta_type, delta_encoder = (
            type(events[-1]) if events and isinstance(events[-1], DeltaEvent) else None,
            None,
        )
        return encoder.encode_events(events, state)

    return encode_events
