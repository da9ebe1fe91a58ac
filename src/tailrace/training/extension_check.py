"""Checks whether a template supports `Renderer.extend`. The check runs when a `Renderer` is constructed."""

from dataclasses import replace

from tailrace.errors import TemplateError
from tailrace.prompts.conversation import Conversation
from tailrace.prompts.probe_conversations import PROBE_ASSISTANT_MESSAGE, PROBE_USER_MESSAGE, build_probe_step
from tailrace.prompts.turn_bridge import TurnBridge
from tailrace.templates.probes import PROBE_TOOLS
from tailrace.training.last_turn import TurnFinder
from tailrace.training.sample_builder import SampleBuilder


def find_unsupported_reason(
    bridge: TurnBridge, finder: TurnFinder, sample_builder: SampleBuilder, *, with_tools: bool
) -> str:
    """Return why prompts cannot be extended, or "".

    `TurnBridge` checks itself against the template. This also checks that token ids alone reproduce the bridge.
    """
    if unsupported_reason := bridge.get_unsupported_reason(with_tools=with_tools):
        return unsupported_reason
    steps = [build_probe_step(0), build_probe_step(1)] if with_tools else []
    steps.append([PROBE_ASSISTANT_MESSAGE, PROBE_USER_MESSAGE])
    messages = (PROBE_USER_MESSAGE, *(message for step in steps for message in step), PROBE_ASSISTANT_MESSAGE)
    conversation = Conversation(messages, tuple(PROBE_TOOLS) if with_tools else ())
    try:
        sample = sample_builder.build_sample(conversation)
        for (_, *new_messages), turn, following in zip(steps, sample.spans, sample.spans[1:], strict=False):
            continuation = replace(conversation, messages=tuple(new_messages))
            bridge_prompt = bridge.render_bridge(
                finder.parse_last_turn(sample.token_ids[: turn.stop], continuation), continuation
            )
            if bridge_prompt.token_ids != sample.token_ids[turn.stop : following.start]:
                return f"a turn did not round-trip through its token ids: the next bridge was {bridge_prompt.text!r}"
    except TemplateError as error:
        return str(error)
    return ""
