"""Finds the JSON objects that hold spans in a stream of text, and parses only those.

So one rule reads JSON Lines, indented JSON, an array of documents, documents joined with `cat`, an
API's envelope around a trace, and a log with traces among its lines or behind its timestamps.
"""

import codecs
import json
import re
from collections.abc import Callable, Iterator

import msgspec

from vllm_tracing.analysis.otlp import MALFORMED, Document, Json, decode_document, document_from
from vllm_tracing.analysis.wording import count

# Parsed JSON takes ten times the room of its text, and far more if it is all tiny values.
MAX_LINE = 96 << 20
_MAX_VALUES = 10_000_000
TOO_LARGE = (
    f"is over {MAX_LINE >> 20} MB or {_MAX_VALUES:,} values, and was skipped. Write smaller "
    "batches (the Collector's `send_batch_max_size`)."
)
_CHUNK = 1 << 16
_HEAD = 4096
# Parsing that led to no document since the last good one, in characters. Each try counts a chunk.
_MAX_WASTE = 256 << 20

# The first key of OTLP, of Tempo's and Grafana's form of it, or of one of Jaeger's traces.
_START = re.compile(
    r'\{\s{0,200}"(resourceSpans|resource_spans|batches|traceID|processes|services)"\s{0,9}:'
)
_LONGEST_START = 256
OUR_START = b'{"resourceSpans":'
_BLANK = "\ufeff\0 \t\r\n"
# Between documents, a line that is not a piece of JSON: a log's line, or the stump of a torn one.
_STRAY_LINE = re.compile(r'^[ \t\r\0\ufeff]*(?:[^\s\0\ufeff{}\[\],"]|\{"\w*\r?$)', re.MULTILINE)
# Only a span has this key, so outside a document it is what is left of a damaged one.
_SPAN_KEY = '"endTimeUnixNano"'


def _camel_case(fields: Json) -> Json:
    """Protobuf's JSON printers can keep the fields' own names, such as `trace_id`."""
    return {
        re.sub("_([a-z])", lambda m: m[1].upper(), key) if "_" in key else key: value
        for key, value in fields.items()
    }


_decode = json.JSONDecoder().raw_decode
_decode_snake_case = json.JSONDecoder(object_hook=_camel_case).raw_decode


class _Skip(Exception):
    """The document at the cursor cannot be read, and `length` characters were parsed in vain."""

    def __init__(self, length: int, *, cut_off: bool = False, too_large: bool = False) -> None:
        self.length, self.cut_off, self.too_large = length, cut_off, too_large


def _sound_line(line: bytes) -> Document | None:
    """The usual case, a whole line of OTLP, is decoded without what the readers do not use."""
    try:
        is_ours = line.startswith(OUR_START) and len(line) <= MAX_LINE
        document = decode_document(line) if is_ours else None
    except MALFORMED:
        return None
    # A batch's spans may be there under an older name.
    return document if document and all(b.scope_spans for b in document.resource_spans) else None


class Scanner:
    """`lines` are in UTF-8. They can also be several at a time, or the pieces of a long one."""

    def __init__(self, lines: Iterator[bytes], warn: Callable[[str], None]) -> None:
        self._lines, self._warn = lines, warn
        self._to_text = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._text, self._cursor, self._line = "", 0, 1
        self.head = ""  # The start of the text, for saying what a file of another kind is.
        self.began_a_document = False
        self._damaged_lines = self._first_damaged = self._last_damaged = self._cut_line = 0
        self._judged_line = 0  # The rest of this line is no stray line of its own.
        self._waste = 0

    def __iter__(self) -> Iterator[Document]:
        for line in self._lines:
            if document := _sound_line(line):
                self.began_a_document, self._waste, self._cut_line = True, 0, 0
                self._line += 1
                yield document
                continue
            self._append(line)
            yield from self._scan()
            if self._waste > _MAX_WASTE:
                self._warn(f"gave up at line {self._line:,}, after too much damage in a row.")
                return

    def _scan(self) -> Iterator[Document]:
        """To the end of a line that no document goes on from."""
        while self._waste <= _MAX_WASTE and (first_key := self._find_start()):
            self._judged_line = self._line
            try:
                document = self._parse(first_key)
            except _Skip as skip:
                self.began_a_document = True
                self._note(skip)
                self._cursor += 1  # A writer that was killed leaves the next batch on its line.
                self._waste += max(skip.length, _CHUNK)
                continue
            is_otlp = first_key in ("resourceSpans", "resource_spans")
            if is_otlp or isinstance(document.get("batches", document.get("spans")), list):
                self.began_a_document, self._waste = True, 0
                yield document_from(document)

    def report_damage(self) -> None:
        if self._cut_line:
            self._warn(f"the last line ({self._cut_line:,}) is cut off and was skipped.")
        if self._damaged_lines:
            self._warn(
                f"skipped {count(self._damaged_lines, 'line')} of damage or other text, the first "
                f"at line {self._first_damaged:,}."
            )

    def _append(self, more: bytes) -> None:
        self._text, self._cursor = self._text[self._cursor :] + (text := self._to_text(more)), 0
        if len(self.head) < _HEAD:
            self.head = (self.head + text).lstrip(" \t\r\n")[:_HEAD]

    def _fill(self, size: int) -> bool:
        more = bytearray()
        while len(more) < size and (line := next(self._lines, b"")):
            more += line
        self._append(bytes(more))
        return bool(more)

    def _find_start(self) -> str | None:
        """Moves the cursor to the next document, and returns its first key."""
        while True:
            if start := _START.search(self._text, self._cursor):
                self._pass_over(start.start())
                return start[1]
            if self._text.endswith("\n") and not self._text[-_LONGEST_START:].rstrip().endswith(
                "{"
            ):
                self._pass_over(len(self._text))
                return None
            # A start may straddle the end of what has been read.
            keep_from = max(len(self._text) - _LONGEST_START, self._cursor)
            line_start = self._text.rfind("\n", self._cursor, keep_from) + 1
            is_near = line_start and keep_from - line_start < _CHUNK
            self._pass_over(line_start if is_near else keep_from)
            if not self._fill(1):
                break
        rest, _, last_line = self._text.rpartition("\n")
        if (stump := last_line.strip(_BLANK)) and OUR_START.decode().startswith(stump):
            self._text = rest + "\n" if _ else ""
            self._cut_line = self._line + self._text.count("\n")
            self.began_a_document = True
        self._text += "\n"
        self._pass_over(len(self._text))
        return None

    def _pass_over(self, end: int) -> None:
        """Counts the stray lines up to `end`. Text before a document on its line is a prefix."""
        gap, self._cursor = self._text[self._cursor : end], end
        if not gap.isspace():
            begin = gap.find("\n") + 1 if self._judged_line == self._line else 0
            strays = _STRAY_LINE.finditer(gap, begin, gap.rfind("\n") + 1)
            if first := next(strays, None):
                line = self._line + gap.count("\n", 0, first.start())
                self._damage(line, lines=1 + sum(1 for _ in strays))
            elif (remains := gap.find(_SPAN_KEY)) >= 0:
                self._damage(self._line + gap.count("\n", 0, remains))
        self._line += gap.count("\n")

    def _damage(self, line: int, lines: int = 1) -> None:
        if line != self._last_damaged and not self._cut_line:
            self._damaged_lines += lines
            self._first_damaged, self._last_damaged = self._first_damaged or line, line

    def _note(self, skip: _Skip) -> None:
        if skip.too_large:
            self._last_damaged = self._line
            self._warn(f"line {self._line:,} {TOO_LARGE}")
        elif skip.cut_off:
            self._cut_line = self._line + self._text.rstrip().count("\n", self._cursor)
        else:
            self._damage(self._line)

    def _parse(self, first_key: str) -> Json:
        """Reads on until the document at the cursor is whole, and moves the cursor past it."""
        decode = _decode_snake_case if first_key == "resource_spans" else _decode
        while True:
            text, start = self._text, self._cursor
            try:
                document, end = decode(text, start)
            except json.JSONDecodeError as error:
                # A number, a word or an escape that the text ends in is reported at its start.
                is_early = error.pos < len(text) - 12 or text.startswith(("]", "}"), error.pos)
                if is_early and not error.msg.startswith("Unterminated"):
                    raise _Skip(error.pos - start) from None
            except (RecursionError, ValueError):
                raise _Skip(len(text) - start) from None
            else:
                if end - start > MAX_LINE:
                    raise _Skip(end - start, too_large=True)
                self._line += text.count("\n", start, end)
                self._cursor, self._judged_line, self._cut_line = end, self._line, 0
                return dict(document)
            self._read_more(first_key)

    def _read_more(self, first_key: str) -> None:
        """Until the document may be whole. Looking for its end is far cheaper than parsing it."""
        while True:
            length = len(self._text) - self._cursor
            if length > MAX_LINE:
                raise _Skip(length, too_large=True)
            if not self._fill(min(max(length, _CHUNK), MAX_LINE + 1 - length)):
                is_last = _START.search(self._text, 1) is None or first_key != "resourceSpans"
                raise _Skip(length, cut_off=is_last)
            if sum(map(self._text.count, "{[,")) > _MAX_VALUES:
                raise _Skip(len(self._text), too_large=True)
            try:
                msgspec.json.decode(self._text, type=msgspec.Raw)
            except MALFORMED as problem:
                if "truncated" in str(problem):
                    continue
            return
