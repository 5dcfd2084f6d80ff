"""Reads the messages of one HTTP exchange as its bodies pass by.

The server's own parsed request and unserialized response are used where it shows them.
"""

import re
from typing import Any

from vllm_tracing.probe.content.bodies import parse_object, request_messages, response_messages
from vllm_tracing.probe.content.stream import StreamReader
from vllm_tracing.schema.messages.encoding import encode_input, encode_output

# Otherwise a body must be parsed whole, on the server's event loop. A larger one is not captured.
MAX_JSON_BODY = 1 << 20

# A response is recognised by its first bytes, so that vectors are never held or parsed.
_HEAD_SIZE = 4096
_STREAM = re.compile(rb"(?:\s|:[ -~]*[\r\n])*(?:data|event|id|retry):")
_GENERATION = re.compile(
    rb'"object":\s*"(?:chat\.completion|text_completion|response)"'
    rb'|"type":\s*"message"|"created_at":'
)
_BEFORE_JSON = b" \t\r\n\xef\xbb\xbf"  # White space and a byte order mark.
_GENERATING_FIELDS = {"messages", "prompt", "prompt_embeds", "input"}


class _JsonBody:
    """Holds the chunks themselves, which costs no copy, while they may be a JSON object."""

    def __init__(self) -> None:
        self._chunks: list[bytes] | None = []
        self._size = 0

    def add(self, chunk: bytes) -> None:
        if not self._size:
            chunk = chunk.lstrip(_BEFORE_JSON)
            if chunk and not chunk.startswith(b"{"):
                self._chunks = None
        self._size += len(chunk)
        if self._chunks is None or self._size > MAX_JSON_BODY:
            self._chunks = None
        elif chunk:
            self._chunks.append(chunk)

    def take(self) -> dict[str, object] | None:
        chunks, self._chunks = self._chunks, None
        return parse_object(b"".join(chunks)) if chunks else None


class HttpCapture:
    """Chunks may be split anywhere. A body that is not understood gives nothing."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._request: _JsonBody | None = _JsonBody()
        self._head: bytes | None = None  # Set while the response may yet be recognised.
        self._response: _JsonBody | StreamReader | None = None
        self._input: str | None = None
        self._output: str | None = None

    def request_chunk(self, chunk: bytes) -> None:
        if self._request:
            self._request.add(chunk)

    def request_document(self, body: dict[str, Any]) -> None:
        """The whole request, parsed. It replaces the chunks."""
        self._request = None
        messages, omitted = request_messages(body, self._limit)
        if messages:
            self._input = encode_input(messages, self._limit, omitted)
        if any(field in body for field in _GENERATING_FIELDS):
            self._head = b""

    def response_document(self, body: dict[str, Any]) -> None:
        """The whole response, before it is serialized. It replaces the chunks."""
        self._end_request()
        if self._head is not None:
            self._head = None
            self._read_response(body)

    def response_chunk(self, chunk: bytes) -> None:
        self._end_request()
        if self._head is not None:
            chunk = self._recognise(self._head, chunk)
        if isinstance(self._response, StreamReader):
            self._response.feed(chunk)
        elif self._response:
            self._response.add(chunk)

    def result(self) -> tuple[str | None, str | None]:
        """`gen_ai.input.messages` and `gen_ai.output.messages`. Later chunks are ignored."""
        self._end_request()
        response, self._response, self._head = self._response, None, None
        if isinstance(response, StreamReader):
            if messages := response.messages():
                self._output = encode_output(messages, self._limit)
        elif response and (body := response.take()):
            self._read_response(body)
        return self._input, self._output

    def _read_response(self, body: dict[str, Any]) -> None:
        messages, omitted = response_messages(body, self._limit)
        if messages:
            self._output = encode_output(messages, self._limit, omitted)

    def _end_request(self) -> None:
        """Let go of the body, with its media, before what may be a long stream."""
        request, self._request = self._request, None
        if request and (body := request.take()):
            self.request_document(body)

    def _recognise(self, earlier: bytes, chunk: bytes) -> bytes:
        """Choose the response's reader if its head allows, and return what that must read."""
        head = earlier + chunk[: _HEAD_SIZE - len(earlier)]
        if _STREAM.match(head):
            self._response = StreamReader(self._limit)
        elif _GENERATION.search(head):
            self._response = _JsonBody()
        self._head = head if not self._response and len(head) < _HEAD_SIZE else None
        return earlier + chunk if self._response else b""
