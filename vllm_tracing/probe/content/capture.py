"""Reads the messages of one HTTP exchange, from the server's own documents and from its stream."""

from typing import Any

from vllm_tracing.probe.content.bodies import parse_object, request_messages, response_messages
from vllm_tracing.probe.content.stream import StreamReader
from vllm_tracing.schema.messages.encoding import encode_input, encode_output

# A request that no handler gets parsed, such as one that breaks the schema, is parsed by us, on
# the server's event loop. A larger one is not captured.
MAX_JSON_BODY = 1 << 20
_GENERATING_FIELDS = {"messages", "prompt", "prompt_embeds", "input"}


class HttpCapture:
    """Chunks may be split anywhere. A body that is not understood gives nothing."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._unparsed: bytearray | None = bytearray()
        self._stream: StreamReader | None = None  # Set once the request is known to ask for text.
        self._input: str | None = None
        self._output: str | None = None

    def request_chunk(self, chunk: bytes) -> None:
        if self._unparsed is not None and len(self._unparsed) + len(chunk) <= MAX_JSON_BODY:
            self._unparsed += chunk
        else:
            self._unparsed = None

    def request_document(self, body: dict[str, Any]) -> None:
        """The whole request, parsed. It replaces the chunks."""
        self._unparsed = None
        messages, omitted = request_messages(body, self._limit)
        if messages:
            self._input = encode_input(messages, self._limit, omitted)
        if not _GENERATING_FIELDS.isdisjoint(body):
            self._stream = StreamReader(self._limit)

    def response_document(self, body: dict[str, Any]) -> None:
        """The whole response, before it is serialized."""
        self._end_request()
        messages, omitted = response_messages(body, self._limit)
        if messages and self._stream:
            self._output = encode_output(messages, self._limit, omitted)

    def stream_chunk(self, chunk: bytes) -> None:
        self._end_request()
        if self._stream:
            self._stream.feed(chunk)

    def result(self) -> tuple[str | None, str | None]:
        """`gen_ai.input.messages` and `gen_ai.output.messages`."""
        self._end_request()
        if self._stream and (messages := self._stream.messages()):
            self._output = encode_output(messages, self._limit)
        return self._input, self._output

    def _end_request(self) -> None:
        """Let go of the body, with its media, before what may be a long stream."""
        unparsed, self._unparsed = self._unparsed, None
        if unparsed and (body := parse_object(unparsed)):
            self.request_document(body)
