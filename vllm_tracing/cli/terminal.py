"""Output for people: colour, tables and progress that suit whatever the stream turns out to be.

Lines are strings, which rich paints and lays out. It is given only `Text`, so it finds no markup
in them. It is imported on first use, since `--help` and `--json` must start quickly.
"""

import contextlib
import functools
import json
import os
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, ParamSpec, TextIO

from vllm_tracing.analysis.errors import Refused
from vllm_tracing.analysis.wording import duration, escape
from vllm_tracing.transport import QueryError

if TYPE_CHECKING:
    import rich.console

P = ParamSpec("P")

_SIZE_OF_A_PIPE = 100, 24
_REDRAW_EVERY, _TELL_A_PIPE_EVERY = 0.1, 15.0
# A table is laid out in this many columns, as rich would cut what does not fit.
_UNLIMITED = 1 << 20
# No line ends between a number and its unit. Escaped text cannot hold the glue.
_BEFORE_A_UNIT, _GLUE = re.compile(r"(?<=\d) (?=(ms|s|min|h)\b)"), "\ue000"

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
    from rich.text import Text

    return Text.from_ansi(text).cell_len


def spaced(*blocks: Sequence[str]) -> list[str]:
    """Their lines, with an empty one between two blocks."""
    return [line for block in blocks if block for line in ("", *block)][1:]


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
    def width(self) -> int:
        return min(max(shutil.get_terminal_size(_SIZE_OF_A_PIPE).columns, 20), 120)

    @functools.cached_property
    def console(self) -> "rich.console.Console":
        from rich.console import Console

        return Console(
            file=self.stream,
            force_terminal=self.interactive,
            color_system="standard" if self.colour else None,
        )

    def _lines(self, layout: "rich.console.RenderableType", width: int) -> list[str]:
        options = self.console.options.update_width(width)
        return [
            "".join(self.paint(text, str(style or "")) for text, style, _ in line).rstrip()
            for line in self.console.render_lines(layout, options, pad=False)
        ]

    def _encodable(self, text: str) -> str:
        return text.encode(self._encoding, "backslashreplace").decode(self._encoding)

    def paint(self, text: str, *styles: str) -> str:
        """Styles are rich's, such as bold, dim and red."""
        if not (self.colour and any(styles)):
            return text
        from rich.style import Style

        return Style.parse(" ".join(styles)).render(text)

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

    def wrap(self, untrusted: str | Iterable[str], *styles: str, indent: str = "  ") -> list[str]:
        """One text, or several that each begin a line."""
        texts = [untrusted] if isinstance(untrusted, str) else untrusted
        painted = (self.paint(self.text(text), *styles) for text in texts)
        width = self.width - len(indent)
        return [indent + line for text in painted for line in self._wrap(text, width)]

    def _wrap(self, painted: str, width: int) -> list[str]:
        """Never within a word, which may be an id or a path that someone will copy."""
        from rich.text import Text

        glued = _BEFORE_A_UNIT.sub(_GLUE, painted)
        widths = [width_of(word) for word in glued.split()]
        lines = self._lines(Text.from_ansi(glued), max(width, *widths)) if widths else []
        return [line.replace(_GLUE, " ") for line in lines]

    def table(self, header: Sequence[str], rows: Iterable[Sequence[str]], align: str) -> list[str]:
        """`align` has a `<` or `>` for each column. Without rows there is no header either."""
        from rich.table import Column, Table
        from rich.text import Text

        columns = (Column(justify="right" if side == ">" else "left") for side in align)
        table = Table(*columns, box=None, show_header=False, padding=(0, 0, 0, 2))
        rows = list(rows)
        if header and rows:
            table.add_row(*(Text.assemble((title, "dim")) for title in header))
        for row in rows:
            table.add_row(*map(Text.from_ansi, row))
        return self._lines(table, _UNLIMITED) if table.rows else []

    def flow(self, pieces: Iterable[str], *, indent: str = "  ") -> list[str]:
        """Joins pieces that are safe to print with dots, and prefers to break between them."""
        lines: list[str] = []
        for piece in pieces:
            if lines and width_of(lines[-1] + self.dot + piece) <= self.width:
                lines[-1] += self.dot + piece
            else:
                lines += [indent + line for line in self._wrap(piece, self.width - len(indent))]
        return lines

    def fields(self, rows: Sequence[Sequence[str]]) -> list[str]:
        """Each row is a label and pieces that flow beside it. In a pipe it stays on one line."""
        indent = " " * (max((width_of(label) for label, *_ in rows), default=0) + 4)
        cells = []
        for label, *pieces in rows:
            lines = (
                self.flow(pieces, indent=indent) if self.interactive else [self.dot.join(pieces)]
            )
            for line in lines:
                cells.append((self.paint(label, "dim"), line.removeprefix(indent)))
                label = ""
        return self.table((), cells, "<<")

    @contextlib.contextmanager
    def screen(self, *, whole: bool = True) -> Iterator[Callable[[Sequence[str]], None]]:
        """Each call of the result replaces what it shows, and the end wipes that."""
        from rich.live import Live
        from rich.text import Text

        def show(lines: Sequence[str]) -> None:
            text = Text.from_ansi(self._encodable("\n".join(lines)), no_wrap=True)
            live.update(text, refresh=True)

        with Live(
            console=self.console,
            screen=whole,
            transient=True,
            auto_refresh=False,
            redirect_stdout=False,
            redirect_stderr=False,
        ) as live:
            yield show

    def sections(self, bodies: Mapping[str, Sequence[str]], hint: str = "") -> list[str]:
        """Each under its heading. An empty one is left out."""
        blocks = ([self.paint(title, "bold"), *body] for title, body in bodies.items() if body)
        return ["", *spaced(*blocks, [self.paint(hint, "dim")] if hint else [])]

    def print(self, *lines: str) -> None:
        self.stream.write(self._encodable("\n".join(lines)) + "\n")
        self.stream.flush()

    def print_json(self, value: object) -> None:
        """JSON has no NaN or infinity, which a client can send as a parameter. They are null."""
        valid = json.loads(json.dumps(value), parse_constant=lambda _: None)
        self.print(json.dumps(valid, indent=2))

    def more(self, number: int, what: str = "more") -> list[str]:
        """The last line of a list that `--top` has cut."""
        return [f"  and {number:,} {what} (--top)"] if number > 0 else []

    def group(self, value: str | None) -> str:
        """A tenant, or another label, for the first column of a wide table."""
        return self.text("(none)" if value is None else value, max(self.width - 76, 18))


def _complain(label: str, style: str, message: str) -> None:
    terminal = Terminal(sys.stderr)
    terminal.print(f"{terminal.paint(label, style, 'bold')} {terminal.text(message)}")


def warn(message: str) -> None:
    _complain("warning:", "yellow", message)


def error(message: str) -> None:
    _complain("error:", "red", message)


class Progress(contextlib.ExitStack):
    """A bar with an estimate on stderr, wiped at the end. A pipe gets a line now and then.

    Work that ends within `delay` seconds shows nothing. No thread draws it, so callers may fork.
    """

    def __init__(self, label: str, *, delay: float = 0.3, stream: TextIO | None = None) -> None:
        super().__init__()
        self.label = label
        self._terminal = Terminal(stream or sys.stderr)
        self._started = self._measured_from = time.monotonic()
        self._due = self._started + (delay if self._terminal.interactive else _TELL_A_PIPE_EVERY)
        self._show: Callable[[Sequence[str]], None] | None = None

    def update(self, share: float | None = None, note: str = "") -> None:
        """With no `share` the end is unknown, and the time until then is left out of estimates."""
        terminal, now = self._terminal, time.monotonic()
        if not share:
            self._measured_from = now
        if now < self._due:
            return
        if share:
            left = (now - self._measured_from) * max(1 - share, 0) / share
            state = f"{share:.0%}, about {_roughly(left)} left"
        else:
            state = f"{_roughly(now - self._started)} so far"
        words = terminal.text(" ".join(filter(None, [self.label, note, f"({state})"])))
        if terminal.interactive:
            self._show = self._show or self.enter_context(terminal.screen(whole=False))
            self._show([f"{terminal.bar(share or 0, terminal.width // 4, 'green')} {words}"])
        else:
            terminal.print(words)
        self._due = now + (_REDRAW_EVERY if terminal.interactive else _TELL_A_PIPE_EVERY)


def _roughly(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else duration(seconds)


def quiet_exits(run: Callable[P, int]) -> Callable[P, int]:
    """No traceback for bad input, too little memory, a closed pipe, a full disk or Ctrl-C."""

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
            message = str(problem)
        except (Refused, QueryError) as problem:
            message = str(problem)
        except MemoryError:
            message = "This needs more memory than the process may use. Give it fewer files."
        except KeyboardInterrupt:
            return 130
        error(message)  # Only here has the traceback let go of what filled the memory.
        return 1

    return wrapper
