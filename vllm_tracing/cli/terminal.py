"""Output for people: colour, tables and progress that suit whatever the stream turns out to be."""

import contextlib
import functools
import os
import re
import sys
import textwrap
import time
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import ParamSpec, TextIO

from vllm_tracing.analysis.wording import escape

P = ParamSpec("P")

_STYLES = {
    "bold": "1",
    "dim": "2",
    "red": "31",
    "green": "32",
    "yellow": "33",
    "blue": "34",
    "magenta": "35",
    "cyan": "36",
}
_PAINT = re.compile("\x1b\\[[0-9;]*m")
_WIDTH_IN_A_PIPE = 100

PHASE_STYLES = {
    "queue": "yellow",
    "prefill": "blue",
    "decode": "green",
    "preempted": "red",
    "recompute": "magenta",
    "stall": "red",
}


def width_of(text: str) -> int:
    """The columns that `text` takes, colour left out."""
    text = _PAINT.sub("", text)
    if text.isascii():
        return len(text)
    return sum(
        0 if unicodedata.combining(char) else 1 + (unicodedata.east_asian_width(char) in "WF")
        for char in text
    )


class Terminal:
    """One output stream. Text from a client or a file goes through `text` before it is printed."""

    def __init__(self, stream: TextIO | None = None) -> None:
        self.stream = stream or sys.stdout
        self.interactive = self.stream.isatty() and os.environ.get("TERM") != "dumb"
        forced = os.environ.get("FORCE_COLOR", "") not in ("", "0")
        self.colour = (self.interactive or forced) and not os.environ.get("NO_COLOR")
        self._encoding = getattr(self.stream, "encoding", None) or "utf-8"
        self.unicode = self._encodable("█░·…") == "█░·…"
        self.dot = " · " if self.unicode else " | "

    @property
    def size(self) -> os.terminal_size:
        try:
            columns, lines = os.get_terminal_size(self.stream.fileno())
        except (OSError, ValueError):
            columns = lines = 0
        if os.environ.get("COLUMNS", "").isdecimal():
            columns = int(os.environ["COLUMNS"])
        return os.terminal_size((max(columns or _WIDTH_IN_A_PIPE, 20), lines or 24))

    @property
    def width(self) -> int:
        return min(self.size.columns, 120)

    def _encodable(self, text: str) -> str:
        return text.encode(self._encoding, "backslashreplace").decode(self._encoding)

    def paint(self, text: str, *styles: str) -> str:
        """Styles: bold, dim, red, green, yellow, blue, magenta, cyan."""
        if not (self.colour and styles and text):
            return text
        return f"\x1b[{';'.join(_STYLES[style] for style in styles)}m{text}\x1b[0m"

    def text(self, untrusted: object, limit: int | None = None) -> str:
        """Safe to print, and cut in the middle to `limit` columns: ids differ at their ends."""
        text = self._encodable(escape(str(untrusted)))
        if limit is None or width_of(text) <= limit:
            return text
        mark = "…" if self.unicode else "..."
        for keep in range(min(limit, len(text)) - len(mark), 1, -1):
            cut = text[: keep - keep // 3] + mark + text[len(text) - keep // 3 :]
            if width_of(cut) <= limit:
                return cut
        return mark

    def bar(self, share: float, width: int, *styles: str) -> str:
        full, empty = "█░" if self.unicode else "#."
        cells = round(min(max(share, 0.0), 1.0) * width)
        return self.paint(full * cells, *styles) + self.paint(empty * (width - cells), "dim")

    def wrap(self, untrusted: str, *styles: str, indent: str = "  ") -> list[str]:
        lines = textwrap.wrap(
            self.text(untrusted),
            self.width - len(indent),
            break_long_words=False,
            break_on_hyphens=False,
        )
        return [indent + self.paint(line, *styles) for line in lines]

    def table(self, header: Sequence[str], rows: Iterable[Sequence[str]], align: str) -> list[str]:
        """`align` has a `<` or `>` for each column. An empty header gives no header line."""
        lines = [[self.paint(title, "dim") for title in header]] if header else []
        lines += [list(row) for row in rows]
        widths = [max(map(width_of, column)) for column in zip(*lines, strict=True)]

        def pad(cell: str, width: int, side: str) -> str:
            gap = " " * (width - width_of(cell))
            return gap + cell if side == ">" else cell + gap

        return [("  " + "  ".join(map(pad, line, widths, align))).rstrip() for line in lines]

    def flow(self, pieces: Iterable[str]) -> list[str]:
        """Joins pieces that are safe to print with dots, and breaks lines only between them."""
        lines: list[str] = []
        for piece in pieces:
            if lines and width_of(lines[-1] + self.dot + piece) <= self.width:
                lines[-1] += self.dot + piece
            else:
                lines.append("  " + piece)
        return lines

    def sections(self, bodies: Mapping[str, Sequence[str]]) -> list[str]:
        """Each under its heading. An empty one is left out."""
        blocks = (["", self.paint(title, "bold"), *body] for title, body in bodies.items() if body)
        return [line for block in blocks for line in block]

    def print(self, *lines: str) -> None:
        self.stream.write(self._encodable("\n".join(lines)) + "\n")
        self.stream.flush()


def _complain(label: str, style: str, message: str) -> None:
    terminal = Terminal(sys.stderr)
    terminal.print(f"{terminal.paint(label, style, 'bold')} {terminal.text(message)}")


def warn(message: str) -> None:
    _complain("warning:", "yellow", message)


def error(message: str) -> None:
    _complain("error:", "red", message)


class Progress:
    """One line on stderr, redrawn in place and wiped at the end. Silent in a pipe.

    Work that ends within `delay` seconds shows nothing.
    """

    def __init__(self, label: str, *, delay: float = 0.3, stream: TextIO | None = None) -> None:
        self.label = label
        self._terminal = Terminal(stream or sys.stderr)
        self._started = time.monotonic()
        self._next_draw = self._started + delay
        self._drawn = False

    def update(self, share: float | None = None, note: str = "") -> None:
        """With no `share` the end is unknown, and a spinner turns."""
        terminal, now = self._terminal, time.monotonic()
        if not terminal.interactive or now < self._next_draw:
            return
        self._next_draw, self._drawn = now + 0.1, True
        elapsed = now - self._started
        if share is None:
            gauge = "|/-\\"[int(elapsed * 8) % 4] + f" {elapsed:.0f} s"
        else:
            gauge = f"{terminal.bar(share, terminal.width // 4, 'cyan')} {share:4.0%}"
        words = terminal.text(f"{self.label} {note}".strip(), terminal.width - width_of(gauge) - 3)
        terminal.stream.write(f"\r{gauge}  {words}\x1b[K")
        terminal.stream.flush()

    def clear(self) -> None:
        if self._drawn:
            self._drawn = False
            self._terminal.stream.write("\r\x1b[K")
            self._terminal.stream.flush()

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        self.clear()


def quiet_exits(run: Callable[P, int]) -> Callable[P, int]:
    """Ends a command as shell tools end on a closed pipe, a full disk or Ctrl-C: no traceback."""

    @functools.wraps(run)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> int:
        if sys.stdout is None:
            sys.stdout = open(os.devnull, "w")
        try:
            code = run(*args, **kwargs)
            sys.stdout.flush()
            return code
        except OSError as problem:
            # Python flushes stdout once more at exit, and would complain then.
            with contextlib.suppress(OSError, ValueError):
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            if isinstance(problem, BrokenPipeError):
                return 141
            error(str(problem))
            return 1
        except KeyboardInterrupt:
            return 130

    return wrapper
