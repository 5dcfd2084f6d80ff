"""Finds the JSON objects that hold spans in a stream of text, and parses only those.

The text is cut before each such object. So one rule reads JSON Lines, indented JSON, an array of
documents, documents joined with `cat`, an API's envelope around a trace, a log with traces among
its lines or behind its timestamps, and the batch after one whose writer was killed.
"""

import json
import re
from collections.abc import Callable, Iterator

from vllm_tracing.analysis.otlp import MALFORMED, Document, Json, decode_document, document_from
from vllm_tracing.analysis.wording import count

# Parsed JSON takes ten times the room of its text, and far more if it is all tiny values.
MAX_LINE, _MAX_VALUES = 96 << 20, 10_000_000
TOO_LARGE = (
    f"is over {MAX_LINE >> 20} MB or {_MAX_VALUES:,} values, and was skipped. Write smaller "
    "batches (the Collector's `send_batch_max_size`)."
)
_MOST_FAILURES = 4096  # In a row.
# The first key of OTLP, of Tempo's and Grafana's form of it, or of one of Jaeger's traces.
_START = re.compile(
    rb'\{\s{0,200}"(resourceSpans|resource_spans|batches|processes|services'
    rb'|traceID"\s?:\s?"\w{0,32}",\s{0,200}"(?:spans|processes))"\s{0,9}:'
)
_LONGEST_START = 512
_LISTS_OF_SPANS = {"resourceSpans", "batches", "spans"}
OUR_START = b'{"resourceSpans":'
# Between documents, a line that is not a piece of JSON: a log's line, or the stump of a torn one.
_STRAY_LINE = re.compile(r'^[ \t\r\0\ufeff]*(?:[^\s\0\ufeff{}\[\],"]|\{"\w*\r?$)', re.MULTILINE)
# Only a span has this key, so outside a document it is what is left of a damaged one.
_SPAN_KEY = '"endTimeUnixNano"'


def _camel_case(fields: Json) -> Json:
    """Protobuf's JSON printers can keep the fields' own names, such as `trace_id`."""
    return {re.sub("_([a-z])", lambda m: m[1].upper(), key): v for key, v in fields.items()}


def _sound_line(line: bytes) -> Document | None:
    """The usual case, a whole line of OTLP, is decoded without what the readers do not use."""
    try:
        is_ours = line.startswith(OUR_START) and len(line) <= MAX_LINE
        document = decode_document(line) if is_ours else None
    except MALFORMED:
        return None
    # A batch's spans may be there under an older name.
    return document if document and all(b.scope_spans for b in document.resource_spans) else None


class _TooLarge(Exception):
    pass


def _parse(piece: bytearray, is_snake_case: bool) -> tuple[Json, int]:
    """The document that it begins with, and its length in characters."""
    decode = json.JSONDecoder(object_hook=_camel_case if is_snake_case else None).raw_decode
    # A long log after a document's line does not count against it.
    for text in (piece, piece[: piece.find(b"\n") + 1]):
        if len(text) <= MAX_LINE and sum(map(text.count, b"{[,")) <= _MAX_VALUES:
            if text is piece or text.rstrip().endswith(b"}"):
                return decode(text.decode(errors="replace"))
    raise _TooLarge


def _ran_out_of_text(problem: Exception) -> bool:
    """As in an indented document that was cut between two of its lines."""
    return isinstance(problem, json.JSONDecodeError) and problem.pos >= len(problem.doc.rstrip())


class Scanner:
    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn, self.began_a_document = warn, False
        self.head = ""  # The start of the other text, for saying what a file of another kind is.
        self._line = 1  # That in which the next piece begins.
        self._failures = self._damaged_lines = self._first_damaged = self._last_damaged = 0

    def documents(self, lines: Iterator[bytes]) -> Iterator[Document]:
        """`lines` are in UTF-8. They can also be several at a time, or the parts of a long one."""
        piece = bytearray()
        for line in lines:
            if document := _sound_line(line):
                if piece:
                    yield from self._read(piece)
                    piece.clear()
                self.began_a_document, self._failures, self._line = True, 0, self._line + 1
                yield document
                continue
            searched = max(len(piece) - _LONGEST_START, 1)
            piece += line
            while (start := _START.search(piece, searched)) or len(piece) > MAX_LINE:
                end, searched = start.start() if start else len(piece), 1
                yield from self._read(piece[:end])
                del piece[:end]
                if self._failures > _MOST_FAILURES:
                    self._warn(f"gave up at line {self._line:,}, after too much damage in a row.")
                    return
        yield from self._read(piece, is_last=True)
        if self._damaged_lines:
            self._warn(
                f"skipped {count(self._damaged_lines, 'line')} of damage or other text, the first "
                f"at line {self._first_damaged:,}."
            )

    def _read(self, piece: bytearray, is_last: bool = False) -> Iterator[Document]:
        """A piece is at most one document, and the other text that follows it."""
        last_line, end = self._line + piece.count(b"\n"), 0
        stump = piece[piece.rfind(b"\n") + 1 :].strip(b"\0 \t\r") if is_last else b""
        is_cut_off = bool(stump) and OUR_START.startswith(stump)
        if start := _START.match(piece):
            parsed = None
            try:
                parsed, end = _parse(piece, is_snake_case=start[1] == b"resource_spans")
                yield document_from(parsed)
            except _TooLarge:
                self._warn(f"line {self._line:,} {TOO_LARGE}")
                self._last_damaged, end = self._line, len(piece)
            except (ValueError, RecursionError) as problem:
                is_cut_off = bool(stump) or (is_last and _ran_out_of_text(problem))
                end = len(piece) if is_cut_off else 1
                if not is_cut_off:
                    self._note_damage(self._line)
            self._failures = 0 if parsed else self._failures + 1
            self.began_a_document |= not parsed or not _LISTS_OF_SPANS.isdisjoint(parsed)
        if is_cut_off:
            self.began_a_document = True
            cut_line = self._line + piece.rstrip().count(b"\n")
            self._warn(f"the last line ({cut_line:,}) is cut off and was skipped.")
        elif stump:
            piece += b"\n"
        if end < len(piece):
            self._pass_over(piece.decode(errors="replace"), end)
        self._line = last_line

    def _pass_over(self, text: str, begin: int) -> None:
        """Text before a document on its line is a prefix, and no stray line."""
        self.head = self.head or text.lstrip("\ufeff \t\r\n")[:4096]
        strays = _STRAY_LINE.finditer(text, begin, 0 if text.isspace() else text.rfind("\n") + 1)
        if first := next(strays, None):
            line = self._line + text.count("\n", 0, first.start())
            self._note_damage(line, lines=1 + sum(1 for _ in strays))
        elif (remains := text.find(_SPAN_KEY, begin)) >= 0:
            self._note_damage(self._line + text.count("\n", 0, remains))

    def _note_damage(self, line: int, lines: int = 1) -> None:
        if line != self._last_damaged:
            self._damaged_lines += lines
            self._first_damaged, self._last_damaged = self._first_damaged or line, line
