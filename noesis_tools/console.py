"""What every command shares: one-line errors, and output that is safe on any terminal."""

import argparse
import errno
import io
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, NoReturn, TextIO

OUT_OF_MEMORY = "(allocate|out of|not enough) memory"  # torch has no one exception for it


class InputError(ValueError):
    """An error in a user's flags or files. A command reports it in one line, with no traceback."""


@contextmanager
def as_input_error(*error_types: type[Exception]) -> Iterator[None]:
    """Wrap a call in which an exception of `error_types` can only be caused by the user's input."""
    try:
        yield
    except error_types as error:
        raise InputError(str(error)) from None


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see --help)")


def escape_text(text: str) -> str:
    """Escape control characters, so that a user's text cannot inject terminal commands."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def warn(message: str) -> None:
    print(f"warning: {escape_text(message)}", file=sys.stderr)


class BrokenPipeGuard:
    """Discards output once the reader, such as `head`, has exited, so that the command finishes."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        try:
            self.stream.write(text)
            self.stream.flush()
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EINVAL):  # Windows gives the second
                raise
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.stream.fileno())
        return len(text)


@contextmanager
def report_errors() -> Iterator[None]:
    """Wrap a command: an InputError ends it with one line on standard error, and status 1."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with (
            redirect_stdout(BrokenPipeGuard(sys.stdout)),
            redirect_stderr(BrokenPipeGuard(sys.stderr)),
        ):
            yield
    except (InputError, FloatingPointError) as error:
        sys.exit(f"error: {escape_text(str(error))}")
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not re.search(OUT_OF_MEMORY, str(error)):
            raise
        sys.exit("error: there is not enough memory for these sizes")
    except KeyboardInterrupt:
        sys.exit(130)


def format_table(rows: Iterable[Iterable[object]]) -> str:
    """A Markdown table that is also readable as plain text. The first row is the header."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)
