"""A server that runs for as long as any launch uses it.

Three locks for each port see to that. The system releases a lock however its holder ends, so no record can go stale.

- Each launch shares a lock on `.users`. The server waits to have that lock alone, and then stops.
- The server has a lock on its `.log` until it exits, which shows that it is there before it listens.
- Launches come and go one at a time, under a lock on `.turn`.
"""

import fcntl
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from kvstore.wire.addresses import state_directory

CLI = (sys.executable, "-P", "-m", "kvstore_client.cli")
_STOP_SECONDS = 120
_TAIL_BYTES = 4096


def _open(path: Path) -> BinaryIO:
    return open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "ab")


def _can_lock(path: Path, kind: int) -> bool:
    with _open(path) as file:
        try:
            fcntl.flock(file, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


@contextmanager
def _locked(path: Path, kind: int) -> Iterator[BinaryIO]:
    with _open(path) as file:
        fcntl.flock(file, kind)
        yield file


class SharedServer:
    """Stands for the server that launches start on a port, whether or not one runs."""

    def __init__(self, port: int) -> None:
        state_directory().mkdir(mode=0o700, parents=True, exist_ok=True)
        self.log_file = state_directory() / f"serve-{port}.log"
        self._users, self._turn = self.log_file.with_suffix(".users"), self.log_file.with_suffix(".turn")

    @property
    def is_running(self) -> bool:
        return not _can_lock(self.log_file, fcntl.LOCK_SH)

    @contextmanager
    def using(self, start_if_needed: Callable[[], bool]) -> Iterator[bool]:
        """Keeps the server running, and on exit waits for it to stop unless another launch still uses it.

        `start_if_needed` is called while no other launch can start one, and its result is yielded.
        """
        with _open(self._users) as users:
            try:
                with _locked(self._turn, fcntl.LOCK_EX):
                    self._await_stop_if_unused()
                    fcntl.flock(users, fcntl.LOCK_SH)
                    has_started = start_if_needed()
                yield has_started
            finally:
                with _locked(self._turn, fcntl.LOCK_EX):
                    fcntl.flock(users, fcntl.LOCK_UN)
                    self._await_stop_if_unused()

    def _await_stop_if_unused(self) -> None:
        # A server that is stopping has the lock alone, so that neither kind can be had.
        is_used = not _can_lock(self._users, fcntl.LOCK_EX) and _can_lock(self._users, fcntl.LOCK_SH)
        if not is_used:
            with _locked(self.log_file, fcntl.LOCK_SH):
                pass

    def start(self, arguments: Sequence[str]) -> None:
        """Starts `kvstore-cli serve` in a session of its own, which the terminal's Ctrl-C does not reach."""
        with _locked(self.log_file, fcntl.LOCK_EX) as log:  # The server inherits the lock with its output.
            log.truncate(0)
            process = subprocess.Popen(
                [*CLI, "serve", "--while-locked", str(self._users), *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**os.environ, "TQDM_POSITION": "-1"},  # A download then shows its progress without a terminal.
                start_new_session=True,
            )
        threading.Thread(target=process.wait, name="kvstore-reaper", daemon=True).start()

    def last_words(self) -> str:
        """Returns the last line of the server's log."""
        with open(self.log_file, "rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - _TAIL_BYTES))
            lines = log.read().decode(errors="replace").replace("\x1b[A", "").strip().splitlines()
        return lines[-1] if lines else ""


def stop_when_unlocked(path: Path, is_loaded: threading.Event) -> None:
    """Starts a thread that stops this server once no launch has a lock on the file."""

    def watch() -> None:
        with _locked(path, fcntl.LOCK_EX):
            if is_loaded.is_set():  # Until then there is nothing to save, and a download would hold up the exit.
                os.kill(os.getpid(), signal.SIGTERM)
                time.sleep(_STOP_SECONDS)
            os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, name="kvstore-users", daemon=True).start()
