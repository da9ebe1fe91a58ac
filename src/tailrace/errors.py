"""Every error that a caller or a client can see."""


class SetupError(Exception):
    """A model, file, extra or flag is missing or invalid. The message says which, and how to fix it."""


class ChatOnlyError(SetupError):
    """An upstream's raw route cannot be used, but its chat route can. `default` is its default model name."""

    def __init__(self, message: str, default: str = "") -> None:
        super().__init__(message)
        self.default = default


class UpstreamUnavailableError(SetupError):
    """An upstream is unreachable or still starting, so a later attempt may succeed."""


class ReplyError(Exception):
    """An error that is returned to the client. `param` is the request field that caused it."""

    status = 500
    headers: tuple[tuple[str, str], ...] = ()  # for the error response

    def __init__(self, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class RequestError(ReplyError):
    """The request is malformed or unsupported. A retry will not succeed."""

    status = 400


class EngineError(ReplyError):
    """The engine failed, or ended without a finish reason."""


class EngineStalledError(EngineError):
    """The engine timed out during generation."""

    status = 504


class InvalidOutputError(EngineError):
    """Constrained output failed its final validation. The header tells the official SDKs not to retry."""

    headers = (("x-should-retry", "false"),)

    def __init__(self, message: str) -> None:
        super().__init__(message, code="reply_does_not_fit")


class RecoveryError(EngineError):
    """Every attempt of a turn failed, and the last one has no form that is safe to send."""

    def __init__(self, message: str) -> None:
        super().__init__(message, code="recovery_failed")


class ModelNotFoundError(RequestError):
    """The server has several models, and none has the requested name."""

    status = 404

    def __init__(self, message: str) -> None:
        super().__init__(message, param="model", code="model_not_found")


class ModelUnavailableError(ReplyError):
    """A model could not be loaded, or its upstream is unavailable. A later request retries."""

    status = 503
    headers = (("retry-after", "5"),)


def get_first_line(error: Exception) -> str:
    """Return the first line of the message of `error`, or its type name, for use in another error message."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


class TemplateError(ValueError):
    """A template does not compile, rejected a conversation, or exceeded its resource limits."""

    def __init__(self, message: str, *, param: str = "messages") -> None:
        super().__init__(message)
        self.param = param  # the request field that caused the error


class TemplateLimitError(TemplateError):
    """A template exceeded its time or memory limit, so it should not be retried with other input."""


class PromptTooLongError(ValueError):
    """A prompt exceeds its limit by so much that only a prefix was tokenized. `tokens` estimates the total."""

    def __init__(self, tokens: int) -> None:
        super().__init__(f"the prompt has about {tokens} tokens")
        self.tokens = tokens


class DialectInferenceError(ValueError):
    """No `Dialect` can be inferred from a chat template or a response template."""


class GrammarTooComplexError(ValueError):
    """The grammar would exceed its size or time limit."""


class UnsatisfiableSchemaError(ValueError):
    """No value is valid against a schema."""
