"""Runs a program in this terminal, as if the shell had started it."""

import os
import signal
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress

import psutil

_FROM_THE_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)
_ENDING = (*_FROM_THE_KEYBOARD, signal.SIGTERM, signal.SIGHUP)
_STOPS_AND_RESUMES = os.WUNTRACED | os.WCONTINUED


def _has_the_keyboard() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


@contextmanager
def handling_signals(handler: Callable[[int, object], None], numbers: Sequence[int] = _ENDING) -> Iterator[None]:
    """Handles signals, by default those that end a program. Any that is ignored, as under `nohup`, stays so."""
    with ExitStack() as stack:
        for number in numbers:
            if signal.getsignal(number) != signal.SIG_IGN:
                stack.callback(signal.signal, number, signal.signal(number, handler))
        yield


def _suspend() -> None:
    """Stops this process, and returns once it has been resumed."""
    if os.getpgrp() != os.getsid(0):  # Or no shell has made it a job, as under `ssh -t`, and none would resume it.
        signal.raise_signal(signal.SIGSTOP)


def _leave_ctrl_z_to_the_child(*_: object) -> None:
    """The shell reads the keyboard as soon as this process stops, so the child must have stopped first."""
    if not _has_the_keyboard():
        _suspend()


def _wait(pid: int) -> int:
    """Returns a child's status once it has ended. While it is suspended, so is this process."""
    status = os.waitpid(pid, _STOPS_AND_RESUMES)[1]
    while os.WIFSTOPPED(status) or os.WIFCONTINUED(status):
        # If a signal stopped us both, we have been resumed by now.
        if os.WIFSTOPPED(status) and _has_the_keyboard() and psutil.Process(pid).status() == psutil.STATUS_STOPPED:
            _suspend()
            # A shell resumes the child too, and a second SIGCONT could undo its next stop.
            has_changed, status = os.waitpid(pid, _STOPS_AND_RESUMES | os.WNOHANG)
            if has_changed:
                continue
            os.kill(pid, signal.SIGCONT)
        status = os.waitpid(pid, _STOPS_AND_RESUMES)[1]
    return os.waitstatus_to_exitcode(status)


def run(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Runs a program to its end, and returns its exit code as a shell would. Signals are the program's to act on."""
    child: subprocess.Popen[bytes] | None = None
    came_early: list[int] = []

    def pass_on(number: int, _: object = None) -> None:
        if child is None:
            came_early.append(number)
        elif not (number in _FROM_THE_KEYBOARD and _has_the_keyboard()):  # The terminal sends those to both of us.
            with suppress(ProcessLookupError):
                os.kill(child.pid, number)

    # The child may be running, and get a Ctrl-C, before Popen returns.
    with handling_signals(pass_on), handling_signals(_leave_ctrl_z_to_the_child, [signal.SIGTSTP]):
        child = subprocess.Popen(command, env=environment)
        for number in came_early:
            pass_on(number)
        child.returncode = code = _wait(child.pid)
    return code if code >= 0 else 128 - code
