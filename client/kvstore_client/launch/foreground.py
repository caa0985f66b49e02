"""Runs a program in this terminal, as if the shell had started it."""

import os
import signal
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress

import psutil

_FROM_THE_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)


def _has_the_keyboard() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


@contextmanager
def handling_signals(handler: Callable[[int, object], None]) -> Iterator[None]:
    """Handles the signals that end a program, but for those that are ignored, as under `nohup`."""
    with ExitStack() as stack:
        for number in (*_FROM_THE_KEYBOARD, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                stack.callback(signal.signal, number, signal.signal(number, handler))
        yield


def _wait(pid: int) -> int:
    """Returns a child's status once it has ended. While it is suspended, so is this process."""
    while os.WIFSTOPPED(status := os.waitpid(pid, os.WUNTRACED)[1]):
        # An agent that reads Ctrl-Z itself may suspend only itself, and the shell would then never prompt.
        # If the terminal suspended us both, we have been resumed by now.
        if _has_the_keyboard() and psutil.Process(pid).status() == psutil.STATUS_STOPPED:
            os.kill(os.getpid(), signal.SIGTSTP)
            os.kill(pid, signal.SIGCONT)
    return os.waitstatus_to_exitcode(status)


def run(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Runs a program to its end, and returns its exit code as a shell would. Signals are the program's to act on."""
    child = subprocess.Popen(command, env=environment)

    def pass_on(number: int, _: object) -> None:
        if not (number in _FROM_THE_KEYBOARD and _has_the_keyboard()):  # The terminal sends those to both of us.
            with suppress(ProcessLookupError):
                os.kill(child.pid, number)

    with handling_signals(pass_on):
        child.returncode = code = _wait(child.pid)
    return code if code >= 0 else 128 - code
