"""Messages on standard error."""

from __future__ import annotations

import logging
import re
import shutil
import sys
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from slimbayes.exceptions import ConvergenceWarning, DataWarning, ModelWarning

_MAX_LINE_WIDTH = 100
_printed_messages: set[str] = set()


def escape_control_characters(text: str) -> str:
    """Escape control characters, so that a name from a file cannot inject terminal sequences."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def print_message(message: str, label: str = "") -> None:
    """Print a message once per command. On a terminal, wrap it."""
    if message in _printed_messages:
        return
    _printed_messages.add(message)
    text = escape_control_characters(f"{label}: {message}" if label else message)
    if sys.stderr.isatty():
        width = min(shutil.get_terminal_size().columns, _MAX_LINE_WIDTH)
        indent = "  " if label else ""
        text = textwrap.fill(
            text, width, subsequent_indent=indent, break_on_hyphens=False, break_long_words=False
        )
    sys.stderr.write(text + "\n")


class _LogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_message(record.getMessage())


def _print_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print_message(str(message), "warning")


@contextmanager
def print_library_messages() -> Iterator[None]:
    """Print the library's warnings and log records immediately, without source locations."""
    _printed_messages.clear()
    logger, handler = logging.getLogger("slimbayes"), _LogHandler()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", DataWarning)
            for category in (ConvergenceWarning, ModelWarning):  # Printed with the findings.
                warnings.simplefilter("ignore", category)
            warnings.showwarning = _print_warning
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
