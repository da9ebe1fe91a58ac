"""Every fault that the check can report, and the clients that each wire fault was observed to break."""

from enum import Enum, auto


class FaultBasis(Enum):
    SINGLE_REPLY = auto()  # a fault regardless of the model's output
    COMPARISON = auto()  # compares several replies, so it counts only if the server is deterministic
    POLICY = auto()  # behaviour on which correct servers differ; it never fails a probe


class Fault(Enum):
    def __init__(self, title: str, affected_clients: str = "", basis: FaultBasis = FaultBasis.SINGLE_REPLY) -> None:
        self.title, self.affected_clients, self.basis = title, affected_clients, basis

    MODES_DIFFER = "the streaming and non-streaming responses differ", "", FaultBasis.COMPARISON
    WHITESPACE_DIFFERS = "the streaming and non-streaming responses differ in whitespace", "", FaultBasis.COMPARISON
    MARKUP_LEAKED = "markup is left in the content"
    CALL_IN_CONTENT = "a call is left in the content"
    CALL_LOST = "a call is lost"
    TOKENS_LOST = "what follows the reasoning is lost", "", FaultBasis.COMPARISON
    PROSE_LOST = "the text before a truncated call is lost", "", FaultBasis.COMPARISON
    CUT_AS_COMPLETE = "a truncated call is reported as complete", "", FaultBasis.COMPARISON
    CUT_UNREPORTED = "a truncated reply is reported as finished", "", FaultBasis.COMPARISON
    TEXT_GARBLED = "non-ASCII text is damaged"
    TEXT_ALTERED = "a value is changed after the model wrote it", "", FaultBasis.COMPARISON
    ID_REFUSED = "the server rejects its own call id"
    RESULT_REFUSED = "the server rejects the result of its own call", "every agent"
    CHOICE_IGNORED = "tool_choice is ignored"
    ONE_CALL_IGNORED = "several calls are returned when parallel calls are disabled"
    SCHEMA_IGNORED = "the answer violates its JSON schema"
    STRICT_IGNORED = "the arguments of a strict tool violate its schema"
    ARGUMENTS_INVALID = "the arguments of a call violate its tool's schema"
    EMPTY_TURN = "the turn ends with no call and no answer"
    QUOTE_BROKEN = "a file that quotes markup does not arrive", "", FaultBasis.COMPARISON
    SERVER_ERROR = "the server fails on a valid request", "", FaultBasis.COMPARISON

    CUT_TEXT_SHOWN = "the text of a truncated call is returned as content", "", FaultBasis.POLICY
    CUT_CALL_WITHHELD = "a truncated call is withheld", "", FaultBasis.POLICY
    CUT_CALL_SHOWN = (
        "a truncated call is returned with partial arguments",
        "some clients, such as LangChain, complete the JSON and run it",
        FaultBasis.POLICY,
    )
    FINISHED_AT_LIMIT = "a complete call at the token limit is not reported as truncated", "", FaultBasis.POLICY
    UNREAD_CALL_SHOWN = "an invalid call is returned as content", "", FaultBasis.POLICY
    OPTION_REFUSED = "the option is rejected with an error", "", FaultBasis.POLICY

    # Wire faults of any API.
    UNREADABLE = "the reply is not in the API's shape"
    NO_FINISH = "the reply has no finish reason", "on Chat, openai-js and ai-sdk"
    NO_CALL_ID = "a call has no id", "agents, opencode"
    SHARED_CALL_ID = "two calls have one id", "agents, pydantic-ai"
    EMPTY_ARGUMENTS = 'the arguments are "" and not {}', "openai-js"

    # Chat Completions.
    NO_ROLE = "no chunk has the role", "openai-js, openai-py"
    ROLE_REPEATED = "the role is repeated in later chunks", "openai-py"
    ID_REPEATED = "a call's id is repeated in later chunks", "openai-py"
    NAME_REPEATED = "a call's name is repeated in later chunks", "openai-py, langchain, pydantic-ai"
    NAME_SPLIT = "a call's name is split over chunks", "openai-js, ai-sdk, agents, pi"
    NAME_LATE = "a call's first chunk has no name", "opencode"
    NO_CALL_TYPE = "a call has no type", "openai-js"
    NO_CALL_INDEX = "a call has no index", "openai-py, openai-js, langchain, pi"
    CALL_INDEX_GAP = "call indexes do not count from 0", "openai-py, openai-js"
    NO_CHOICE_INDEX = "a choice has no index", "openai-py, openai-js, agents"
    NO_DELTA = "a chunk has no delta", "openai-py"
    NO_CHOICES = "a chunk has no choices", "openai-py, openai-js, ai-sdk"
    PLACEHOLDER_ARGUMENTS = "{} is sent before the real arguments", "every client"
    PING_EVENT = "the stream has a ping event", "openai-js, ai-sdk"
    UNKNOWN_FINISH = "the finish reason is not one of the API's", "pi"

    # Responses.
    NO_CREATED = "the stream does not start with response.created", "openai-py, openai-js"
    NO_PART_ADDED = "text comes with no content_part.added", "openai-py, openai-js"
    NO_ITEM_ADDED = "an item has no output_item.added", "openai-py, openai-js, langchain"
    NO_ITEM_DONE = "an item has no output_item.done", "codex"
    NO_DELTAS = "an item arrives complete, with no deltas", "pydantic-ai, langchain"
    EMPTY_OUTPUT = "the last event has an empty output", "openai-py, openai-js"
    NO_TOTAL_TOKENS = "the usage has no total_tokens", "codex"
    ONLY_COMMENTS = "only comments come during a long wait", "codex"
    ID_CHANGED = "the id of the response or of an item changes", "openai-py"
    ITEM_ADDED_TWICE = "an output_index is added twice", "openai-py"
    COPIES_DIFFER = "the deltas, the done items and the final output differ", "clients read different copies"

    # Messages.
    NO_EVENT_LINE = "an event has no event: line", "anthropic-py"
    NO_USAGE = "message_start or message_delta has no usage", "anthropic-py"
    NO_OPENING_TEXT = 'a text block opens without text: ""', "anthropic-py"
    BLOCK_INDEX_GAP = "block indexes do not count from 0", "anthropic-py"
    BLANK_FIRST_JSON = "the first partial_json is only whitespace", "anthropic-py"
    CALL_ENDS_TURN = "a call ends with end_turn", "anthropic-py's tool_runner"
    EMPTY_SIGNATURE = "thinking has an empty signature", "pi"
