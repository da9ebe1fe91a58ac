"""The request handler of /v1/completions."""

from tailrace.apis.choices import ChoicesEncoder
from tailrace.apis.completions.reader import CompletionsRequest, read_requests
from tailrace.apis.completions.writer import CompletionLogprobsWriter, CompletionWriter
from tailrace.apis.handlers import get_response_model_name
from tailrace.apis.protocol import HandlerContext, RequestHandler, ResponseEncoder
from tailrace.apis.serialization import decode_json, encode_openai_error
from tailrace.backends.parallel_sampling import expand_choices
from tailrace.backends.protocol import Backend
from tailrace.errors import ReplyError


class CompletionsHandler(RequestHandler):
    def __init__(self, body: bytes, context: HandlerContext) -> None:
        api_request = decode_json(body, CompletionsRequest)
        self.choices = [
            choice for request in read_requests(api_request) for choice in expand_choices(request, api_request.n or 1)
        ]
        self.request = self.choices[0]
        self.is_streaming = bool(api_request.stream)
        self._include_usage = bool(api_request.stream_options and api_request.stream_options.include_usage)
        self._token_options = api_request.get_token_options()

    def create_encoder(self, backend: Backend) -> ResponseEncoder:
        writers = [CompletionWriter(get_response_model_name(backend, self.request)) for _ in self.choices]
        token_writers = [
            CompletionLogprobsWriter(self._token_options) for _ in self.choices if self.request.needs_token_log
        ]
        return ChoicesEncoder(
            self.choices, writers, token_writers, include_usage=self._include_usage, ids_in_choice=True
        )

    @staticmethod
    def encode_error(error: ReplyError) -> bytes:
        if error.param == "messages":  # the lower layers' name for the input
            error.param = "prompt"
        return encode_openai_error(error)
