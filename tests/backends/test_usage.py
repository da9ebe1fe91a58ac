from tailrace.backends.usage import Usage
from tailrace.engines.protocol import Step
from tailrace.parsing.events import CallArguments, Reasoning, Text


def test_buffered_tokens_count_with_following_text():
    usage = Usage(prompt_tokens=9)
    for events in ([], [], [Reasoning("Moon")], [], [Text("Ebb")]):
        usage.add_step(Step(tokens=1), events)
    assert (usage.completion_tokens, usage.reasoning_tokens) == (5, 3)


def test_mixed_step_is_split_by_text_length():
    usage = Usage(prompt_tokens=9)
    usage.add_step(Step(tokens=8, cached_tokens=4), [Reasoning("ab"), Text("cd"), CallArguments(0, "efgh")])
    assert (usage.completion_tokens, usage.reasoning_tokens, usage.cached_tokens) == (8, 2, 4)
