"""Keeps a Mac from idle sleep while requests run."""

import asyncio
import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress

# A Mac that nobody has touched would sleep in the first gap, such as while an agent runs a tool.
_LINGER_SECONDS = 60.0


class KeepAwake:
    """Runs macOS's `caffeinate` from a request's start until a while after the last one. Use it on the event loop."""

    def __init__(self, linger_seconds: float = _LINGER_SECONDS) -> None:
        self._program, self._linger_seconds = shutil.which("caffeinate"), linger_seconds
        self._num_requests = 0
        self._process: subprocess.Popen[bytes] | None = None
        self._timer: asyncio.TimerHandle | None = None

    @contextmanager
    def during_request(self) -> Iterator[None]:
        loop = asyncio.get_running_loop()
        if self._timer:
            self._timer.cancel()
        if self._program and not self._process:
            self._start(self._program)
        self._num_requests += 1
        try:
            yield
        finally:
            self._num_requests -= 1
            if self._process and not self._num_requests:
                self._timer = loop.call_later(self._linger_seconds, self._stop, self._process)

    def _start(self, program: str) -> None:
        # With -w it ends when this process does. Without close_fds Python spawns it, and does not fork the model.
        command, nowhere = [program, "-i", "-w", str(os.getpid())], subprocess.DEVNULL
        with suppress(OSError):  # The request matters more.
            self._process = subprocess.Popen(command, stdin=nowhere, stdout=nowhere, stderr=nowhere, close_fds=False)

    def _stop(self, process: subprocess.Popen[bytes]) -> None:
        self._process = None
        process.kill()
        process.wait()
