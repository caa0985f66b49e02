"""The daemon's log: on standard error or in a bounded file, and its latest lines in memory."""

import io
import logging
import os
from collections import deque
from logging.handlers import RotatingFileHandler
from pathlib import Path

from kvstore.wire.errors import InvalidInput
from kvstore.wire.limits import MIB
from kvstore.wire.text import printable

_STANDARD_ERROR = 2
_KEPT_LINES = 1000
_MAX_LINE_CHARS = 8192


class _OneLine(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


class _Recent(logging.Handler):
    """Keeps the latest lines in memory, so that `kvstore-cli logs` works wherever standard error goes."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: deque[str] = deque(maxlen=_KEPT_LINES)
        self._count = 0

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append(self.format(record)[:_MAX_LINE_CHARS])
        self._count += 1

    def since(self, first: int) -> tuple[list[str], int]:
        """Returns the lines from that one on, and the number of the next."""
        assert self.lock
        with self.lock:
            return list(self._lines)[max(first - (self._count - len(self._lines)), 0) :], self._count


class _BoundedFile(RotatingFileHandler):
    """Logs to a file that is rotated at 1 MiB.

    If standard error is the same file, to catch a crash's last words, it follows each rotation.
    """

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._has_standard_error = path.exists() and os.path.samestat(path.stat(), os.fstat(_STANDARD_ERROR))
        super().__init__(path, maxBytes=MIB, backupCount=1, encoding="utf-8")

    def _open(self) -> io.TextIOWrapper:
        stream = super()._open()
        if self._has_standard_error:
            os.dup2(stream.fileno(), _STANDARD_ERROR)
        return stream


RECENT = _Recent()


def set_up(level: str, path: Path | None) -> None:
    """Sends the log to a file or else to standard error, and to `RECENT`."""
    try:
        handlers = [_BoundedFile(path) if path else logging.StreamHandler(), RECENT]
    except OSError as error:
        raise InvalidInput(f"cannot log to {path}: {error.strerror}") from error
    for handler in handlers:
        handler.setFormatter(_OneLine("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(level=level.upper(), handlers=handlers)
